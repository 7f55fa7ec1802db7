"""The agent's two connections to a worker: to the probe thread, and to torch's C++ server.

Each carries one request at a time, and a request is never abandoned: abandoned requests starve
torch's server and leak descriptors in the worker. A caller that times out stops waiting, and
the channel stays busy until the worker answers or ends.
"""

import asyncio
import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from rankwatch import proc, runtime
from rankwatch.agent.transport.bodies import Body
from rankwatch.agent.transport.exchange import exchange
from rankwatch.records import RecordError
from rankwatch.records.replies import ProbeHeader, read_handlers, read_probe_header

_T = TypeVar("_T")
# A heartbeat lists each Gloo group, and asyncio's 64 KB would hold only a few thousand.
_MAX_HEADER = 4 << 20
_PIECE = 1 << 18


class Unavailable(Exception):
    """A worker cannot give what was asked. The message says why, for a person."""


class Effort(NamedTuple):
    """What a request for many entries needs."""

    seconds: float = 0.0
    """How long the worker may take, before its silence counts."""
    deflate: bool = False
    """Whether the reply is returned compressed."""


SLIGHT = Effort()


class _Handle:
    """The file at a path or, once a cleaner has removed that, the one that was there last."""

    def __init__(self, path: Path, flags: int) -> None:
        self._path, self._flags = path, flags
        self._fd: int | None = None

    def fileno(self) -> int:
        try:
            fd = os.open(self._path, self._flags)
        except FileNotFoundError:
            if self._fd is None:
                raise
            return self._fd
        self.close()
        self._fd = fd
        return fd

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None


class _Channel:
    socket_name: str

    def __init__(self, directory: Path, clock: Callable[[], float]) -> None:
        self._path, self._clock = directory, clock
        self._directory = _Handle(directory, os.O_RDONLY | os.O_DIRECTORY)
        self._socket = _Handle(directory / self.socket_name, os.O_PATH)
        self._turn = asyncio.Lock()
        self._asked_at: float | None = None
        self._takes = 0.0
        self._request: asyncio.Task[Any] | None = None
        self._closed = False

    def silence(self) -> float:
        """How long the request in flight has gone unanswered, beyond the time that it takes."""
        waited = 0.0 if self._asked_at is None else self._clock() - self._asked_at
        return max(waited - self._takes, 0.0)

    def excuse_silence(self, since: float) -> None:
        """Do not count the time since then, in which the agent itself had paused the worker."""
        if self._asked_at is not None:
            self._asked_at += self._clock() - max(since, self._asked_at)

    def require(self, permit: str | None) -> None:
        """``permit`` is a file by which the worker allows a request."""
        if permit and not os.path.exists(self._path / permit):
            raise Unavailable("the worker does not allow this read at present")

    async def close(self) -> None:
        self._closed = True
        if self._request:
            self._request.cancel()
            await asyncio.wait([self._request])
        self._directory.close()
        self._socket.close()

    def _socket_path(self) -> str:
        """It stays under the limit of 107 bytes, and also leads to a socket that was removed."""
        return proc.path_to_descriptor(self._socket.fileno())

    async def _send(self, exchange: Callable[[], Coroutine[Any, Any, _T]], takes: float = 0) -> _T:
        await self._turn.acquire()
        if self._closed:
            self._turn.release()
            raise Unavailable("the worker has ended")
        self._asked_at, self._takes = self._clock(), takes
        request: asyncio.Task[_T] = asyncio.create_task(exchange())
        self._request = request
        request.add_done_callback(self._finish)
        await asyncio.wait([request])  # unlike awaiting it, this does not pass on a cancellation
        if request.cancelled():
            raise Unavailable("the worker has ended")
        return request.result()

    def _finish(self, request: asyncio.Task[Any]) -> None:
        if not request.cancelled():
            request.exception()  # its caller may have gone, and asyncio would then log it
        self._asked_at = self._request = None
        self._turn.release()


