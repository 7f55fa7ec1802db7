"""How much of its time a rank waits, from the probe's looks at the recorders' status."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rankwatch.diagnosis.stragglers import Load

_PERIODS, _PERIOD = 3, 10.0
_FEWEST_LOOKS = 20
# Past this without progress it is a hang or a pause, which other alerts are for.
_STALLED = 10.0


@dataclass(frozen=True)
class _Batch:
    at: float
    looks: float
    waiting: int


class Waiting:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds: dict[str, float] = {}
        """By group."""
        self._clock = clock
        self._batches: collections.deque[_Batch] = collections.deque()
        self._since = self._last_at = clock()

    def add(
        self, looks: Sequence[set[str]], held_up: float, groups: Mapping[str, object], quiet: float
    ) -> None:
        """Each look is the groups with something in flight. ``held_up`` more found the GIL held."""
        now = self._clock()
        elapsed, self._last_at = now - self._last_at, now
        total = len(looks) + held_up
        counts = collections.Counter(name for look in looks for name in look)
        if looks:
            self.seconds = {
                n: self.seconds.get(n, 0.0) + elapsed * counts[n] / total for n in groups
            }
            self._batches.append(_Batch(now, total, sum(map(bool, looks))))
        if quiet > _STALLED or not groups:
            self._batches.clear()
            self._since = now
        while self._batches and now - self._batches[0].at >= _PERIODS * _PERIOD:
            self._batches.popleft()

    def load(self) -> Load | None:
        now = self._clock()
        if now - self._since < _PERIODS * _PERIOD:
            return None
        looks, waiting = [0.0] * _PERIODS, [0] * _PERIODS
        for batch in self._batches:
            if (period := int((now - batch.at) / _PERIOD)) < _PERIODS:
                looks[period] += batch.looks
                waiting[period] += batch.waiting
        if min(looks) < _FEWEST_LOOKS:
            return None
        return Load(tuple(w / n for w, n in zip(waiting, looks, strict=True)), sum(looks))
