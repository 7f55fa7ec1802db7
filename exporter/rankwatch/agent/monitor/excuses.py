"""The ranks whose work or pause holds a page back, as the leader exports them."""

import itertools
from collections.abc import Sequence

from rankwatch.catalogue import MAX_CULPRITS
from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.verdict import Cause, Verdict
from rankwatch.records.snapshot import Snapshot


class ExcusedRanks:
    """An excuse outlasts the wait, because the waiting ranks' hosts are scraped at other times."""

    def __init__(self) -> None:
        self._until: dict[int, tuple[str, float]] = {}

    def update(self, verdict: Verdict, snapshots: Sequence[Snapshot], now: float) -> None:
        threshold = max((s.stall.threshold for s in snapshots if s.stall), default=0.0)
        self._until = {rank: kept for rank, kept in self._until.items() if now < kept[1]}
        until = now + stuck.grace(threshold)
        if verdict.cause is Cause.PAUSE:
            # The page then waits for the verdict which says that the pause has lasted too long.
            paused = ((s.rank, (s.phase, until)) for s in snapshots if s.phase)
            self._until = dict(itertools.islice(paused, 1))
        for found in (verdict.culprits or verdict.suspects)[:MAX_CULPRITS]:
            if found.phase:
                self._until[found.rank] = found.phase, until
            elif verdict.culprits:
                self._until.pop(found.rank, None)

    def at(self, now: float) -> dict[int, str]:
        return {rank: pause for rank, (pause, until) in self._until.items() if now < until}
