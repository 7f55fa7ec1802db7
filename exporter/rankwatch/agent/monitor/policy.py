"""What is worth acting on: when to diagnose a job, read its stacks, export, and save an incident.

Whether a wait is stuck at all is decided in ``diagnosis/stuck.py``. ``page_policy.py`` turns what
is exported into alerts.
"""

import re
from collections.abc import Sequence

from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.records.snapshot import Snapshot

_MAX_READ_CLOSELY = 8
_MOVING = 0.25  # of the threshold


def needs_verdict(worker: Worker) -> bool:
    """Whether a live worker is a reason to diagnose its job."""
    if worker.has_ended or worker.is_progressing:
        return False
    view = worker.view()
    is_overdue, state = view.condition.reason is Reason.OVERDUE, view.condition.state
    is_long_pause = bool(view.phases) and stuck.is_stuck(view.progress.waited)
    may_wait = bool(view.progress.unseen) and view.progress.is_quiet
    is_still = view.progress.is_waiting or is_long_pause or state in (State.IDLE, State.FAILED)
    return is_still or may_wait or is_overdue


def needs_stacks(verdict: Verdict, snapshots: Sequence[Snapshot]) -> bool:
    """Most waits are harmless, so stacks are read only once they could matter."""
    if verdict.status is not Status.HEALTHY or _is_long(verdict, snapshots):
        return True
    return any(suspect.cause.info.needs_stacks for suspect in verdict.suspects)


def is_moving(snapshot: Snapshot) -> bool:
    """Whether its recorder shows progress."""
    is_seen = snapshot.joined and not (snapshot.end or snapshot.blind)
    return is_seen and not snapshot.last_call and snapshot.waited < _MOVING


def awaited_but_moving(verdict: Verdict, snapshots: Sequence[Snapshot]) -> set[int]:
    """Ranks that others have long waited for, although their recorders show progress."""
    named = {found.rank for found in (verdict.culprits or verdict.suspects)[:_MAX_READ_CLOSELY]}
    moving = {s.rank for s in snapshots if s.rank in named and is_moving(s)}
    return moving if _is_long(verdict, snapshots) else set()


def may_hide_a_message(verdict: Verdict, snapshots: Sequence[Snapshot]) -> set[int]:
    """Absent ranks whose status may be hiding a pending send or receive.

    On the older NCCL backend each peer has a stream of its own, and the status shows only the
    operation that finished last.
    """
    named = {c.rank for c in verdict.culprits or verdict.suspects if c.cause is Cause.ABSENT}
    if not (named and _is_long(verdict, snapshots)):
        return set()
    absent = {s.rank for s in snapshots if s.rank in named and s.uses_device and not s.end}
    has_p2p = bool(absent) and any(t.has_p2p for s in snapshots for t in s.tracks.values())
    return absent if has_p2p else set()


def sides_of_mismatch(verdict: Verdict) -> set[int]:
    named = (verdict.culprits or verdict.suspects)[:_MAX_READ_CLOSELY]
    odd = [found for found in named if found.cause is Cause.MISMATCH]
    majority = {int(re.split("[-,]", found.waiters)[0]) for found in odd if found.waiters}
    return majority.union(found.rank for found in odd)


def should_export(verdict: Verdict, snapshots: Sequence[Snapshot]) -> bool:
    """An exported culprit pages, unless it is excused. A suspect does only beside a symptom."""
    is_long = _is_long(verdict, snapshots)
    if verdict.status is Status.HEALTHY:
        is_paused = any(found.phase for found in verdict.suspects)
        return bool(verdict.cause) or is_paused or (is_long and stuck.is_held_back(verdict))
    if any(snapshot.has_failed for snapshot in snapshots):
        return True
    # A mismatch in a finished collective hangs nothing, so it must not page.
    is_harmless = verdict.cause is Cause.MISMATCH and verdict.status is Status.FAILED
    is_overdue = any(snapshot.overdue for snapshot in snapshots) and bool(verdict.culprits)
    return (is_long or is_overdue or verdict.cannot_heal) and not is_harmless


def incident_trigger(verdict: Verdict, snapshots: Sequence[Snapshot]) -> str | None:
    """A rank that merely does not answer is no incident until others have waited too long."""
    if any(snapshot.has_failed for snapshot in snapshots):
        return "death"
    if any(snapshot.state is State.FAILED for snapshot in snapshots):
        return "backend"
    if any(snapshot.overdue for snapshot in snapshots):
        return "overdue"
    if verdict.cause is Cause.PAUSE:
        return "pause" if any(snapshot.phase for snapshot in snapshots) else "stuck"
    if verdict.status is Status.HEALTHY or verdict.cause is Cause.IDLE:
        return None
    if verdict.culprits and all(culprit.phase for culprit in verdict.culprits):
        declared = {s.rank for s in snapshots if s.phase and not (s.stall and s.stall.pause)}
        return None if all(found.rank in declared for found in verdict.culprits) else "pause"
    if verdict.cause is Cause.DEAD:
        return "death"
    is_stuck = any(s.state is State.STUCK or stuck.is_stuck_in_rendezvous(s) for s in snapshots)
    is_stuck |= any(culprit.error for culprit in verdict.culprits)
    is_stuck |= bool(verdict.waits) and any(snapshot.unseen for snapshot in snapshots)
    return "stuck" if is_stuck or verdict.cannot_heal or verdict.cause is Cause.INIT else None


def _is_long(verdict: Verdict, snapshots: Sequence[Snapshot]) -> bool:
    return stuck.is_suspect(stuck.longest_wait(verdict, snapshots))
