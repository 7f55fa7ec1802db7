"""One HTTP request on a connection of its own, to a worker's server or to another agent.

These are most of the work in a large job's diagnosis, and the benchmark ``http-client`` shows what
aiohttp's client would cost. Both servers that we call give a reply's length, or close after it.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping

Connect = Callable[[Callable[[], asyncio.Protocol]], Awaitable[object]]
Reply = tuple[int, bytes]

_MAX_HEAD = 1 << 16
_MAX_BODY = 1 << 29
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")
_LENGTH = re.compile(rb"\r\ncontent-length: *([0-9]{1,18})", re.IGNORECASE)


async def exchange(
    connect: Connect, method: str, path: str, headers: Mapping[str, str], body: bytes = b""
) -> Reply:
    """The status and the body. Every failure is an OSError, and the caller sets the deadline."""
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"{method} {path} HTTP/1.1\r\n{fields}Content-Length: {len(body)}\r\nConnection: close"
    reader = _Reader(head.encode() + b"\r\n\r\n" + body)
    try:
        await connect(lambda: reader)
        reply = await reader.reply
    finally:
        if reader.transport:
            reader.transport.abort()
    if isinstance(reply, str):
        raise ConnectionError(reply)
    return reply


class _Reader(asyncio.Protocol):
    def __init__(self, request: bytes) -> None:
        self.reply: asyncio.Future[Reply | str] = asyncio.get_running_loop().create_future()
        """Or why there is none."""
        self.transport: asyncio.WriteTransport | None = None
        self._request = request
        self._received = bytearray()
        self._status: int | None = None
        self._length: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self.transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._status is None:
            self._read_head()
        if self._status is None:
            return
        if max(self._length or 0, len(self._received)) > _MAX_BODY:
            self._finish(f"the reply is over {_MAX_BODY >> 20} MB")
        elif self._length is not None and len(self._received) >= self._length:
            del self._received[self._length :]
            self._finish((self._status, bytes(self._received)))

    def connection_lost(self, error: Exception | None) -> None:
        if self._status is not None and self._length is None and error is None:
            self._finish((self._status, bytes(self._received)))
        else:
            self._finish("the connection was closed before the reply was whole")

    def _read_head(self) -> None:
        end = self._received.find(b"\r\n\r\n", 0, _MAX_HEAD)
        if end < 0 and len(self._received) < _MAX_HEAD:
            return
        head = bytes(self._received[: max(end, 0)])
        if not (status := _STATUS.match(head)):
            self._finish("the reply is not HTTP")
            return
        length = _LENGTH.search(head)
        self._status, self._length = int(status[1]), int(length[1]) if length else None
        del self._received[: end + 4]

    def _finish(self, reply: Reply | str) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)
        self._received.clear()
