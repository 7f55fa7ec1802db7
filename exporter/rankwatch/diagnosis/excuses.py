"""Whether an awaited rank is excused: others then wait with a warning, and not with a page."""

from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.records.pauses import RANK_0_FIRST
from rankwatch.records.snapshot import Cue, Snapshot

WORKING = "working"


class Excuses:
    def __init__(self, job: JobSnapshot) -> None:
        self._stalled = [snapshot for snapshot in job.ranks.values() if snapshot.stall]
        self.waited = max(snapshot.waited_seconds or 0 for snapshot in job.ranks.values())
        """The job's longest wait, in seconds."""
        self._is_first_block = any(
            s.stall and s.stall.pause == RANK_0_FIRST and s.blocked for s in self._stalled
        )

    def pause_of(self, snapshot: Snapshot) -> str | None:
        """The pause that a rank is in, even if that has lasted too long to excuse it."""
        if own := snapshot.phase or (snapshot.stall and snapshot.stall.pause):
            return own
        is_first = self._is_first_block and snapshot.stall and not snapshot.blocked
        return RANK_0_FIRST if is_first else None

    def of(self, snapshot: Snapshot) -> str | None:
        """A worker judges its own pauses. This adds what needs the other ranks' waits."""
        stall = snapshot.stall
        if snapshot.phase or stall is None or stall.pause or snapshot.overdue:
            return snapshot.phase
        if stall.waits_for == Cue.LOCK:  # it is excused for as long as the lock's holder is
            others = (s for s in self._stalled if s.stall and s.stall.waits_for != Cue.LOCK)
            return next(filter(None, (self.of(s) for s in others if not s.blocked)), None)
        limit = stuck.longest_pause(stall.threshold, stall.pause_limit, bool(stall.is_working))
        if self.waited >= limit:
            return None
        return self.pause_of(snapshot) or (WORKING if stall.is_working else None)
