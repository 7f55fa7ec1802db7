"""A worker's recent training, cut into stretches of whole steps that last about two seconds."""

import collections
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from rankwatch.catalogue import ThreadActivity
from rankwatch.diagnosis import stragglers
from rankwatch.diagnosis.stragglers import Load, Stretch
from rankwatch.diagnosis.uneven import StepWait
from rankwatch.records.activities import Seen
from rankwatch.records.snapshot import Site

_Key = TypeVar("_Key")

_SHORTEST = 1.75
# A longer one holds a pause, an evaluation or a hang, and says nothing about the usual step.
_LONGEST, _TIMES_USUAL = 6.0, 3
_MIN_SAMPLES_IN_STEP, _MAX_STEPS = 4, 64
_EXPLAINED = 12
_MAX_SITES = 50


@dataclass
class _Open:
    seconds: float = 0.0
    held: float = 0.0
    squares: float = 0.0
    by_activity: dict[ThreadActivity, float] = field(default_factory=dict)
    by_site: dict[Site, float] = field(default_factory=dict)


class Stretches:
    def __init__(self) -> None:
        self.step_waits: collections.deque[StepWait] = collections.deque(maxlen=_MAX_STEPS)
        """Of the latest steps that had enough samples each."""
        self._stretches: collections.deque[Stretch] = collections.deque(maxlen=stragglers.LONGEST)
        self._detailed: collections.deque[_Open] = collections.deque(maxlen=_EXPLAINED)
        self._lengths: collections.deque[float] = collections.deque(maxlen=7)
        self._longest = _LONGEST
        self._open, self._mark = _Open(), object()
        self._step: int | None = None
        self._of_step: list[tuple[float, bool]] = []
        self._load: Load | None = None

    @property
    def has_stopped(self) -> bool:
        return self._open.seconds > self._longest

    def begin_sample(self, step: int | None, calls: int) -> None:
        """Without a known step, a stretch ends at a collective."""
        if step != self._step:
            self._end_step()
            self._step, self._of_step = step, []
        mark = calls if step is None else step
        if mark != self._mark and self._open.seconds >= _SHORTEST:
            self._end_stretch()
        self._mark = mark

    def add(self, seconds: float, seen: Seen, site: Site | None) -> None:
        now = self._open
        now.seconds += seconds
        now.squares += seconds**2
        now.by_activity[seen.activity] = now.by_activity.get(seen.activity, 0.0) + seconds
        if seen.is_held:
            now.held += seconds
        elif site and (site in now.by_site or not self.has_stopped):
            now.by_site[site] = now.by_site.get(site, 0.0) + seconds
        if self._step is not None and not self.has_stopped:
            self._of_step.append((seconds, seen.is_held))

    def load(self) -> Load:
        if self._load is None:
            spent = self._shares(one.by_activity for one in self._detailed)
            activities = tuple(spent.get(activity, 0.0) for activity in ThreadActivity)
            self._load = stragglers.load(list(reversed(self._stretches)), activities)
        return self._load

    def by_site(self) -> list[tuple[Site, float]]:
        """The share of its time at each line of its own work."""
        spent = self._shares(one.by_site for one in self._detailed)
        return sorted(spent.items(), key=lambda found: -found[1])[:_MAX_SITES]

    def _shares(self, parts: Iterable[Mapping[_Key, float]]) -> dict[_Key, float]:
        total, shares = sum(one.seconds for one in self._detailed), dict[_Key, float]()
        for part in parts:
            for key, seconds in part.items():
                shares[key] = shares.get(key, 0.0) + seconds / total
        return shares

    def _end_stretch(self) -> None:
        ended, is_first = self._open, not self._lengths
        if not (self.has_stopped or is_first):
            self._stretches.append(Stretch(ended.seconds, ended.held, ended.squares))
            self._detailed.append(ended)
        self._lengths.append(ended.seconds)
        self._longest = max(_LONGEST, _TIMES_USUAL * statistics.median_low(self._lengths))
        self._open, self._load = _Open(), None

    def _end_step(self) -> None:
        if self._step is None or len(self._of_step) < _MIN_SAMPLES_IN_STEP or self.has_stopped:
            return
        halves = self._of_step[::2], self._of_step[1::2]
        shares = [sum(s for s, held in half if held) / sum(s for s, _ in half) for half in halves]
        seconds = sum(seconds for seconds, _ in self._of_step)
        self.step_waits.append(StepWait(self._step, seconds, shares[0], shares[1]))
