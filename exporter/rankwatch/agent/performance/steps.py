"""The pace of ``rankwatch.step()``."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable

_RECENT = 30.0


class Steps:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.count: int | None = None
        self.moved_at = -math.inf
        self._clock = clock
        self._marks: collections.deque[tuple[float, int]] = collections.deque()

    def observe(self, count: int | None, at: float) -> None:
        """``at`` is the time of the latest step on the host's monotonic clock."""
        if count is None or count == self.count:
            return
        self.count, self.moved_at = count, self._clock()
        self._marks.append((at, count))
        while len(self._marks) > 2 and at - self._marks[0][0] > _RECENT:
            self._marks.popleft()

    def pace(self) -> tuple[float, float] | None:
        """The mean time of the recent steps, and steps per second, which falls when they stop."""
        if len(self._marks) < 2:
            return None
        (first_at, first), (last_at, last) = self._marks[0], self._marks[-1]
        if last_at <= first_at or last <= first:
            return None
        seconds = (last_at - first_at) / (last - first)
        # We hear of a step up to a heartbeat or two after it.
        overdue = time.monotonic() - last_at - seconds - 2.0
        return seconds, 0.0 if overdue > _RECENT else (last - first) / (
            last_at - first_at + max(overdue, 0)
        )
