"""Which alerts a job's state calls for, and what shows that a page is over. It keeps no state."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rankwatch.agent.monitor import policy
from rankwatch.catalogue import MAX_CULPRITS, PageAlert, Reason, State
from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.verdict import Cause, Culprit, Verdict
from rankwatch.records.snapshot import Snapshot, Symptoms


class Alert(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of a page's alerts, with the labels that tell it from the others."""

    name: PageAlert
    rank: int | None = None
    host: str = ""
    cause: str = ""
    reason: str = ""
    pod_key: str = ""


@dataclass(frozen=True)
class Findings:
    """What one round has found. ``verdict`` is None where there is no steady one."""

    verdict: Verdict | None
    snapshots: Sequence[Snapshot]
    world_size: int
    excused: Collection[int] = ()

    @property
    def is_partial(self) -> bool:
        """Whether some ranks did not answer."""
        return len(self.snapshots) < self.world_size

    @property
    def has_failure(self) -> bool:
        return any(one.has_failed for one in self.snapshots)

    @property
    def is_settling(self) -> bool:
        """Whether its failures are all so fresh that they may yet prove to be a cancellation."""
        failed = [symptoms(one) for one in self.snapshots if one.has_failed]
        return bool(failed) and all(one.is_settling for one in failed)


def symptoms(snapshot: Snapshot) -> Symptoms:
    """An agent of release 0.1.0 sends none, so they are taken from the rank's state."""
    is_stuck, is_paused = snapshot.state is State.STUCK, snapshot.phase is not None
    return snapshot.symptoms or Symptoms(is_stuck=is_stuck, is_paused=is_paused)


def due(found: Findings) -> list[Alert]:
    """In the order in which they inhibit each other."""
    paused = {*found.excused, *(s.rank for s in found.snapshots if symptoms(s).is_paused)}
    unhealthy = {s.rank for s in found.snapshots if symptoms(s).unhealthy}
    blamed = [
        blame(one)
        for one in _named(found)[:MAX_CULPRITS]
        if not (one.cause.info.excused_by_pause and one.rank in paused - unhealthy)
    ]
    # A rank that did not answer may be in a pause. The rules can see that, and go by this cause.
    cause = Cause.UNREACHABLE.value if found.is_partial else ""
    waits = [Alert(name, cause=cause) for name in _long_waits(found) if blamed or not paused]
    near = [Alert(PageAlert.NEAR_TIMEOUT)] * _is_near_timeout(found)
    return [*blamed, *waits, *near, *_unhealthy(found.snapshots)]


def blame(culprit: Culprit) -> Alert:
    return Alert(PageAlert.CULPRIT, culprit.rank, culprit.host or "", culprit.cause.value)


def is_ill(found: Findings) -> bool:
    """Whether anything is left that would page, if no pause excused it."""
    has_wait = any(_long_waits(found)) or _is_near_timeout(found)
    return has_wait or found.has_failure or bool(_named(found) or _unhealthy(found.snapshots))


def has_recovered(found: Findings, *, after_failure: bool) -> bool:
    """Whether a job that is not ill is seen to move or to have ended. Silence shows neither."""
    living = [one for one in found.snapshots if not one.end]
    # An agent that starts again counts a wait that is not recorded from zero.
    if any(one.state is State.FROZEN or stuck.is_stuck_unrecorded(one) for one in living):
        return False
    if not found.is_partial:
        return True
    return all(map(policy.is_moving, living)) if living else not after_failure


def _exported(found: Findings) -> Verdict | None:
    verdict = found.verdict
    return verdict if verdict and policy.should_export(verdict, found.snapshots) else None


def _named(found: Findings) -> Sequence[Culprit]:
    if not (verdict := _exported(found)) or verdict.will_restart:
        return ()
    has_symptom = any(_long_waits(found)) or any(symptoms(s).unhealthy for s in found.snapshots)
    return verdict.culprits or (verdict.suspects if has_symptom else ())


def _unrecorded_stall(found: Findings) -> float:
    verdict = _exported(found)
    return (verdict and stuck.unrecorded_stall(verdict, found.snapshots)) or 0.0


def _long_waits(found: Findings) -> Iterator[PageAlert]:
    living = [one for one in found.snapshots if not one.end]
    is_recorded = any(symptoms(s).is_stuck for s in living)
    if is_recorded or stuck.is_job_stuck(_unrecorded_stall(found), living):
        yield PageAlert.STUCK
    if any(map(stuck.is_stuck_in_rendezvous, living)):
        yield PageAlert.INIT


def _is_near_timeout(found: Findings) -> bool:
    if any(symptoms(one).is_near_timeout for one in found.snapshots):
        return True
    stalled, left = _unrecorded_stall(found), stuck.time_left(found.snapshots)
    return bool(stalled) and left is not None and stuck.is_near_timeout(stalled, stalled + left)


def _unhealthy(snapshots: Sequence[Snapshot]) -> list[Alert]:
    """Ranks that ended on a timeout are not named, and count only where none has died."""
    reasons = [(s, s.end.reason if s.end else symptoms(s).unhealthy) for s in snapshots]
    named = [
        Alert(PageAlert.UNHEALTHY, one.rank, one.host or "", reason=reason.value)
        for one, reason in reasons
        if reason in (Reason.DEAD, Reason.BACKEND, Reason.OVERDUE, Reason.FROZEN)
    ]
    seen = {reason for _, reason in reasons}
    is_aborted = Reason.ABORTED in seen and not seen & {Reason.DEAD, Reason.BACKEND}
    aborted = [Alert(PageAlert.UNHEALTHY, reason=Reason.ABORTED.value)] * is_aborted
    return [*named[:MAX_CULPRITS], *aborted]
