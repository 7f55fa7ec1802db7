"""Calling the job's other agents."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import ssl
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import msgspec

from rankwatch.agent.transport.certificates import Certificates
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.transport.exchange import exchange
from rankwatch.options import Address

_T = TypeVar("_T")
_MAX_CONNECTIONS = 4096
_STARTED_AT_ONCE = 32


class Caller:
    """One for the whole agent. Each call has its own connection, so an idle job holds none."""

    def __init__(self, certificates: Certificates | None) -> None:
        self.scheme = "https" if certificates else "http"
        self._certificates = certificates
        self._connections = asyncio.Semaphore(_connection_budget())

    async def fan_out(
        self, calls: Iterable[Callable[[], Awaitable[None]]], over: asyncio.Event, limit: float
    ) -> None:
        """Make the calls until ``over`` is set or the time is up, a few in each turn of the loop.

        So the agent goes on answering scrapes, and a call's timeout is not spent in a queue.
        """
        running: set[asyncio.Future[None]] = set()

        def finish(call: asyncio.Future[None]) -> None:
            running.discard(call)
            self._connections.release()

        async def start_all() -> None:
            for count, call in enumerate(calls, 1):
                await self._connections.acquire()
                running.add(started := asyncio.ensure_future(call()))
                started.add_done_callback(finish)
                if count % _STARTED_AT_ONCE == 0:
                    await asyncio.sleep(0)

        starting = asyncio.create_task(start_all())
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(over.wait(), limit)
        finally:
            for task in [starting, *running]:
                task.cancel()

    async def call(
        self,
        to: Address,
        path: str,
        key: str,
        body: object,
        reply: type[_T],
        timeout: float,
        on_connect: Callable[[], object] = bool,
    ) -> _T:
        """``on_connect`` is also called when the host refuses, since that too shows it to be up."""
        loop = asyncio.get_running_loop()
        context = self._certificates.client if self._certificates else None

        async def connect(protocol: Callable[[], asyncio.Protocol]) -> None:
            def before_the_handshake() -> asyncio.Protocol:
                on_connect()
                return protocol()

            try:
                await loop.create_connection(before_the_handshake, to.host, to.port, ssl=context)
            except ConnectionRefusedError:
                on_connect()
                raise

        headers = {"Host": str(to), "Authorization": f"Bearer {key}"}
        try:
            asking = exchange(connect, "POST", path, headers, msgspec.msgpack.encode(body))
            status, data = await asyncio.wait_for(asking, timeout)
            if status != 200:
                text = data[:200].decode(errors="replace").strip()
                raise Unavailable(f"answered {status}: {text}")
            return msgspec.msgpack.decode(data, type=reply)
        except asyncio.TimeoutError:
            raise Unavailable(f"gave no answer within {timeout:.3g} s") from None
        except ssl.SSLCertVerificationError as error:
            fix = "give every host a --tls-ca-file that covers the others"
            raise Unavailable(f"is not trusted ({error.verify_message}); {fix}") from None
        except ssl.SSLError as error:
            fix = "give every host the TLS options"
            raise Unavailable(f"does not answer in TLS ({error.reason}); {fix}") from None
        except (OSError, OverflowError, ValueError, msgspec.MsgspecError) as error:
            why = getattr(error, "strerror", None) or error
            raise Unavailable(f"does not answer ({why})") from None


def _connection_budget() -> int:
    """Half of our descriptors. The soft limit is often only 1024, so it is raised first."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(soft, min(hard, 2 * _MAX_CONNECTIONS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return min(allowed // 2, _MAX_CONNECTIONS)
