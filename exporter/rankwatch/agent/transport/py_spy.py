"""Running py-spy, which reads a worker's stacks from outside and so needs no GIL."""

import asyncio
import contextlib
import math
import re
import signal
import tempfile
from collections.abc import Iterable

from rankwatch import runtime
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.records import RecordError
from rankwatch.records.replies import Location, Thread, read_threads

_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d+))?\)")


async def dump(pid: int, timeout: float = 5.0, *, native: bool = False) -> tuple[Thread, ...]:
    """Only ``native`` pauses the process. Without a pause, a moving stack can spoil one attempt."""
    arguments = ["dump", "--json", "--native" if native else "--nonblocking", "--pid", str(pid)]
    complaint = ""
    for _ in range(1 if native else 2):
        output, complaint = await run(arguments, timeout)
        with contextlib.suppress(RecordError):
            return main_first(read_threads(output))
        if "permission" in complaint.lower() or "not permitted" in complaint.lower():
            raise Unavailable("ptrace is denied; add the capability SYS_PTRACE")
    raise Unavailable(f"py-spy failed: {' '.join(complaint.split())[:200]}")


async def record(pid: int, seconds: float, rate: int) -> list[tuple[str, list[Location], int]]:
    """Sample without a pause. Gives each thread's name and stack, and how often it was seen."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as output:
        arguments = ["record", "--nonblocking", "--idle", "--threads", "--full-filenames"]
        arguments += ["--format=raw", f"--duration={math.ceil(seconds)}", f"--rate={rate}"]
        await run([*arguments, f"--output={output.name}", f"--pid={pid}"], 5.0, stop_after=seconds)
        lines = output.read().splitlines()
    found = []
    for line in lines:
        stack, _, count = line.rpartition(" ")
        thread, *outermost_first = stack.split(";")
        matches = filter(None, map(_FRAME.fullmatch, reversed(outermost_first)))
        frames = [(m[1], m[2], int(m[3]) if m[3] else None) for m in matches]
        if count.isdecimal():
            found.append((thread.rpartition("): ")[2], frames, int(count)))
    return found


async def run(
    arguments: list[str], timeout: float, *, stop_after: float | None = None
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

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            child.send_signal(number)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(stop_after, send, signal.SIGINT) if stop_after else None
    try:
        output, complaint = await asyncio.wait_for(child.communicate(), timeout)
    except asyncio.TimeoutError:
        raise Unavailable("py-spy did not finish") from None
    finally:
        if timer:
            timer.cancel()
        if child.returncode is None:
            send(signal.SIGKILL)
    return output, complaint.decode(errors="replace")


def main_first(threads: Iterable[Thread]) -> tuple[Thread, ...]:
    """The probe's own thread is left out: it is the same everywhere, and never the problem."""
    theirs = (thread for thread in threads if thread.thread_name != "rankwatch")
    return tuple(sorted(theirs, key=_precedence))


def _precedence(thread: Thread) -> tuple[bool, bool]:
    """Ray Train runs the script on a thread of its own, which then counts as the main one."""
    name = thread.thread_name or ""
    return not name.startswith("TrainingThread"), name != "MainThread"
