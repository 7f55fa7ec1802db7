"""One attempt of a job, as this host's workers show it. Times are on the clock that is passed."""

import math
import statistics
import time
from collections.abc import Collection, Sequence

from rankwatch import proc
from rankwatch.agent.workers.worker import Worker

# A process that is older than this when it becomes a rank, or starts one, had other work before.
_MAX_LAUNCH_TIME = 600.0
_FOUND_WITHIN = 60.0
# Without steps, collectives that go on for this long show that start-up is over.
_STEADY_FOR, _MAX_STEADY_GAP = 60.0, 30.0
_HEARTBEAT, _SAME_MOMENT = 1.1, 0.01

_Step = tuple[float, int]


class Attempt:
    def __init__(self, workers: Collection[Worker], now: float) -> None:
        first = min(workers, key=lambda worker: worker.info.hello.at)
        self.began = now - (time.monotonic() - first.info.hello.at)
        journals = [first.journal, *([first.launcher.journal] if first.launcher else [])]
        starts = (now - proc.age(one.process.pid) for one in journals if one.process)
        self.launched = min([self.began, *(t for t in starts if self.began - t < _MAX_LAUNCH_TIME)])
        self.found_at = now
        self.progress_at = self.resumed_at = self.began
        """``resumed_at`` is when the progress that was heard of last began."""
        self.has_joined = False
        self.stuck_after = math.inf
        self.training_since: float | None = None
        self.ended_at: float | None = None
        self.is_clean = self.was_stopped = False
        self._living = set(workers)
        self._steps, self._step_time = 0, 0.0
        self._steady_since: float | None = None

    @property
    def was_found_late(self) -> bool:
        return self.found_at - self.began > _FOUND_WITHIN

    def includes_any(self, workers: Collection[Worker]) -> bool:
        return not self._living.isdisjoint(workers)

    def follow(self, living: Sequence[Worker], now: float) -> None:
        """One rank stands for all, since they keep in step."""
        self._living = set(living)
        worker = next((worker for worker in living if worker.is_progressing), living[0])
        self.has_joined, self.stuck_after = worker.has_joined, worker.info.stuck_after()
        recent, offset = worker.time_spent.steps.recent, now - time.monotonic()
        steps = [(at + offset, count) for at, count in recent]
        at, count = steps[-1] if steps else (-math.inf, 0)
        # A step has its exact time, whereas a collective is dated when it is heard of.
        if (still := worker.quiet) is not None and now - still > at + _HEARTBEAT:
            at = now - still
        if at > self.progress_at + _SAME_MOMENT:
            if self._steady_since is None or at - self.progress_at > _MAX_STEADY_GAP:
                self._steady_since = at
            self.progress_at, self.resumed_at = at, at - self._time_of(count - self._steps)
        self._steps = count
        if len(steps) > 1:
            self._step_time = statistics.median_low(map(_step_time, steps, steps[1:]))
        if self.training_since is None:
            self.training_since = self._start_of_training(steps, worker.time_spent.steps.source)

    def end(self, workers: Collection[Worker], now: float) -> None:
        """Call it again for as long as the judgement of their ends may change."""
        self.ended_at = now if self.ended_at is None else self.ended_at
        self.is_clean = all(w.outcome and w.outcome.ending().has_finished for w in workers)
        self.was_stopped = any(worker.was_told_to_stop for worker in workers)
        if self.is_clean and self.training_since is None:
            self.training_since = self._steady_since

    def _start_of_training(self, steps: Sequence[_Step], source: str | None) -> float | None:
        since = self._steady_since
        if len(steps) > 1 and since is not None:
            at, count = steps[0]
            if source == "rhythm":  # which is found only after many steps
                return max(at - count * self._step_time, since)
            return at - self._time_of(count)
        return since if since is not None and self.progress_at - since >= _STEADY_FOR else None

    def _time_of(self, steps: int) -> float:
        """Of steps that one heartbeat has brought."""
        return min(max(steps, 0) * self._step_time, 2 * _HEARTBEAT)


def _step_time(earlier: _Step, later: _Step) -> float:
    return (later[0] - earlier[0]) / max(later[1] - earlier[1], 1)
