"""A quiet worker's Python stacks. They show its line, and whether it waits, works or is blocked."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import Callable

from rankwatch.agent.sources.base import WorkerSource
from rankwatch.agent.sources.stacks import summary
from rankwatch.agent.sources.stacks.source_files import SourceFiles
from rankwatch.agent.sources.stacks.summary import Hints, StackSummary
from rankwatch.agent.sources.stacks.work import WorkMeter
from rankwatch.agent.transport import py_spy
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.records import RecordError, frames, waiting
from rankwatch.records.replies import (
    Introspection,
    Stacks,
    Thread,
    read_introspection,
    read_threads,
)
from rankwatch.records.snapshot import Cue

FIRST_READ_AFTER = 20.0
"""The longest that a worker is quiet before its stacks are read."""
_PROBE_TIMEOUT = 1.5
_MAX_INTERVAL, _RECENT = 30.0, 5.0


class StackSource(WorkerSource):
    name = "stacks"
    is_reported = False
    only_when_quiet = True

    def __init__(self, worker: WorkerClient, clock: Callable[[], float]) -> None:
        super().__init__(worker, clock)
        self.hints: Callable[[], Hints] = Hints
        self.latest: StackSummary | None = None
        """Forgotten as soon as the worker makes progress."""
        self.paused_since = self._held_since = self._progress_at = clock()
        self._held_until = self._read_at = -math.inf
        self._last: StackSummary | None = None
        self._gpu_wait: tuple[float, int] | None = None
        """Since when it has waited for its GPU, and how many reads have shown that."""
        self._marks: tuple[object, object] = None, None
        self._files = SourceFiles(worker.process)
        self._meter = worker.process and WorkMeter(
            worker.process.pid, self._files, clock, worker.was_paused_since
        )

    @property
    def is_stale(self) -> bool:
        return self.clock() - self._read_at > self.interval

    @property
    def recent(self) -> StackSummary | None:
        """Also of a rank that others wait for although it seems to make progress."""
        is_recent = self._last and self.clock() - self._last.at < _RECENT
        return self.latest or (self._last if is_recent else None)

    @property
    def held_for(self) -> float | None:
        """How long one call has held the training thread, as far as reads have confirmed that."""
        if not (self.latest and self.latest.held_in):
            return None
        return max(self._held_until - self._held_since, 0.0)

    @property
    def waited_for_gpu(self) -> float | None:
        """How long it has, with no sign of work. One read is not enough, since most steps wait."""
        since, reads = self._gpu_wait or (0.0, 0)
        return self.clock() - since if self.latest and reads > 1 else None

    @property
    def worked_at(self) -> float:
        return self._meter.worked_at if self._meter else -math.inf

    @property
    def without_work(self) -> float | None:
        """For how long it was measured not to work, if it has worked since its last progress."""
        if not self._meter or self._meter.worked_at < self._progress_at:
            return None
        return self._meter.measured_at - self._meter.worked_at

    @property
    def uses_cpu(self) -> bool:
        return bool(self._meter and self._meter.uses_cpu)

    def is_working(self, within: float) -> bool | None:
        if self._meter and self.clock() - self._meter.worked_at < within + self.interval:
            return True
        return False if self._meter and self._meter.measured_at > self._progress_at else None

    def is_due(self, since_read: float) -> bool:
        return self.is_stale  # which counts the reads for a verdict too

    def note_quiet(self, seconds: float) -> None:
        # The longer nothing has moved, the less often it is worth reading again.
        self.interval = min(max(seconds / 8, 2.0), _MAX_INTERVAL)
        self._progress_at = self.clock() - seconds
        if self.latest and self.latest.at < self._progress_at - 0.01:
            self.latest = self._gpu_wait = None
        elif self.held_for and self._switches() == self._marks[0]:
            self._held_until = self.clock()
        elif self.held_for is not None:
            self.interval = min(self.interval, _RECENT)

    def pause(self) -> str | None:
        return self.latest.pause if self.latest else None

    async def read(self) -> None:
        began = self._read_at = self.clock()
        with contextlib.suppress(RecordError):
            await self.take()
            if self._meter and self._last and not self._last.held_in:
                await self._meter.measure(self._last.thread, self._progress_at)
            self._note_gpu_wait(began)

    def _note_gpu_wait(self, began: float) -> None:
        """CUDA spins while it waits, so that shows the wait on a line that does not."""
        seen, meter = self.latest, self._meter
        if not (seen and meter) or seen.held_in or meter.worked_at >= began:
            self._gpu_wait = None
        elif seen.cue is Cue.GPU or (meter.is_spinning and self.hints().has_unseen_work):
            is_first_read = began - self._progress_at < 1.25 * FIRST_READ_AFTER
            first = max(self._progress_at, meter.worked_at) if is_first_read else began
            since, reads = self._gpu_wait or (first, 0)
            self._gpu_wait = since, reads + 1
        else:
            self._gpu_wait = None

    async def take(self) -> Stacks:
        began, hints, process = self.clock(), self.hints(), self.worker.process
        switches, found = self._switches(), await self._all_threads()
        threads = summary.training_thread_first(found.threads, hints)
        arguments = began, threads, await self._introspect(threads[0]), self._files, hints
        seen = await asyncio.to_thread(summary.summarise, *arguments)
        if seen.cue is Cue.LOADER and process:
            site = await summary.loader_site(process.pid, hints)
            seen = dataclasses.replace(seen, loader_site=site)
        self._note(seen, switches, hints)
        return found

    def _note(self, seen: StackSummary, switches: object, hints: Hints) -> None:
        if self._last and seen.at < self._last.at:
            return  # a later read was quicker
        before = self.latest
        # What the first read shows has probably been so since the last progress.
        since = seen.at if before else max(self._progress_at, seen.at - 1.25 * FIRST_READ_AFTER)
        if not before or seen.pause != before.pause:
            self.paused_since = since
        # A loop of short waits looks like one long wait. It is one if the thread has not woken,
        # or if torch has counted no new call.
        marks = switches, seen.count_of_calls(hints)
        is_same = any(a is not None and a == b for a, b in zip(marks, self._marks, strict=True))
        if not before or not is_same or seen.thread.frames != before.thread.frames:
            self._held_since, self._held_until = since, -math.inf
        elif seen.at > before.at:
            self._held_until = max(self._held_until, seen.at)
        self.latest = self._last = seen
        self._marks = marks

    def _switches(self) -> bytes | None:
        return (self.worker.process and self.worker.process.context_switches()) or None

    async def _introspect(self, thread: Thread) -> Introspection:
        """This runs inside the worker, so it is asked only of a thread that stands still."""
        is_still = self.latest is not None and self.latest.thread.frames == thread.frames
        is_waiting = waiting.held_in(thread.frames, "") or waiting.awaits_helpers(thread.frames)
        if (is_still or is_waiting) and not self.worker.probe_is_late:
            with contextlib.suppress(asyncio.TimeoutError, Unavailable, RecordError):
                asking = self.worker.probe.ask(f"introspect {thread.thread_id}")
                _, parts = await asyncio.wait_for(asking, _PROBE_TIMEOUT)
                return read_introspection(parts.get("found", b""))
        return self.latest.inside if self.latest and is_still else Introspection()

    async def _all_threads(self) -> Stacks:
        worker, outside = self.worker, None
        try:
            if worker.process is None:
                fix = "share the pod's process namespace"
                raise Unavailable(f"the agent cannot see its process; {fix}")
            outside = Stacks("py-spy", await py_spy.dump(worker.process.pid))
            # py-spy does not pause the worker, so it can lose the frames of a stack that moves.
            if any(frames.site_of(thread.frames) for thread in outside.threads[:1]):
                return outside
            why = "py-spy found none of the script's"
        except Unavailable as error:
            why = str(error)
        if not worker.probe_is_late and not worker.frozen():
            with contextlib.suppress(asyncio.TimeoutError, Unavailable):
                _, parts = await asyncio.wait_for(worker.probe.ask("stacks"), _PROBE_TIMEOUT)
                threads = py_spy.main_first(read_threads(parts.get("stacks", b"")))
                return Stacks("probe", threads, f"only its own Python frames: {why}")
        if outside is None:
            raise Unavailable(f"Python cannot run in the worker, and {why}")
        return outside
