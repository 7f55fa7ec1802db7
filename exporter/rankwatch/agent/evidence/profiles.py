"""Running torch's profiler in a worker."""

import asyncio
import zlib
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker

MAX_SECONDS = 30.0
MAX_RANKS = 8
SAVE_TIMEOUT = 30.0

_MAX_BYTES = 256 << 20
_PING_TIMEOUT = 2.0
_HOLDS_GIL = "a thread holds its GIL, so the profiler cannot start; see /stacks"


async def profile(seconds: float, worker: Worker) -> bytes:
    """torch's own JSON, packed with zlib."""
    worker.require_running()
    probe, path = worker.client.probe, worker.client.directory / runtime.PROFILE
    try:
        if worker.client.probe_is_late:
            raise asyncio.TimeoutError
        # A request cannot be taken back, and one that waited would start the profiler much later.
        await asyncio.wait_for(probe.ask("ping"), _PING_TIMEOUT)
    except asyncio.TimeoutError:
        raise Unavailable(_HOLDS_GIL) from None
    await probe.ask(f"profile {seconds}")
    parts: dict[str, bytes] = {}
    while "done" not in parts:
        await asyncio.sleep(0.2)
        _, parts = await probe.ask("profile-outcome")
    return await asyncio.to_thread(_take_away, path)


def _take_away(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise Unavailable(f"its profile is over {_MAX_BYTES >> 20} MB; ask for fewer seconds")
        return zlib.compress(path.read_bytes(), 1)
    except OSError as error:
        raise Unavailable(f"its profile was not saved ({error.strerror})") from None
    finally:
        path.unlink(missing_ok=True)