class ProbeChannel(_Channel):
    """Needs the worker's GIL."""

    socket_name = runtime.PROBE_SOCKET
    _streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def ask(
        self, request: str, effort: Effort = SLIGHT
    ) -> tuple[ProbeHeader, dict[str, bytes]]:
        header, parts = await self._send(lambda: self._exchange(request, effort), effort.seconds)
        if header.error:
            raise Unavailable(header.error)
        return header, parts

    async def close(self) -> None:
        await super().close()
        self._hang_up()

    async def _exchange(self, request: str, effort: Effort) -> tuple[ProbeHeader, dict[str, bytes]]:
        try:
            if not self._streams:
                path = self._socket_path()
                self._streams = await asyncio.open_unix_connection(path, limit=_MAX_HEADER)
            reader, writer = self._streams
            writer.write(f"{request}\n".encode())
            header = read_probe_header(await reader.readline())
            return header, {
                name: await _read(reader, n, effort) for name, n in header.parts.items()
            }
        except (OSError, EOFError, RecordError, ValueError) as error:
            self._hang_up()
            raise Unavailable(f"the probe does not answer ({error})") from None

    def _hang_up(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None


async def _read(reader: asyncio.StreamReader, size: int, effort: Effort) -> bytes:
    body = Body(deflate=effort.deflate)
    while body.size != size:
        body.add(await reader.readexactly(min(size - body.size, _PIECE)))
    return body.take()


class ServerChannel(_Channel):
    """Works without the GIL, as long as only handlers that need none are called."""

    socket_name = runtime.TORCH_SOCKET
    has_lost_socket: Callable[[], bool] = bool
    """Whether the script has closed the server's socket. A connection would then abort it."""
    handlers: frozenset[str] | None = None
    """None until they have been listed."""
    is_on_device = False
    """Whether the request in flight queries the GPU."""

    async def list_handlers(self, *, has_server: bool) -> frozenset[str]:
        listed = await self._send(lambda: self._exchange("GET", "", None)) if has_server else b"[]"
        self.handlers = read_handlers(listed)
        return self.handlers

    async def call(
        self,
        handler: str,
        parameters: Mapping[str, str] | None = None,
        on_device: bool = False,
        effort: Effort = SLIGHT,
        permit: str | None = None,
    ) -> bytes:
        async def request() -> bytes:
            self.is_on_device = on_device
            try:
                return await self._exchange("POST", handler, parameters, effort.deflate, permit)
            finally:
                self.is_on_device = False

        return await self._send(request, effort.seconds)

    async def _exchange(
        self,
        method: str,
        handler: str,
        parameters: Mapping[str, str] | None,
        deflate: bool = False,
        permit: str | None = None,
    ) -> bytes:
        # An idle connection is not kept: the server would poll it, at the worker's expense.
        connect = asyncio.get_running_loop().create_unix_connection
        if self.has_lost_socket():
            raise Unavailable("the script has closed the socket of torch's worker server")
        url = f"/handler/{handler}" + (f"?{urlencode(parameters)}" if parameters else "")
        try:
            with self._delaying_exit():
                self.require(permit)  # a worker that withdraws it then waits for the lock
                to_worker = functools.partial(connect, path=self._socket_path())
                status, body = await exchange(
                    to_worker, method, url, {"Host": "worker"}, deflate=deflate
                )
        except OSError as error:
            raise Unavailable(f"torch's worker server does not answer ({error})") from None
        if status != 200:
            text = body.decode(errors="replace")[:200]
            raise Unavailable(f"torch's {handler} answered {status}: {text}")
        return body

    @contextlib.contextmanager
    def _delaying_exit(self) -> Iterator[None]:
        """An exiting worker waits for this lock, so torch is not torn down under a handler."""
        fcntl.flock(directory := self._directory.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(directory, fcntl.LOCK_UN)
