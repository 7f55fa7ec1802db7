"""What a worker does while it makes no progress, going by its sources."""

import math

from rankwatch.agent.recorders.recorder_set import RecorderSet
from rankwatch.agent.sources.base import WorkerSource
from rankwatch.agent.sources.poller import Poller
from rankwatch.agent.sources.stacks import FIRST_READ_AFTER, StackSource
from rankwatch.agent.sources.stacks.summary import Hints
from rankwatch.agent.sources.wait_counters import WaitCounters
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.diagnosis import stuck
from rankwatch.records import waiting
from rankwatch.records.snapshot import Cue


class Stalls:
    def __init__(
        self, info: WorkerInfo, sources: Poller[WorkerSource], recorders: RecorderSet
    ) -> None:
        self.pause: str | None = None
        """The pause that a source detects."""
        self.is_long = False
        """Whether it has been quiet for long enough that its stacks are read."""
        self._info, self._sources, self._recorders = info, sources, recorders
        self._paused_since = math.inf
        self.stacks = sources.get(StackSource)
        self.stacks.hints = self._hints

    def update(self, now: float, quiet: float) -> None:
        self.is_long = quiet >= min(FIRST_READ_AFTER, self._info.stuck_after() / 3)
        for source in self._sources.sources:
            source.note_quiet(quiet)
        seen = self.stacks.latest
        pauses = (source.pause() for source in self._sources.sources)
        # torch counts a rank as compiling also while it waits for another's lock file.
        is_waiting = seen is not None and seen.cue in (Cue.LOCK, Cue.DEBUGGER)
        self.pause = None if is_waiting else next(filter(None, pauses), None)
        began = self.stacks.paused_since if seen and seen.pause else now
        self._paused_since = max(min(self._paused_since, began), now - quiet)
        if self.pause is None:
            self._paused_since = math.inf

    @property
    def is_working(self) -> bool | None:
        return self.stacks.is_working(stuck.work_counts_for(self._info.stuck_after()))

    @property
    def held(self) -> tuple[str | None, float | None]:
        """The call in which its stack shows it to wait for other ranks, and for how long."""
        if (seconds := self.stacks.waited_for_gpu) is not None:
            return waiting.GPU, seconds
        latest = self.stacks.latest
        return latest.held_in if latest else None, self.stacks.held_for

    def pause_is_over(self, now: float) -> bool:
        if self.pause is None:
            return False
        limits = self._info.stuck_after(), self._info.pause_limit
        return now - self._paused_since >= stuck.longest_pause(*limits, bool(self.is_working))

    def background_groups(self) -> set[str]:
        """While the training thread waits for another thread, that thread's waits are its own."""
        seen = self.stacks.latest
        if seen and waiting.awaits_thread(seen.thread.frames):
            return set()
        return self._recorders.threads.background_groups()

    def _hints(self) -> Hints:
        return Hints(
            user_code=self._info.script.user_code,
            pause_in=self._info.settings.pause_in or (),
            first_thread=self._info.script.thread,
            training_threads=self._recorders.threads.training_threads(),
            is_quiet=self.is_long,
            has_only_gloo=self._info.has_only_gloo,
            uses_gpu=self._recorders.uses_gpu,
            has_unseen_work=self._recorders.unseen is not None,
            sequence_numbers=self._recorders.sequence_numbers,
            unenqueued=self._recorders.unenqueued(),
            store_calls=self._sources.get(WaitCounters).store_calls(),
        )
