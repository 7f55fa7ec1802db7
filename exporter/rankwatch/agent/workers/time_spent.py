"""Where a worker's training thread spends its time, from the probe's samples of its stack."""

import asyncio
import functools
from collections.abc import Callable

from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.sources.stacks.source_files import SourceFiles
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.agent.workers.steps import Steps
from rankwatch.agent.workers.stretches import Stretches
from rankwatch.catalogue import ThreadActivity
from rankwatch.diagnosis.run_ahead import GpuWaits
from rankwatch.records import activities, frames
from rankwatch.records.activities import Seen
from rankwatch.records.replies import Frame, Location
from rankwatch.records.samples import Stack, StackSamples
from rankwatch.records.snapshot import Site

_MAX_FUNCTIONS = _MAX_LINES = 20_000
_LATE = 2.0


class _NotYet(Exception):
    """A function or a source line has yet to arrive, so the result is not to be remembered."""


class TimeSpent:
    def __init__(
        self, info: WorkerInfo, files: SourceFiles, tasks: Tasks, clock: Callable[[], float]
    ) -> None:
        self.seconds: dict[ThreadActivity, float] = {}
        """Empty until the probe has sent samples, which that of 0.1.0 never does."""
        self.steps = Steps()
        self.stretches = Stretches()
        self.gpu_waits = GpuWaits()
        self._info, self._files, self._tasks, self._clock = info, files, tasks, clock
        self._functions: list[tuple[str, str]] = []
        self._lines: dict[Location, str] = {}
        self._unread: set[Location] = set()
        self._is_reading = False
        self._observed_at = clock()
        self._remembered = functools.lru_cache(maxsize=128)(self._describe)

    @property
    def known_functions(self) -> int:
        return len(self._functions)

    def observe(self, found: StackSamples, *, uses_gpu: bool) -> None:
        if found.first_function == len(self._functions) < _MAX_FUNCTIONS:
            self._functions += found.functions
        if found.optimizer_steps and self.steps.source != "declared":
            self.steps.observe_count("optimizer", *found.optimizer_steps)
        self.seconds = self.seconds or dict.fromkeys(ThreadActivity, 0.0)
        # The worker's clock goes on while its job is suspended, and ours does not.
        room, self._observed_at = self._clock() - self._observed_at + _LATE, self._clock()
        for sample in found.samples:
            if (seconds := min(sample.seconds, room)) <= 0 or not sample.stacks:
                continue
            try:
                seen, site, is_backward = self._remembered(
                    sample.stacks, sample.is_asleep, uses_gpu
                )
            except _NotYet as guess:
                seen, site, is_backward = guess.args
            seen = activities.in_phase(seen, sample.phase) if sample.phase else seen
            is_between_calls = not (is_backward or seen.activity is ThreadActivity.WAIT)
            step = self.steps.observe_sample(sample, is_between_calls=is_between_calls)
            self.stretches.begin_sample(step, sample.calls)
            if step is not None and seen == Seen(ThreadActivity.GPU):
                self.gpu_waits.observe(step)
            in_gc = 0.0 if seen.is_pause else min(sample.in_gc, seconds)
            for part, how in ((in_gc, Seen(ThreadActivity.GC)), (seconds - in_gc, seen)):
                if part > 1e-6:
                    self.seconds[how.activity] += part
                    self.stretches.add(part, how, site)
        if self._unread and not self._is_reading:
            self._is_reading = True
            self._tasks.start(self._read_lines())

    def _describe(
        self, numbered: tuple[Stack, ...], is_asleep: bool, uses_gpu: bool
    ) -> tuple[Seen, Site | None, bool]:
        """Also tells whether it is in a backward pass, which calls collectives as it goes."""
        stacks = [self._frames(stack) for stack in numbered]
        own, chosen = stacks[0], self._info.settings
        line = self._lines.get(own[0].location) if own else ""
        seen = activities.of_stacks(
            stacks,
            line or "",
            is_asleep=is_asleep,
            uses_gpu=uses_gpu,
            pause_in=chosen.pause_in or (),
        )
        site = frames.site_of(own, self._info.script.user_code)
        is_backward = bool(own) and "torch/autograd/" in own[0].filename
        found = seen, site and Site(site.function, site.file, site.line), is_backward
        if sum(map(len, numbered)) // 2 > sum(map(len, stacks)):
            raise _NotYet(*found)
        if line is None and len(self._unread) < _MAX_LINES:
            self._unread.add(own[0].location)
            raise _NotYet(*found)
        return found

    def _frames(self, stack: Stack) -> tuple[Frame, ...]:
        known, pairs = self._functions, zip(stack[::2], stack[1::2], strict=False)
        return tuple(Frame(*known[number], line) for number, line in pairs if number < len(known))

    async def _read_lines(self) -> None:
        """The files may be on a file system that hangs, so no sample waits for them."""
        wanted, self._unread = self._unread, set()
        try:
            found = await asyncio.to_thread(lambda: {at: self._files.line(at) for at in wanted})
            self._lines = (self._lines if len(self._lines) < _MAX_LINES else {}) | found
        finally:
            self._is_reading = False
