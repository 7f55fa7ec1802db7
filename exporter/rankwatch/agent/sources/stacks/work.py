"""Telling a rank that works from one that is blocked, by what the kernel and py-spy see of it.

It works if it or its children move bytes, or use real CPU time while their stacks move. Spinning
on one line and polling in a sleep loop are not work. Nor is what its background threads do,
unless the training thread waits for them.
"""

import asyncio
import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rankwatch import proc
from rankwatch.agent.sources.stacks.source_files import SourceFiles
from rankwatch.agent.transport import py_spy
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.records import waiting
from rankwatch.records.replies import Location, Thread

_MIN_SPAN = 0.5
# Shares of a core. Helpers and polling loops have the higher bar, since they always use a little.
_REAL_CPU, _REAL_CPU_OF_HELPERS = 0.01, 0.1
# A poll uses less than this between two sleeps.
_CPU_PER_SLEEP = 0.00015
_BULK_BYTES_PER_SECOND = 128 << 10
_RECORD_FOR, _RATE = 0.9, 200
_MAX_CHILDREN = 256
_ONLY_LOOPS = re.compile(r"while\b|(pass|continue)$")


@dataclass(frozen=True)
class _Reading:
    at: float
    main: proc.Usage
    process: proc.Usage
    children: dict[int, proc.Usage]


class WorkMeter:
    def __init__(
        self,
        pid: int,
        files: SourceFiles,
        clock: Callable[[], float],
        was_paused_since: Callable[[float], bool],
    ) -> None:
        self._was_paused_since = was_paused_since
        self.worked_at = self.measured_at = -math.inf
        self.uses_cpu = False
        self.is_spinning = False
        """Whether the main thread lately used the CPU without a pause, and got nowhere."""
        self._pid, self._files, self._clock = pid, files, clock
        self._last: _Reading | None = None
        self._last_stack: list[Location] = []

    async def measure(self, thread: Thread, since: float) -> None:
        """``thread`` is the training thread. Nothing from before ``since`` is counted."""
        before = self._last
        if before is None or before.at < since:
            before, self._last_stack = await self._read(), []
        await asyncio.sleep(max(before.at + _MIN_SPAN - self._clock(), 0))
        after = self._last = await self._read()
        if self._was_paused_since(before.at):
            # Our pause ends a blocked write, and the kernel only then counts its earlier bytes.
            return
        if await self._has_worked(thread, before, after) or await self._children_work(
            before, after
        ):
            self.worked_at = after.at
        cpu, sleeps = after.main.cpu - before.main.cpu, after.main.sleeps - before.main.sleeps
        self.uses_cpu = cpu >= _REAL_CPU_OF_HELPERS * (after.at - before.at)
        self.is_spinning = self.uses_cpu and not sleeps and self.worked_at < after.at
        self.measured_at, self._last_stack = after.at, [frame.location for frame in thread.frames]

    async def _has_worked(self, thread: Thread, before: _Reading, after: _Reading) -> bool:
        span, stack = after.at - before.at, [frame.location for frame in thread.frames]
        is_main = thread.thread_name in ("MainThread", None)
        old, new = (before.main, after.main) if is_main else (before.process, after.process)
        moved, cpu = new.moved - old.moved, new.cpu - old.cpu
        if moved >= _BULK_BYTES_PER_SECOND * span:
            return True
        is_polling = await asyncio.to_thread(self._is_polling, stack)
        # The totals of the whole process include the few bytes that the probe itself reads.
        if moved and is_main and not is_polling:
            return True
        least = _REAL_CPU_OF_HELPERS if is_polling else _REAL_CPU
        if cpu >= max(least * span, _CPU_PER_SLEEP * (new.sleeps - old.sleeps)):
            if await asyncio.to_thread(self._moves, [stack, self._last_stack]):
                return True
            if await self._is_seen_to_move(self._pid, thread.thread_name):
                return True
        if not waiting.awaits_helpers(thread.frames):
            return False
        old, new = before.process, after.process
        if new.moved - old.moved >= _BULK_BYTES_PER_SECOND * span:
            return True
        is_busy = new.cpu - old.cpu >= _REAL_CPU_OF_HELPERS * span
        return is_busy and bool(await self._is_seen_to_move(self._pid))

    async def _children_work(self, before: _Reading, after: _Reading) -> bool:
        span, cpu, moved = after.at - before.at, {}, 0
        short_lived = after.process.cpu_of_ended_children - before.process.cpu_of_ended_children
        for pid, new in after.children.items():
            old = before.children.get(pid, proc.Usage())
            cpu[pid], moved = new.cpu - old.cpu, moved + new.moved - old.moved
            short_lived += new.cpu_of_ended_children - old.cpu_of_ended_children
        if moved >= _BULK_BYTES_PER_SECOND * span or short_lived >= _REAL_CPU_OF_HELPERS * span:
            return True
        if sum(cpu.values()) < _REAL_CPU_OF_HELPERS * span:
            return False
        # A program that is not Python, such as a compiler, has no stack that we could follow.
        return await self._is_seen_to_move(max(cpu, key=cpu.__getitem__)) is not False

    async def _is_seen_to_move(self, pid: int, thread: str | None = None) -> bool | None:
        stacks = defaultdict(list)
        with contextlib.suppress(Unavailable):
            for name, stack, _ in await py_spy.record(pid, _RECORD_FOR, _RATE):
                if name != "rankwatch" and thread in (None, name):
                    stacks[name].append(stack)
        return await asyncio.to_thread(any, map(self._moves, stacks.values())) if stacks else None

    def _moves(self, stacks: Sequence[Sequence[Location]]) -> bool:
        """Whether they differ in more than the turns of one loop."""
        seen = set()
        for stack in filter(None, stacks):
            if not any(_ONLY_LOOPS.match(self._files.line(where)) for where in stack[:3]):
                seen.add(tuple(stack))
            if len(seen) > 1:
                return True
        return False

    def _is_polling(self, stack: Sequence[Location]) -> bool:
        return any(map(self._files.polling_loop, [stack, self._last_stack]))

    async def _read(self) -> _Reading:
        def read(pid: int, at: float) -> _Reading:
            children = {n: proc.usage(n) for n in proc.descendants(pid)[:_MAX_CHILDREN]}
            return _Reading(at, proc.usage(pid, main_thread_only=True), proc.usage(pid), children)

        return await asyncio.to_thread(read, self._pid, self._clock())
