"""The reads of a GPU's whole ring under ``--gpu-timing``, and the durations that they gave.

All ranks are read when the wall clock shows the same round number. Their rings then hold the same
collectives, and a read that holds the GIL delays the job once, and not once for each rank.
"""

import math

from rankwatch.records import durations
from rankwatch.records.dump import Dump

_BUDGET = 0.001  # of a core
_MIN_PERIOD = 8.0
_EARLY, _LATE = 0.75, 2.0
_WINDOW = 120.0


class TimedReads:
    def __init__(self) -> None:
        self.read_at = -math.inf
        self._latest: durations.Durations | None = None
        self._period, self._claimed = _MIN_PERIOD, -math.inf

    def claim(self, cost: float, wall: float) -> float | None:
        """If a read that costs this much CPU time is nearly due, the seconds until it is."""
        # Periods are powers of two, so that ranks whose rings differ in size still coincide.
        self._period = 2 ** math.ceil(math.log2(max(cost / _BUDGET, _MIN_PERIOD)))
        due = (wall + _EARLY) // self._period * self._period
        if due == self._claimed or wall - due > _LATE:
            return None
        self._claimed = due
        return max(due - wall, 0.0)

    def observe(self, dump: Dump, now: float) -> None:
        self._latest, self.read_at = durations.reduce(dump, _WINDOW), now

    def latest(self, now: float) -> durations.Durations | None:
        return self._latest if now - self.read_at < 2.5 * self._period else None
