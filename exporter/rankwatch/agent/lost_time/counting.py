"""Giving each second of a job one cause. It does no I/O.

The ranks keep in step, so the job has one timeline, and each second of it counts for every rank.
A second is counted only once its cause is known, and is never moved to another.
"""

import math
from collections import deque

from msgspec.structs import replace

from rankwatch.agent.lost_time.attempt import Attempt
from rankwatch.agent.lost_time.pauses import MAX_KEPT, Pause
from rankwatch.agent.lost_time.totals import Totals
from rankwatch.catalogue import Loss

MAX_RESTART_GAP = 900.0
"""A longer time between two attempts is taken for a wait in the queue, which holds no GPUs."""
# Progress is heard of up to this long after it was made.
_DELAY = 2.0


class Count:
    def __init__(self, totals: Totals, now: float) -> None:
        self._totals = totals
        self._until = now - totals.behind
        self._training_since = -math.inf
        self._pauses: deque[Pause] = deque(maxlen=MAX_KEPT)
        self._paused = 0.0
        self._ranks = 0

    def totals(self, now: float) -> Totals:
        return replace(self._totals, behind=max(now - self._until, 0.0))

    def add(self, pause: Pause) -> None:
        """It counts once the job has got past it, since until then it may prove to be a hang."""
        self._pauses.append(pause)

    def advance(
        self, attempt: Attempt, ranks: int, now: float, *, is_hung: bool, shares: dict[Loss, float]
    ) -> None:
        """``shares`` are those of the time in training that slow ranks cost at present."""
        self._ranks = ranks
        if attempt.began > self._until:
            self._begin(attempt)
        if self._totals.is_hung and attempt.progress_at > self._until:
            self._lose(Loss.HANG, attempt.resumed_at)
            self._totals = replace(self._totals, is_hung=False)
        is_hung |= self._totals.is_hung
        if attempt.training_since is not None and not self._totals.is_training:
            self._lose(self._totals.next_start, attempt.training_since)
            self._totals = replace(self._totals, is_training=True, next_start=Loss.RESTART)
        if self._totals.is_training:
            finished_at = attempt.ended_at if attempt.is_clean and not is_hung else None
            self._train(finished_at or attempt.progress_at, shares)
        elif is_hung:
            self._lose(self._totals.next_start, attempt.progress_at)
        elif attempt.ended_at is not None and not attempt.is_clean:
            self._lose(self._totals.next_start, attempt.ended_at)
        elif not attempt.has_joined:
            self._lose(self._totals.next_start, now - _DELAY)
        if is_hung:
            self._lose(Loss.HANG, attempt.ended_at or now - _DELAY)
            self._totals = replace(self._totals, is_hung=True)
        if attempt.ended_at is not None:
            is_done = attempt.is_clean and not attempt.was_stopped
            self._totals = replace(
                self._totals, next_start=Loss.STARTUP if is_done else Loss.RESTART
            )

    def _begin(self, attempt: Attempt) -> None:
        is_first = self._totals.next_start is Loss.STARTUP
        if attempt.was_found_late:
            self._until = attempt.found_at
        elif is_first or attempt.launched - self._until > MAX_RESTART_GAP:
            self._until = max(self._until, attempt.launched)
        self._totals = replace(self._totals, is_hung=False, is_training=False)
        self._lose(self._totals.next_start, attempt.began)

    def _lose(self, cause: Loss, until: float) -> None:
        if until > self._until:
            self._charge(cause, self._count(until))
            self._training_since = until

    def _train(self, until: float, shares: dict[Loss, float]) -> None:
        seconds = self._count(until)
        while self._pauses and self._pauses[0].middle < self._until:
            if (pause := self._pauses.popleft()).middle > self._training_since:
                self._charge(pause.cause, pause.seconds)
                self._paused += pause.seconds * (pause.seconds > _DELAY)
        # No rank is slow during a pause, which is heard of only after it has been counted.
        exempt = min(self._paused, seconds)
        self._paused -= exempt
        for cause, share in shares.items():
            self._charge(cause, share * (seconds - exempt))

    def _count(self, until: float) -> float:
        seconds = max(until - self._until, 0.0)
        self._until += seconds
        self._totals = replace(self._totals, counted=self._totals.counted + seconds * self._ranks)
        return seconds

    def _charge(self, cause: Loss, seconds: float) -> None:
        totals = self._totals
        if (amount := min(seconds * self._ranks, totals.counted - sum(totals.lost.values()))) > 0:
            lost = totals.lost | {cause: totals.lost.get(cause, 0.0) + amount}
            self._totals = replace(totals, lost=lost)
