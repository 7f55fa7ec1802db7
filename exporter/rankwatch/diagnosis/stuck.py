"""When a wait counts as stuck. Workers' states, verdicts, pages and incidents go by this module.

A wait is measured as a share of its threshold, since groups can have different thresholds.
"""

import math
from collections.abc import Sequence

import msgspec

from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.options import AUTO, DEFAULT_STUCK_AFTER
from rankwatch.records.snapshot import Snapshot

SHORT_WAIT = "no wait has reached the threshold; so far, "
LEAST_GAP = 6.0
"""A shorter time without progress teaches nothing, so no learned threshold is below 30 s."""
_LONGEST_GAPS = 5
# In thresholds.
_BLOCKED_PAUSE, _PAUSE_LIMIT = 3, 12
_MAX_GRACE = 90.0
_CONFIRM_AFTER = 3.0
_STEADY_AFTER = 1.5


def threshold(chosen: float | None, timeout: float | None, learned: float | None = None) -> float:
    """``chosen`` is the option ``--stuck-after``, and ``timeout`` is torch's for the group."""
    usual = learned if learned and chosen == AUTO else DEFAULT_STUCK_AFTER
    return chosen or min(usual, (timeout or math.inf) / 2)


def learned_threshold(longest_gap: float) -> float:
    return _LONGEST_GAPS * max(longest_gap, LEAST_GAP)


def pause_limit(chosen: float | None, threshold: float) -> float:
    """``chosen`` is the option ``--pause-limit``."""
    return chosen or _PAUSE_LIMIT * threshold


def longest_pause(threshold: float, limit: float, is_working: bool) -> float:
    """How long work, or a pause in which the rank is blocked, holds a page back."""
    return limit if is_working else min(_BLOCKED_PAUSE * threshold, limit)


def grace(threshold: float) -> float:
    """A pause goes on excusing waits for this long after it ends, because the waiting ranks look
    stuck until the paused rank reaches them and their hosts are scraped."""
    return min(threshold, _MAX_GRACE)


def work_counts_for(threshold: float) -> float:
    """Work has gaps, such as one long call. So a rank is blocked only after this long without."""
    return threshold / 2


def is_stuck(share: float) -> bool:
    return share >= 1


def is_suspect(share: float) -> bool:
    return share >= 0.5


def is_near_timeout(waited: float, timeout: float | None) -> bool:
    return waited > 0.8 * (timeout or math.inf)


def is_stuck_unrecorded(snapshot: Snapshot) -> bool:
    """Whether a rank has been in a wait that is not recorded for its whole threshold."""
    stall = snapshot.stall
    return stall is not None and stall.held_in is not None and stall.seconds >= stall.threshold


def is_stuck_in_rendezvous(snapshot: Snapshot) -> bool:
    return snapshot.in_rendezvous and is_stuck(snapshot.waited)


def is_job_stuck(stalled: float, snapshots: Sequence[Snapshot]) -> bool:
    """``stalled`` is in seconds, as ``unrecorded_stall`` gives it."""
    return 0 < _longest_threshold(snapshots) <= stalled


def is_held_back(verdict: Verdict) -> bool:
    """Whether it would not be healthy if its waits were longer. It need not have suspects."""
    return verdict.summary.startswith(SHORT_WAIT)


def longest_wait(verdict: Verdict, snapshots: Sequence[Snapshot]) -> float:
    """A rank's idleness counts as a wait only when no rank is in an operation."""
    if recorded := [snapshot.waited for snapshot in snapshots if _is_recorded(snapshot)]:
        return max(recorded)
    if verdict.cause in (Cause.IDLE, Cause.INIT, Cause.PAUSE):
        return max((snapshot.waited for snapshot in snapshots if snapshot.joined), default=0.0)
    # A rank may wait in the store for hours while the others train. That is a hang only for as
    # long as those that it waits for have stood still too.
    named = {found.rank for found in (*verdict.culprits, *verdict.suspects)}
    still = [s.waited for s in snapshots if s.rank in named and not (s.end or s.held_in)]
    held = [s.waited for s in snapshots if s.held_in or (s.stall and s.stall.raised)]
    held += [s.waited for s in snapshots if s.unseen and verdict.waits and s.rank not in named]
    return min(max(held, default=0.0), max(still, default=math.inf))


def unrecorded_stall(verdict: Verdict, snapshots: Sequence[Snapshot]) -> float | None:
    """In seconds, how long the job has been held up by something that no worker exports."""
    if verdict.cause in (Cause.IDLE, Cause.INIT) or any(map(_is_recorded, snapshots)):
        return None
    if not (verdict.waits or verdict.culprits or verdict.suspects or verdict.cause):
        return None
    return longest_wait(verdict, snapshots) * _longest_threshold(snapshots) or None


def time_left(snapshots: Sequence[Snapshot]) -> float | None:
    """Until torch times out the first of the waits that are not recorded."""
    timed = ((s.stall.timeout, s.waited_seconds) for s in snapshots if s.stall)
    return min((limit - waited for limit, waited in timed if limit and waited), default=None)


def _longest_threshold(snapshots: Sequence[Snapshot]) -> float:
    return max((s.stall.threshold for s in snapshots if s.stall), default=0.0)


def _is_recorded(snapshot: Snapshot) -> bool:
    return snapshot.in_rendezvous or any(track.pending for track in snapshot.tracks.values())


class Debouncer:
    """Turns the engine's culprits into suspects for as long as the wait could still end well.

    It remembers how long they have been the same, since asynchronous operations form cycles of
    waits that pass by themselves.
    """

    def __init__(self) -> None:
        self._finding: object = None
        self._since = 0.0

    def is_steady(self, now: float) -> bool:
        """Ranks report a moment apart, so as a hang ends, a rank that has moved on looks absent."""
        return not self._finding or now - self._since >= _STEADY_AFTER

    def judge(self, found: Verdict, snapshots: Sequence[Snapshot], now: float) -> Verdict:
        finding = [(c.rank, c.cause, c.group, c.seq) for c in found.culprits]
        if finding != self._finding:
            self._finding, self._since = finding, now
        if found.status is Status.HEALTHY or not snapshots:
            return found
        if all(s.end and s.end.reason is None for s in snapshots) and not found.no_data:
            return Verdict(status=Status.HEALTHY, summary="the job has ended")
        if any(s.has_failed or s.overdue for s in snapshots):
            return found
        if is_stuck(longest_wait(found, snapshots)):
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
            hosts=(),
        )
