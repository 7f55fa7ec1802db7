"""Ranking a job's ranks by how much they wait. One agent does this for all hosts."""

import math

import msgspec

from rankwatch.catalogue import STRAGGLER_THRESHOLD
from rankwatch.diagnosis import stragglers
from rankwatch.diagnosis.stragglers import Load, Typical

INTERVAL = 3.0
MAX_NAMED = 16


class Report(msgspec.Struct, frozen=True):
    """How much one host's ranks have waited."""

    loads: dict[int, Load]


class Ranking(msgspec.Struct, frozen=True):
    typical: Typical = ()
    slowest: dict[int, float] = {}


class Ranker:
    def __init__(self) -> None:
        self._loads: dict[int, tuple[float, Load]] = {}
        self._ranking, self._ranked_at = Ranking(), -math.inf

    def add(self, report: Report, now: float, max_age: float) -> Ranking:
        self._loads |= {rank: (now, load) for rank, load in report.loads.items()}
        if now - self._ranked_at >= INTERVAL / 2:
            self._loads = {n: kept for n, kept in self._loads.items() if now - kept[0] < max_age}
            loads = {rank: load for rank, (_, load) in self._loads.items()}
            self._ranking, self._ranked_at = _rank(loads), now
        return self._ranking


def _rank(loads: dict[int, Load]) -> Ranking:
    if not (typical := stragglers.typical(list(loads.values()))):
        return Ranking()
    scores = sorted(
        ((stragglers.score(load, typical), n) for n, load in loads.items()), reverse=True
    )
    return Ranking(typical, {n: s for s, n in scores[:MAX_NAMED] if s > STRAGGLER_THRESHOLD})
