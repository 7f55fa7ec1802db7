"""What every request passes: who may ask, how many at once, and how often workers are read.

Each route has one queue for clients with access and another for the rest, so neither takes the
other's room. The job's own agents skip the queues: one that was kept waiting would blame this host.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from aiohttp import web
from aiohttp.typedefs import Handler

from rankwatch.agent.host import Host
from rankwatch.agent.web import access, peers, replies
from rankwatch.agent.web.connections import Connection

# A route that is not named here needs access.
_NEVER_REFUSED = {"/metrics", "/-/healthy", "/runbooks/{alert}", "/peer/{verb}", ""}
_OPEN = {*_NEVER_REFUSED, "/", "/live", "/health", "/diagnosis"}
# Each incident may have a token of its own, so these routes refuse for themselves.
_INCIDENTS = {"/incidents", "/incidents/{id}", "/incidents/{id}/{file}"}
_READ_WORKERS = {"/", "/diagnosis", "/trace", "/stacks", "/doctor", "/sources/{name}", "/store"}

AT_ONCE = 4
_WAITING = 16
_TIMEOUT = 8.0
_SHARE = 0.25
# A request counts for no more than this, since any further time is spent waiting for a silent rank.
_MAX_READ, _MAX_NATIVE_READ = 1.0, 3.0


class ReadThrottle:
    """Keeps reads to a share of the time, once ``burst`` seconds of them are used up."""

    def __init__(self, burst: float, what: str = "the workers have") -> None:
        self.what = what
        self._memory = burst / _SHARE
        self._over_at = self._counted_until = -math.inf

    def left(self, now: float) -> float:
        return max(self._over_at - now, 0.0)

    def count(self, began: float, now: float, at_most: float) -> None:
        """Requests that overlap share their reads, so their time counts once."""
        spent = min(now - max(began, self._counted_until), at_most)
        self._over_at = max(self._over_at, now - self._memory) + spent / _SHARE
        self._counted_until = now


class _Queue:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._inside = 0

    async def take_turn(self) -> None:
        """One request for each turn of the loop, so that no flood makes a turn long."""
        async with self._turn:
            await asyncio.sleep(0)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        if self._inside >= AT_ONCE + _WAITING:
            raise replies.too_many("too many requests for this route are under way")
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._slots.acquire(), _TIMEOUT)
        except asyncio.TimeoutError:
            raise replies.too_many("earlier requests for this route are still under way") from None
        try:
            yield
        finally:
            self._slots.release()


class Admission:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._queues: dict[tuple[str, bool, bool], _Queue] = defaultdict(_Queue)
        self._reads, self._profiles = ReadThrottle(burst=3), ReadThrottle(burst=30)
        self._listings = ReadThrottle(burst=3, what="the incidents have")

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route, run = resource.canonical if resource else "", request.query.get("run")
        connection = request.transport and request.transport.get_protocol()
        if not isinstance(connection, Connection):
            return web.Response(status=408)  # the client has gone
        is_peer = route == "/peer/{verb}" and peers.job_of(request, self._host) is not None
        # A scrape must not read the token's file, which may be on the file system that hangs.
        asks = route not in _NEVER_REFUSED
        has_access = is_peer or (asks and access.is_allowed(request, self._host, run))
        queue = self._queues[route, request.method == "POST", has_access]
        with connection.answering(has_access=has_access):
            if is_peer:
                connection.is_admitted = True
                return await _deliver(request, connection, await handler(request))
            await queue.take_turn()
            decides_itself = route in _INCIDENTS and request.method != "POST"
            if not (has_access or route in _OPEN or decides_itself):
                raise access.refusal(request, self._host, run)
            if route in _NEVER_REFUSED:
                connection.has_access = False  # so its reply counts against the open routes' memory
                connection.owner.make_room_for_reply(has_access=False)
                return await _deliver(request, connection, await _if_awaited(request, handler))
            with queue.waiting():
                async with queue.slot():
                    if not connection.owner.make_room_for_reply(has_access=has_access):
                        raise replies.too_many("earlier replies are still being read")
                    connection.is_admitted = has_access
                    if has_access:
                        response = await self._throttled(route, request, handler)
                    elif route == "/incidents":  # anyone can have the directory read
                        response = await _within(self._listings, _MAX_READ, request, handler)
                    else:
                        response = await _if_awaited(request, handler)
            connection.is_admitted = has_access and _size(response) > replies.PIECE
            return await _deliver(request, connection, response)

    async def _throttled(
        self, route: str, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        """Wait before the handler's deadline starts, or our delay would make ranks look silent."""
        if route == "/profile":
            throttle, at_most = self._profiles, math.inf
        elif route in _READ_WORKERS or request.method == "POST":
            is_slow = request.method == "POST" or {"native", "subprocesses"} & set(request.query)
            throttle, at_most = self._reads, _MAX_NATIVE_READ if is_slow else _MAX_READ
        else:
            return await _if_awaited(request, handler)
        return await _within(throttle, at_most, request, handler)


async def _within(
    throttle: ReadThrottle, at_most: float, request: web.Request, handler: Handler
) -> web.StreamResponse:
    give_up_at = time.monotonic() + _TIMEOUT
    while left := throttle.left(began := time.monotonic()):
        if began + left > give_up_at:
            raise replies.too_many(f"{throttle.what} been read too often just now", left)
        await asyncio.sleep(left)
    try:
        return await _if_awaited(request, handler)
    finally:
        throttle.count(began, time.monotonic(), at_most)


async def _if_awaited(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.transport is None:
        return web.Response(status=408)
    try:
        return await handler(request)
    except ConnectionError:
        if request.transport is not None and not request.transport.is_closing():
            raise
        return web.Response(status=408)


def _size(response: web.StreamResponse) -> int:
    if isinstance(response, replies.InParts):
        return max(response.held, replies.PIECE + 1)
    body = response.body if isinstance(response, web.Response) else None
    return len(body) if isinstance(body, bytes) else 0


async def _deliver(
    request: web.Request, connection: Connection, response: web.StreamResponse
) -> web.StreamResponse:
    """A long reply goes in pieces, which tells a slow reader from one that has stopped."""
    if request.method == "HEAD" or _size(response) <= replies.PIECE:
        return response
    stream = web.StreamResponse(status=response.status, headers=response.headers)
    with contextlib.suppress(ConnectionError):
        if isinstance(response, replies.InParts):
            await stream.prepare(request)
            async for part in response.parts:
                connection.unsent = response.held + len(part)
                await _write(stream, part)
                del part  # before the next is made
        else:
            assert isinstance(response, web.Response)
            assert isinstance(response.body, bytes)
            connection.unsent = stream.content_length = len(response.body)
            await stream.prepare(request)
            await _write(stream, response.body)
    return stream


async def _write(stream: web.StreamResponse, data: bytes) -> None:
    for start in range(0, len(data), replies.PIECE):
        await stream.write(data[start : start + replies.PIECE])
