"""A client for the job's TCPStore, since the agent does not import torch.

Going through a worker instead would share the lock of training's own client, and would need a
GIL that may be held. The protocol has only gained queries since torch 2.2.
"""

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator

_VALIDATE, _COMPARE_SET, _GET, _ADD, _CHECK, _COUNT, _APPEND, _LIST = 0, 2, 3, 4, 5, 7, 9, 17
_MAGIC = 0x3C85F7CE
_LARGEST = 64 << 20


class StoreError(Exception):
    pass


class Store:
    """Keys are as on the wire, where torch's client starts each with a slash."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.local_address: str = writer.get_extra_info("sockname")[0]

    async def get(self, key: bytes) -> bytes | None:
        self._writer.write(struct.pack("=BQ", _CHECK, 1) + _sized(key))
        if await self._reader.readexactly(1) != b"\0":
            return None
        return await self._ask(_GET, key)

    async def set_if_absent(self, key: bytes, value: bytes) -> bytes:
        """Returns what the key then holds."""
        return await self._ask(_COMPARE_SET, key, b"", value)

    async def add(self, key: bytes, amount: int) -> int:
        self._writer.write(bytes([_ADD]) + _sized(key) + struct.pack("=q", amount))
        return await self._number()

    def append(self, key: bytes, value: bytes) -> None:
        self._writer.write(bytes([_APPEND]) + _sized(key) + _sized(value))

    async def count(self) -> int:
        self._writer.write(bytes([_COUNT]))
        return await self._number()

    async def list_keys(self) -> list[bytes]:
        """Only from torch 2.10 on. An older server hangs up."""
        self._writer.write(bytes([_LIST]))
        return [await self._value() for _ in range(await self._number())]

    async def _ask(self, query: int, *arguments: bytes) -> bytes:
        self._writer.write(bytes([query]) + b"".join(map(_sized, arguments)))
        return await self._value()

    async def _number(self) -> int:
        return int(struct.unpack("=q", await self._reader.readexactly(8))[0])

    async def _value(self) -> bytes:
        size = await self._number()
        if not 0 <= size <= _LARGEST:
            raise StoreError("it does not answer like a TCPStore")
        return await self._reader.readexactly(size)


@contextlib.asynccontextmanager
async def connect(host: str, port: int) -> AsyncIterator[Store]:
    """The caller sets the deadline."""
    try:
        reader, writer = await asyncio.open_connection(host, port)
    except (OSError, UnicodeError) as error:
        raise StoreError(str(error)) from None
    try:
        # A connection to a free local port can end up connected to itself, and block that port.
        if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
            raise StoreError("nothing listens there")
        writer.write(struct.pack("=BI", _VALIDATE, _MAGIC))
        yield Store(reader, writer)
    except (OSError, EOFError):
        raise StoreError("it closed the connection") from None
    finally:
        writer.close()


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data
