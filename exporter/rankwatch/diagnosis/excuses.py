"""Whether an awaited rank is excused: others then wait with a warning, and not with a page."""

from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.records.pauses import RANK_0_FIRST
from rankwatch.records.snapshot import Cue, Snapshot

WORKING = "working"


class Excuses:
    def __init__(self, job: JobSnapshot) -> None:
        self._stalled = [snapshot for snapshot in job.ranks.values() if snapshot.stall]
        self._recorded = max(0 if s.held_in else s.waited_seconds or 0 for s in job.ranks.values())
        self._unrecorded = max(s.waited_seconds or 0 for s in job.ranks.values())
        self._is_first_block = any(
            s.stall and s.stall.pause == RANK_0_FIRST and s.blocked for s in self._stalled
        )

    def waited_for(self, snapshot: Snapshot) -> float:
        """In seconds. A wait in the store may have begun hours before this rank stood still."""
        still = snapshot.stall.seconds if snapshot.stall else 0.0
        return self._recorded or min(self._unrecorded, still)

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
        if self.waited_for(snapshot) >= limit:
            return None
        return self.pause_of(snapshot) or (WORKING if stall.is_working else None)
