"""The answer to ``/peer/pace``, for the agents of release 0.1.0 in a job that a later one leads.

They report the share of samples in which a rank had something in flight. That cannot be compared
with samples of stacks, so their ranks are compared only with each other.
"""

import itertools
import math
import statistics
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from rankwatch.agent.performance.ranking import INTERVAL, MAX_NAMED
from rankwatch.catalogue import STRAGGLER_THRESHOLD

_TRIALS_PER_RANK = 20_000


class Window(NamedTuple):
    """Each has a value for each third of the window, newest first."""

    waited: tuple[float, float, float]
    samples: tuple[float, float, float]


class Report(msgspec.Struct, frozen=True):
    loads: dict[int, tuple[Window, ...]]


class Usual(msgspec.Struct, frozen=True):
    waited: tuple[float, ...]
    variance: tuple[float, ...]
    ranks: int


class Ranking(msgspec.Struct, frozen=True):
    typical: tuple[Usual, ...] = ()
    """From this each agent scores its own ranks."""
    slowest: dict[int, float] = {}


class Ranker:
    def __init__(self) -> None:
        self._loads: dict[int, tuple[float, tuple[Window, ...]]] = {}
        self._ranking, self._ranked_at = Ranking(), -math.inf

    def add(self, report: Report, now: float, max_age: float) -> Ranking:
        self._loads |= {rank: (now, load) for rank, load in report.loads.items()}
        if now - self._ranked_at >= INTERVAL / 2:
            self._loads = {n: kept for n, kept in self._loads.items() if now - kept[0] < max_age}
            loads = {rank: load for rank, (_, load) in self._loads.items()}
            typical = _typical(loads.values())
            scores = {n: next(filter(None, map(_lost, loads[n], typical)), 0.0) for n in loads}
            worst = sorted(scores, key=lambda rank: -scores[rank])[:MAX_NAMED]
            slowest = {rank: scores[rank] for rank in worst if scores[rank] > STRAGGLER_THRESHOLD}
            self._ranking, self._ranked_at = Ranking(typical, slowest), now
        return self._ranking


def _typical(loads: Collection[tuple[Window, ...]]) -> tuple[Usual, ...]:
    found = []
    for of_each_rank in itertools.zip_longest(*loads):
        windows = [window for window in of_each_rank if window]
        if len(windows) < max(2, len(loads) / 2):
            break
        waited = tuple(map(statistics.median_high, zip(*(w.waited for w in windows), strict=True)))
        samples = map(statistics.median_low, zip(*(w.samples for w in windows), strict=True))
        variance = (v / min(len(windows) - 1, 8) for v in map(_variance, waited, samples))
        found.append(Usual(waited, tuple(variance), len(windows)))
    return tuple(found)


def _lost(own: Window, peers: Usual) -> float:
    """0 where the gap may be chance, or one long stall."""
    gaps = [theirs - ours for ours, theirs in zip(own.waited, peers.waited, strict=True)]
    error = math.sqrt(sum(map(_variance, own.waited, own.samples)) + sum(peers.variance))
    is_certain = sum(gaps) > error * math.sqrt(2 * math.log(peers.ranks * _TRIALS_PER_RANK))
    lost = sum(gaps) / len(gaps)
    return lost if is_certain and min(gaps) > lost / 4 else 0.0


def _variance(share: float, samples: float) -> float:
    return max(share * (1 - share), 0.0) / max(samples, 1.0)
