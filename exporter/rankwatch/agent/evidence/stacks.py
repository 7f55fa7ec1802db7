"""Every thread's Python stack, read from outside the worker where that is allowed."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
from collections import defaultdict
from collections.abc import Mapping

import msgspec

from rankwatch import runtime
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.phases import Stack
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis.stacks import merge
from rankwatch.proc import Process, descendants
from rankwatch.ranks import spoken
from rankwatch.records import RecordError, frames
from rankwatch.records.replies import Frame, Stacks, Thread, read_threads

SLOW_DEADLINE = 20.0
"""For native frames and subprocesses."""

_MOST_SUBPROCESSES = 32
_SPY_PATIENCE = 5.0
_PROBE_PATIENCE = 1.5
# Where a quiet rank's stack is first read unasked, to recognise a pause before it can page.
_LOOK_AFTER = 20.0


async def look_if_due(worker: Worker) -> None:
    view = worker.view()
    is_due = view.quiet >= min(_LOOK_AFTER, view.stuck_after / 3) and view.groups
    if is_due and worker.doings.stack_is_old():
        with contextlib.suppress(Unavailable, RecordError):
            await take(worker)


async def take(worker: Worker) -> Stacks:
    if worker.has_ended:
        worker.require_running()
    worker.doings.note_look()
    began = worker.clock()
    found = await _read(worker)
    main = found.threads[0].frames if found.threads else ()
    line = await asyncio.to_thread(_source_line, main[0], worker.member.process) if main else ""
    pause = frames.recognise_pause(found.threads)
    worker.doings.stack = Stack(began, frames.site_of(main), frames.is_blocked(main, line), pause)
    return found


def _source_line(frame: Frame, process: Process | None) -> str:
    """Only to see whether it is a call of ``wait``, which is C++ and so has no frame."""
    # A sidecar has another file system than the worker.
    for root in [f"/proc/{process.pid}/root", ""] if process else [""]:
        if frame.filename.endswith(".py") and frame.line and os.path.isfile(root + frame.filename):
            with (
                contextlib.suppress(OSError),
                open(root + frame.filename, errors="replace") as file,
            ):
                return next(itertools.islice(file, max(frame.line - 1, 0), None), "")
    return ""


async def take_more(worker: Worker, *, native: bool, subprocesses: bool) -> Stacks:
    found = await take(worker)
    process = worker.member.process
    if found.note or process is None:
        return found
    threads, note = found.threads, None
    if native:
        try:
            threads = _main_first(await _spy_natively(worker, process.pid))
        except Unavailable as error:
            note = f"no native frames: {error}"
    for pid in descendants(process.pid)[:_MOST_SUBPROCESSES] if subprocesses else ():
        with contextlib.suppress(Unavailable):  # it is not Python, or it has ended
            threads += tuple(
                msgspec.structs.replace(t, thread_name=f"{t.thread_name} of a subprocess", pid=pid)
                for t in _main_first(await _spy_on(pid, "--nonblocking", _SPY_PATIENCE))
            )
    return Stacks(found.source, threads, note)


async def take_native_unasked(worker: Worker) -> Stacks:
    """The verdict that calls for them is seconds old, and the hang may have ended since."""
    if not worker.has_ended and not worker.view().is_quiet:
        raise Unavailable("it is making progress, and is not paused for them")
    return await take_more(worker, native=True, subprocesses=False)


def as_text(found: Mapping[int, Stacks], errors: Mapping[int, str]) -> str:
    remarks = defaultdict(list)
    for rank, why in errors.items():
        remarks[f"stacks unavailable: {why}"].append(rank)
    for rank, taken in found.items():
        if taken.note:
            remarks[taken.note].append(rank)
    merged = merge({rank: taken.threads for rank, taken in found.items()})
    blocks = [stack.as_text() for stack in merged]
    return "\n\n".join([*blocks, *(f"{spoken(v)}: {why}" for why, v in remarks.items())]) + "\n"


async def _read(worker: Worker) -> Stacks:
    try:
        if worker.member.process is None:
            raise Unavailable("the agent cannot see its process; share the pod's process namespace")
        # Without --nonblocking the worker is paused. With it, a stack that moves can spoil a read.
        threads = await _spy_on(worker.member.process.pid, "--nonblocking", _SPY_PATIENCE)
        return Stacks("py-spy", _main_first(threads))
    except Unavailable as error:
        why = str(error)
    if not worker.sampler.probe_is_late and not worker.frozen():
        with contextlib.suppress(asyncio.TimeoutError):
            _, parts = await asyncio.wait_for(worker.sampler.probe.ask("stacks"), _PROBE_PATIENCE)
            threads = _main_first(read_threads(parts.get("stacks", b"")))
            return Stacks("probe", threads, f"only its own Python frames: {why}")
    raise Unavailable(f"Python cannot run in the worker, and {why}")


async def _spy_natively(worker: Worker, pid: int) -> tuple[Thread, ...]:
    """This pauses the worker. A frozen one would keep py-spy waiting, attached."""
    worker.require_running()
    if worker.is_being_traced:
        raise Unavailable("they are being read for another request")
    worker.is_being_traced, began = True, worker.clock()
    try:
        return await _spy_on(pid, "--native", SLOW_DEADLINE - 3)
    finally:
        worker.member.sighting, worker.is_being_traced = None, False
        worker.sampler.probe.excuse_silence(began)
        worker.sampler.server.excuse_silence(began)


async def _spy_on(pid: int, mode: str, patience: float) -> tuple[Thread, ...]:
    arguments = ["dump", "--json", mode, "--pid", str(pid)]
    complaint = ""
    for _ in range(1 if mode == "--native" else 2):
        output, complaint = await run_py_spy(arguments, patience)
        with contextlib.suppress(RecordError):
            return read_threads(output)
        if "permission" in complaint.lower() or "not permitted" in complaint.lower():
            raise Unavailable("ptrace is denied; add the capability SYS_PTRACE")
    raise Unavailable(f"py-spy failed: {' '.join(complaint.split())[:200]}")


async def run_py_spy(
    arguments: list[str], patience: float, *, stop_after: float | None = None
) -> tuple[bytes, str]:
    """``stop_after`` ends a recording as Ctrl-C does, and py-spy then writes what it has."""
    program = runtime.find_program("py-spy")
    if program is None:
        raise Unavailable("py-spy is not installed; run: pip install py-spy")
    pipe = asyncio.subprocess.PIPE
    try:
        child = await asyncio.create_subprocess_exec(program, *arguments, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise Unavailable(f"py-spy cannot be run ({error})") from None

    def stop() -> None:
        with contextlib.suppress(ProcessLookupError):
            child.send_signal(signal.SIGINT)

    timer = asyncio.get_running_loop().call_later(stop_after, stop) if stop_after else None
    try:
        output, complaint = await asyncio.wait_for(child.communicate(), patience)
    except asyncio.TimeoutError:
        raise Unavailable("py-spy did not finish") from None
    finally:
        if timer:
            timer.cancel()
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
    return output, complaint.decode(errors="replace")


def _main_first(threads: tuple[Thread, ...]) -> tuple[Thread, ...]:
    """Our own thread is left out: it is the same everywhere, and never the trouble."""
    theirs = (thread for thread in threads if thread.thread_name != "rankwatch")
    return tuple(sorted(theirs, key=_precedence))


def _precedence(thread: Thread) -> tuple[bool, bool]:
    """Ray Train runs the script on a thread of its own, which then counts as the main one."""
    name = thread.thread_name or ""
    return not name.startswith("TrainingThread"), name != "MainThread"
