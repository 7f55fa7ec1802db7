"""Whether what the engine found in a live job is a hang yet, or still just a wait."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.records.snapshot import Snapshot

_CONFIRM_AFTER = 3.0
_STEADY_AFTER = 1.5


class Patience:
    """Remembers the last finding, since asynchronous operations form passing cycles."""

    def __init__(self) -> None:
        self._finding: object = None
        self._since = 0.0

    def is_steady(self, now: float) -> bool:
        """Ranks report a moment apart, so as a hang ends a rank that has gone on looks absent."""
        return not self._finding or now - self._since >= _STEADY_AFTER

    def judge(self, found: Verdict, snapshots: Sequence[Snapshot], now: float) -> Verdict:
        finding = [(c.rank, c.cause, c.group, c.seq) for c in found.culprits]
        if finding != self._finding:
            self._finding, self._since = finding, now
        if found.status is Status.HEALTHY or not snapshots:
            return found
        if all(s.end and s.end.reason is None for s in snapshots) and not found.no_data:
            return Verdict(status=Status.HEALTHY, summary="the job has ended")
        if any(s.end and s.end.reason for s in snapshots) or longest_wait(found, snapshots) >= 1:
            return found
        if any(snapshot.overdue for snapshot in snapshots):
            return found
        if any(s.end and s.end.cancelled for s in snapshots):
            return Verdict(status=Status.HEALTHY, summary="the job is being cancelled")
        if found.status is Status.FAILED and all(c.cause is not Cause.DEAD for c in found.culprits):
            return found
        if found.status is Status.UNKNOWN and not found.victims:
            return found
        needs_second_look = any(c.cause is not Cause.MISMATCH for c in found.culprits)
        if found.cannot_heal and (not needs_second_look or now - self._since >= _CONFIRM_AFTER):
            return found
        return msgspec.structs.replace(
            found,
            status=Status.HEALTHY,
            summary=f"{SHORT_WAIT}{found.summary}",
            cause=None,
            culprits=(),
            victims=(),
            suspects=found.culprits,
            cannot_heal=False,
        )


SHORT_WAIT = "no wait has reached the threshold; so far, "


def longest_wait(verdict: Verdict, snapshots: Sequence[Snapshot]) -> float:
    """As a share of the threshold. An idle rank waits only when nobody else does."""
    waiting = [s for s in snapshots if s.in_rendezvous or any(t.pending for t in s.tracks.values())]
    if not waiting and verdict.cause in (Cause.IDLE, Cause.INIT):
        waiting = [snapshot for snapshot in snapshots if snapshot.joined]
    return max((snapshot.waited for snapshot in waiting), default=0.0)
