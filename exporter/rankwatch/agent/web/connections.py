"""Accepting connections, and bounding the descriptors and the memory that clients can hold.

A full agent drops an old connection rather than refuse a new one, which may be a scrape or a peer.
"""

from __future__ import annotations

import asyncio
import contextlib
import resource
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator

from rankwatch.agent.transport.certificates import Certificates

MAX_CONNECTIONS = 512
_BACKLOG = 4096
_ACCEPTED_AT_ONCE = 32
_MAX_HEAD = 1 << 16
_MAX_UNSENT = 32 << 20
# How long the agent waits for a first request, for a later one, and for a client to read on.
_FIRST_REQUEST, _NEXT_REQUEST, _STALL = 10.0, 75.0, 30.0
# Even a full agent gives a client this long to speak. One that is alone at its address gets longer,
# because in a hang thousands of agents call the leader at once.
_GRACE, _GRACE_ALONE = 0.25, 1.5


class Connection(asyncio.Protocol):
    """Stands between a transport and aiohttp, which has no limits of this kind."""

    def __init__(self, owner: Connections, address: str, inner: asyncio.Protocol) -> None:
        self.owner, self.address = owner, address
        self.since = time.monotonic()
        self.idle_until: float | None = self.since + _FIRST_REQUEST
        self.stalled_since: float | None = None
        self.has_access = False
        self.is_admitted = False
        """Whether the agent is working for it, as a client with access or as a peer."""
        self.unsent = 0
        self.opening: asyncio.Task[None] | None = None
        self._inner = inner
        self._transport: asyncio.Transport | None = None
        self._head: int | None = 0

    @contextlib.contextmanager
    def answering(self, *, has_access: bool) -> Iterator[None]:
        self.since, self.idle_until, self._head = time.monotonic(), None, None
        self.has_access = has_access
        try:
            yield
        finally:
            self.since, self._head, self.unsent, self.is_admitted = time.monotonic(), 0, 0, False
            self.idle_until = self.since + _NEXT_REQUEST

    def stalled_for(self, now: float) -> float:
        return 0.0 if self.stalled_since is None else now - self.stalled_since

    def drop(self) -> None:
        self.owner.open.discard(self)
        if self._transport:
            self._transport.abort()
        elif self.opening:
            self.opening.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            self._head = None if b"\r\n\r\n" in data.lstrip() else self._head + len(data)
        if (self._head or 0) > _MAX_HEAD:
            self.drop()
        else:
            self._inner.data_received(data)

    def pause_writing(self) -> None:
        self.stalled_since = time.monotonic()
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self.stalled_since = None
        self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.owner.open.discard(self)
        self._transport = None
        self._inner.connection_lost(error)


class Connections:
    def __init__(
        self, protocol: Callable[[], asyncio.Protocol], certificates: Certificates | None
    ) -> None:
        self.open: set[Connection] = set()
        self._protocol, self._certificates = protocol, certificates
        # Half of the descriptors are for calls to peers, and the workers need some too.
        self._max_open = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        with listener:
            await asyncio.gather(self._accept(listener), self._sweep())

    def make_room_for_reply(self, *, has_access: bool) -> bool:
        """Drop those who have stopped reading, while replies of their kind take too much memory."""
        now = time.monotonic()
        sending = [c for c in self.open if c.unsent and c.has_access == has_access]
        unsent = sum(connection.unsent for connection in sending)
        for connection in sorted(sending, key=lambda c: -c.stalled_for(now)):
            if unsent > _MAX_UNSENT and (not has_access or connection.stalled_for(now) > 2):
                unsent -= connection.unsent
                connection.drop()
        return unsent <= _MAX_UNSENT

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            for _ in range(_ACCEPTED_AT_ONCE):
                while len(self.open) >= self._max_open and not self._drop_one():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                try:
                    sock, address = await loop.sock_accept(listener)
                except OSError:  # no descriptor is free, or the client has already gone
                    await asyncio.sleep(0.05)
                    continue
                connection = Connection(self, address and address[0], self._protocol())
                self.open.add(connection)
                connection.opening = asyncio.create_task(self._shake_hands(connection, sock))
            await asyncio.sleep(0)

    async def _shake_hands(self, connection: Connection, sock: socket.socket) -> None:
        context = self._certificates.server if self._certificates else None
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: connection, sock, ssl=context)
        except OSError:
            self.open.discard(connection)
        finally:
            connection.opening = None

    def _drop_one(self) -> bool:
        """The oldest from the address that has the most, so that a flood displaces itself."""
        spare = [connection for connection in self.open if not connection.is_admitted]
        by_address = Counter(connection.address for connection in spare)
        oldest = min(spare, key=lambda c: (-by_address[c.address], c.since), default=None)
        if oldest is None:
            return False
        grace = _GRACE if by_address[oldest.address] > 1 else _GRACE_ALONE
        if time.monotonic() - oldest.since < grace:
            return False
        oldest.drop()
        return True

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for connection in list(self.open):
                if connection.stalled_for(now) > _STALL or now > (connection.idle_until or now):
                    connection.drop()
