"""Measuring a job's steps against their own past.

Quartiles decide, and not means, so that evaluations and checkpoints slow nothing down.
"""

import collections
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from rankwatch.catalogue import ThreadActivity
from rankwatch.diagnosis.verdict import Slowdown

_WARM_UP = 2
_MIN_USUAL, _MAX_USUAL, _RECENT = 4, 1200, 20
_SLOW, _STILL_SLOW = 1.1, 1.07
ACCEPTED_AFTER = 3600.0
"""A pace that lasts this long becomes the norm, such as after a larger batch size."""


class _Lap(NamedTuple):
    """The steps between two readings."""

    step_seconds: float
    activities: Sequence[float]


class Norm:
    def __init__(self) -> None:
        self.usual_step: float | None = None
        self.slowdown: Slowdown | None = None
        self._usual: collections.deque[_Lap] = collections.deque(maxlen=_MAX_USUAL)
        self._recent: collections.deque[_Lap] = collections.deque()
        self._last: tuple[float, int] | None = None
        self._to_skip = _WARM_UP
        self._slow_since = 0.0

    def note_restart(self) -> None:
        """The norm stays, since a job may well come back on a slower host."""
        self._last, self._to_skip, self.slowdown = None, _WARM_UP, None

    def observe(self, at: float, steps: int, activities: Sequence[float]) -> None:
        """Call it every few seconds with the latest step, and the job's recent shares of time."""
        last, self._last = self._last, (at, steps)
        if last is None or steps <= last[1] or at <= last[0]:
            return
        if self._to_skip:
            self._to_skip -= 1
            return
        self._recent.append(_Lap((at - last[0]) / (steps - last[1]), activities))
        if len(self._recent) <= _RECENT:
            return
        oldest = self._recent.popleft()
        if not self.slowdown:
            self._usual.append(oldest)
            self._slow_since = at
        elif at - self._slow_since > ACCEPTED_AFTER:
            self._usual.clear()
        self.usual_step, self.slowdown = self._judge()

    def _judge(self) -> tuple[float | None, Slowdown | None]:
        if len(self._usual) < _MIN_USUAL:
            return None, None
        _, usual, usual_high = statistics.quantiles(lap.step_seconds for lap in self._usual)
        low, recent, _ = statistics.quantiles(lap.step_seconds for lap in self._recent)
        if self.slowdown:
            is_slow = recent > _STILL_SLOW * usual
        else:
            is_slow = low > max(_SLOW * usual, usual_high)
        if not is_slow:
            return usual, None
        before, now = _shares(self._usual), _shares(list(self._recent)[_RECENT // 2 :])
        shares = zip(ThreadActivity, before, now, strict=False)
        growth = {activity: new * recent - old * usual for activity, old, new in shares}
        grown = max(growth, key=growth.__getitem__, default=ThreadActivity.OTHER)
        ratio = round(recent / usual - 1, 3)
        return usual, Slowdown(ratio, round(recent, 6), round(usual, 6), grown.value)


def _shares(laps: Sequence[_Lap]) -> list[float]:
    known = (lap.activities for lap in laps if lap.activities)
    return [statistics.median(shares) for shares in zip(*known, strict=False)]
