"""How much of its time a rank waits, from the probe's samples of the recorders' status."""

import collections
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from rankwatch.diagnosis.stragglers import Load, Window

_WINDOWS = (30.0, 45.0, 180.0)
_MIN_SAMPLES = 20
# A longer time without progress is a hang or a pause, and other alerts are for those.
_STALLED = 10.0


@dataclass(frozen=True)
class _Batch:
    at: float
    samples: float
    waiting: int


class WaitSamples:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds: dict[str, float] = {}
        """By group."""
        self._clock = clock
        self._batches: collections.deque[_Batch] = collections.deque()
        self._since = self._last_at = clock()

    def add(
        self, samples: Sequence[set[str]], held_up: float, groups: Collection[str], quiet: float
    ) -> None:
        """Each sample names the busy groups. Another ``held_up`` were lost to a held GIL."""
        now = self._clock()
        elapsed, self._last_at = now - self._last_at, now
        total = len(samples) + held_up
        counts = collections.Counter(name for sample in samples for name in sample)
        if samples:
            each = elapsed / total
            self.seconds = {n: self.seconds.get(n, 0.0) + each * counts[n] for n in groups}
            self._batches.append(_Batch(now, total, sum(map(bool, samples))))
        if quiet > _STALLED or not groups:
            self._batches.clear()
            self._since = now
        while self._batches and now - self._batches[0].at >= _WINDOWS[-1]:
            self._batches.popleft()

    def load(self) -> Load:
        """Empty until there are enough samples."""
        windows = map(self._window, _WINDOWS)
        return tuple(filter(None, itertools.takewhile(bool, windows)))

    def _window(self, seconds: float) -> Window | None:
        now = self._clock()
        if now - self._since < seconds:
            return None
        samples, waiting = [0.0] * 3, [0] * 3
        for batch in self._batches:
            if (third := int(3 * (now - batch.at) / seconds)) < 3:
                samples[third] += batch.samples
                waiting[third] += batch.waiting
        if min(samples) < _MIN_SAMPLES:
            return None
        return Window(tuple(w / n for w, n in zip(waiting, samples, strict=True)), tuple(samples))
