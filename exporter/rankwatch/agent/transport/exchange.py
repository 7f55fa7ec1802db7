"""One HTTP request on a connection of its own, to a worker's server or to another agent.

These are most of the work in a large job's diagnosis, and the benchmark ``http-client`` shows what
aiohttp's client would cost. Both servers that we call give a reply's length, or close after it.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping

from rankwatch.agent.transport.bodies import Body

Connect = Callable[[Callable[[], asyncio.Protocol]], Awaitable[object]]
Reply = tuple[int, bytes]

_MAX_HEAD = 1 << 16
_MAX_BODY = 1 << 29
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")
_LENGTH = re.compile(rb"\r\ncontent-length: *([0-9]{1,18})", re.IGNORECASE)


async def exchange(
    connect: Connect,
    method: str,
    path: str,
    headers: Mapping[str, str],
    body: bytes = b"",
    *,
    deflate: bool = False,
) -> Reply:
    """The status and the body. Every failure is an OSError, and the caller sets the deadline.

    With ``deflate``, the body of a reply with status 200 is returned compressed.
    """
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"{method} {path} HTTP/1.1\r\n{fields}Content-Length: {len(body)}\r\nConnection: close"
    reader = _Reader(head.encode() + b"\r\n\r\n" + body, deflate)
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
    def __init__(self, request: bytes, deflate: bool) -> None:
        self.reply: asyncio.Future[Reply | str] = asyncio.get_running_loop().create_future()
        """Or why there is none."""
        self.transport: asyncio.WriteTransport | None = None
        self._request, self._deflate = request, deflate
        self._head, self._body = b"", Body()
        self._status: int | None = None
        self._length: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self.transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        if self._status is None:
            data = self._read_head(data)
        if self._status is None or self.reply.done():
            return
        body = self._body
        body.add(data if self._length is None else data[: self._length - body.size])
        if max(self._length or 0, body.size) > _MAX_BODY:
            self._finish(f"the reply is over {_MAX_BODY >> 20} MB")
        elif body.size == self._length:
            self._finish((self._status, body.take()))

    def connection_lost(self, error: Exception | None) -> None:
        if self._status is not None and self._length is None and error is None:
            self._finish((self._status, self._body.take()))
        else:
            self._finish("the connection was closed before the reply was whole")

    def _read_head(self, data: bytes) -> bytes:
        """Returns what follows the head, once that is whole."""
        self._head += data
        end = self._head.find(b"\r\n\r\n", 0, _MAX_HEAD)
        if end < 0 and len(self._head) < _MAX_HEAD:
            return b""
        head, rest, self._head = self._head[: max(end, 0)], self._head[end + 4 :], b""
        if not (status := _STATUS.match(head)):
            self._finish("the reply is not HTTP")
            return b""
        length = _LENGTH.search(head)
        self._status, self._length = int(status[1]), int(length[1]) if length else None
        self._body = Body(deflate=self._deflate and self._status == 200)
        return rest

    def _finish(self, reply: Reply | str) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)
