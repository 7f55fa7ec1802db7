"""Stacks on demand, also with native frames or with those of subprocesses."""

import contextlib
from collections.abc import Mapping

import msgspec

from rankwatch import proc
from rankwatch.agent.sources.stacks import StackSource
from rankwatch.agent.transport import py_spy
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis.stacks import merge
from rankwatch.ranks import by_reason, in_words
from rankwatch.records.replies import Stacks, Thread

SLOW_DEADLINE = 20.0
"""For native frames and subprocesses."""

_MAX_SUBPROCESSES = 32


async def take(worker: Worker, *, native: bool = False, subprocesses: bool = False) -> Stacks:
    if worker.has_ended:  # a frozen worker's stacks can still be read
        worker.require_running()
    found, process = await worker.source(StackSource).take(), worker.client.process
    if found.note or process is None:
        return found
    threads, note = found.threads, None
    if native:
        try:
            threads = await _with_native_frames(worker, process.pid)
        except Unavailable as error:
            note = f"no native frames: {error}"
    for pid in proc.descendants(process.pid)[:_MAX_SUBPROCESSES] if subprocesses else ():
        with contextlib.suppress(Unavailable):  # it is not Python, or it has ended
            threads += tuple(
                msgspec.structs.replace(t, thread_name=f"{t.thread_name} of a subprocess", pid=pid)
                for t in await py_spy.dump(pid)
            )
    return Stacks(found.source, threads, note)


async def take_native_unasked(worker: Worker) -> Stacks:
    """The verdict that calls for them is seconds old, and the hang may have ended since."""
    if not worker.has_ended and not worker.view().progress.is_quiet:
        raise Unavailable("it is making progress, and is not paused for them")
    return await take(worker, native=True)


async def _with_native_frames(worker: Worker, pid: int) -> tuple[Thread, ...]:
    worker.require_running()  # py-spy would stay attached to a frozen worker, waiting for it
    if worker.client.is_paused_by_us:
        raise Unavailable("they are being read for another request")
    with worker.client.pausing():
        return await py_spy.dump(pid, SLOW_DEADLINE - 3, native=True)


def as_text(found: Mapping[int, Stacks], errors: Mapping[int, str]) -> str:
    remarks = {rank: f"stacks unavailable: {why}" for rank, why in errors.items()}
    remarks |= {rank: taken.note for rank, taken in found.items() if taken.note}
    merged = merge({rank: taken.threads for rank, taken in found.items()})
    blocks = [stack.as_text() for stack in merged]
    blocks += [f"{in_words(ranks)}: {why}" for why, ranks in by_reason(remarks).items()]
    return "\n\n".join(blocks) + "\n"
