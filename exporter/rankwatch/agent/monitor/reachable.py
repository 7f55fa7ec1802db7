"""Showing that a host is up, when only the job's agents have lost contact with each other.

They then blame each other's ranks as unreachable. The rules drop that blame for a rank whose agent
was read just before the page was due. A host that comes back later has missed that moment, so it
cannot take back a page that names it.
"""

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.monitor.readers import LONGEST_INTERVAL, Readers
from rankwatch.agent.workers.view import Progress
from rankwatch.catalogue import PAGE_LIMIT

_MARGIN = 4.0
# The other host's page must be seen to close first.
_OUTLASTS_BY = 2.5 * LONGEST_INTERVAL


class ReachableRanks:
    def __init__(self, job: JobClient, readers: Readers) -> None:
        self._job, self._readers = job, readers
        self._offered_at: dict[int, float] = {}
        self._proven: set[int] = set()
        self._until: dict[int, float] = {}

    def update(self, stalled: dict[int, Progress], *, is_apart: bool, has_page: bool) -> None:
        """``is_apart`` is false once this agent knows that the leader hears from all ranks."""
        now, window = self._job.clock(), 1.2 * self._readers.interval + _MARGIN
        self._until = {rank: at for rank, at in self._until.items() if now - at < PAGE_LIMIT}
        if not is_apart:
            self._offered_at, self._proven = {}, set()
            self._until = {rank: min(at, now) for rank, at in self._until.items()}
            return
        left = {rank: p.stuck_after - p.quiet for rank, p in stalled.items() if p.is_quiet}
        late = {rank for rank, seconds in left.items() if seconds < 0}
        read = {rank for rank, at in self._offered_at.items() if self._readers.last_read >= at}
        self._proven |= read & late
        if not has_page:
            self._proven &= late
        offered = [rank for rank, seconds in left.items() if 0 <= seconds <= window]
        self._offered_at = {
            rank: self._offered_at.get(rank, now) for rank in offered if not has_page
        }
        self._until |= {rank: max(now, self._until.get(rank, now)) for rank in self._offered_at}
        self._until |= dict.fromkeys(self._proven, now + _OUTLASTS_BY)

    def values(self) -> dict[int, bool]:
        now = self._job.clock()
        return {rank: rank in self._offered_at or now < at for rank, at in self._until.items()}
