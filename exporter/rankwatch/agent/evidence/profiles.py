"""Two ways to see where a worker's time goes: torch's profiler, and sampling its stack."""

import asyncio
import collections
import zlib
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent.transport import py_spy
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker
from rankwatch.records import frames
from rankwatch.records.snapshot import Site

MAX_SECONDS = 30.0
MAX_RANKS = 8
SAVE_TIMEOUT = 30.0

_MAX_BYTES = 256 << 20
_PING_TIMEOUT = 2.0
# py-spy's own duration leaves out its start, which on a busy host would make the answer too late.
_SAMPLE_FOR = 1.8
_MIN_SAMPLES = 50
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


async def time_spent(worker: Worker) -> list[tuple[Site, float]]:
    """The main thread's share of the time at each line of user code, without pausing it."""
    worker.require_running()
    if worker.client.process is None:
        raise Unavailable("the agent cannot see its process")
    counts: collections.Counter[Site | None] = collections.Counter()
    for thread, stack, count in await py_spy.record(worker.client.process.pid, _SAMPLE_FOR, 97):
        if thread == "MainThread":
            site = frames.user_site(stack, worker.info.script.user_code)
            counts[site and Site(site.function, site.file, site.line)] += count
    if counts.total() < _MIN_SAMPLES:
        raise Unavailable("py-spy took too few samples")
    return [(site, count / counts.total()) for site, count in counts.most_common(50) if site]
