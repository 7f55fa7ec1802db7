"""Every thread's Python stack, read from outside the worker where that is allowed."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass

from rankwatch.agent.channels import Unavailable
from rankwatch.agent.worker import Worker
from rankwatch.records import RecordError
from rankwatch.records.replies import Thread, read_threads

_SPY_PATIENCE = 5.0
_PROBE_PATIENCE = 1.5


@dataclass(frozen=True)
class Stacks:
    source: str
    threads: tuple[Thread, ...]

    def as_text(self) -> str:
        lines = []
        for thread in self.threads:
            holds = " (holds the GIL)" if thread.owns_gil else ""
            lines.append(f"  thread {thread.thread_name or thread.thread_id}{holds}")
            lines += [f"    {f.name} ({f.filename}:{f.line})" for f in thread.frames]
        return "\n".join(lines)


async def take(worker: Worker) -> Stacks:
    try:
        return Stacks("py-spy", _main_first(await _spy_on(worker)))
    except Unavailable as error:
        why = str(error)
    if not worker.sampler.probe_is_late and not worker.frozen():
        with contextlib.suppress(asyncio.TimeoutError):
            _, parts = await asyncio.wait_for(worker.sampler.probe.ask("stacks"), _PROBE_PATIENCE)
            return Stacks("probe", _main_first(read_threads(parts.get("stacks", b""))))
    raise Unavailable(f"Python cannot run in the worker, and {why}")


async def _spy_on(worker: Worker) -> tuple[Thread, ...]:
    if worker.member.process is None:
        raise Unavailable("the agent cannot see its process; share the pod's process namespace")
    scripts = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    search = os.pathsep.join([*scripts, os.path.dirname(sys.executable), *os.get_exec_path()])
    program = shutil.which("py-spy", path=search)
    if program is None:
        raise Unavailable("py-spy is not installed; run: pip install py-spy")
    # Without --nonblocking the worker is paused. With it, a stack that moves can spoil a read.
    command = [program, "dump", "--json", "--nonblocking", "--pid", str(worker.member.process.pid)]
    complaint = ""
    for _ in range(2):
        output, complaint = await _run(command)
        with contextlib.suppress(RecordError):
            return read_threads(output)
        if "permission" in complaint.lower() or "not permitted" in complaint.lower():
            raise Unavailable("ptrace is denied; add the capability SYS_PTRACE")
    raise Unavailable(f"py-spy failed: {' '.join(complaint.split())[:200]}")


async def _run(command: list[str]) -> tuple[bytes, str]:
    pipe = asyncio.subprocess.PIPE
    try:
        child = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise Unavailable(f"py-spy cannot be run ({error})") from None
    try:
        output, complaint = await asyncio.wait_for(child.communicate(), _SPY_PATIENCE)
    except asyncio.TimeoutError:
        raise Unavailable("py-spy did not finish") from None
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
    return output, complaint.decode(errors="replace")


def _main_first(threads: tuple[Thread, ...]) -> tuple[Thread, ...]:
    return tuple(sorted(threads, key=lambda thread: thread.thread_name != "MainThread"))
