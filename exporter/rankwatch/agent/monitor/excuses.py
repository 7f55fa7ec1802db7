"""The ranks whose work or pause holds a page back, as the leader exports them."""

from collections.abc import Sequence

from rankwatch.catalogue import MAX_CULPRITS
from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.records.snapshot import Snapshot


class ExcusedRanks:
    """An excuse outlasts the wait, because the waiting ranks' hosts are scraped at other times."""

    def __init__(self) -> None:
        self._until: dict[int, tuple[str, float]] = {}

    def update(self, verdict: Verdict, snapshots: Sequence[Snapshot], now: float) -> None:
        threshold = max((s.stall.threshold for s in snapshots if s.stall), default=0.0)
        self._until = {rank: kept for rank, kept in self._until.items() if now < kept[1]}
        for found in (verdict.culprits or verdict.suspects)[:MAX_CULPRITS]:
            if found.phase:
                self._until[found.rank] = found.phase, now + stuck.grace(threshold)
            elif verdict.culprits:
                self._until.pop(found.rank, None)

    def at(self, now: float) -> dict[int, str]:
        return {rank: pause for rank, (pause, until) in self._until.items() if now < until}
