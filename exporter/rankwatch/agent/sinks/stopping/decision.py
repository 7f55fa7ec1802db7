"""Whether a job is hung beyond doubt. That is stricter than whether it pages."""

from collections.abc import Sequence

from rankwatch.agent.cluster import stopping
from rankwatch.agent.monitor import policy
from rankwatch.catalogue import State
from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.verdict import Status, Verdict
from rankwatch.ranks import in_words
from rankwatch.records.snapshot import Snapshot

PAGING_TRIGGERS = ("stuck", "death", "backend", "overdue")


def is_paging_hang(verdict: Verdict, snapshots: Sequence[Snapshot]) -> bool:
    """A mismatch pages at once, but only a threshold's wait shows that no rank is working."""
    living = [snapshot for snapshot in snapshots if not snapshot.end]
    return (
        policy.incident_trigger(verdict, snapshots) in PAGING_TRIGGERS
        and policy.should_export(verdict, snapshots)
        and stuck.is_stuck(stuck.longest_wait(verdict, living))
    )


def doubt(verdict: Verdict, snapshots: Sequence[Snapshot]) -> str | None:
    """Why a hang that pages is left alone, in words for the job's log."""
    if verdict.no_data:
        return f"there is no data from {in_words(verdict.no_data)}, which may be working"
    if verdict.status not in (Status.STUCK, Status.FAILED):
        return f"the verdict's status is {verdict.status.value}"
    if all(snapshot.state is State.FROZEN for snapshot in snapshots if not snapshot.end):
        return "all ranks are frozen, as when a scheduler suspends a job"
    return stopping.objection(snapshots)
