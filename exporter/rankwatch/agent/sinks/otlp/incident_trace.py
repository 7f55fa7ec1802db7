"""An incident, reduced to what its trace shows. A large job's snapshots are too big to queue."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.waits import Wait, Waits
from rankwatch.ranks import to_ranges
from rankwatch.records.snapshot import Snapshot

_MAX_RANGES_LENGTH = 200


class Waiter(msgspec.Struct, frozen=True, gc=False):
    """A rank that waits. Each field becomes the span attribute of the same name."""

    rank: int = -1
    host: str | None = None
    state: str | None = None
    site: str | None = None
    group: str | None = None
    group_desc: str | None = None
    op: str | None = None
    seq: int | None = None
    awaited: str | None = None
    waited_seconds: float | None = None
    """The rank's own host measures this, so that no two hosts' clocks are compared."""


@dataclass(frozen=True, eq=False)
class IncidentTrace:
    id: str
    run: str
    trigger: str
    path: str | None
    at_ns: int
    """When the verdict was reached, by this host's wall clock."""
    verdict: Verdict
    waiters: Sequence[Waiter]


def waiters(
    verdict: Verdict, snapshots: Sequence[Snapshot], only: Collection[int] | None = None
) -> Iterator[Waiter]:
    """The victims, and every other rank that is in an operation, such as a deadlock's culprits."""
    job = JobSnapshot(snapshots, {})
    waits, victims = Waits(job), set(verdict.victims)
    describe = functools.cache(_operation)  # Thousands of ranks may share one wait.
    for rank, snapshot in sorted(job.ranks.items()):
        own = waits.strong(rank) or (waits.of_rank.get(rank) if rank in victims else None)
        if (own or rank in victims or snapshot.in_rendezvous) and (only is None or rank in only):
            seconds = snapshot.waited_seconds
            yield msgspec.structs.replace(
                describe(own[0]) if own else _unlisted_operation(job, snapshot),
                rank=rank,
                host=snapshot.host,
                state=snapshot.state.value if snapshot.state else None,
                site=snapshot.site.short if snapshot.site else None,
                waited_seconds=None if seconds is None else round(seconds, 3),
            )


def ranges(ranks: Collection[int]) -> str:
    text, limit = to_ranges(ranks), _MAX_RANGES_LENGTH
    return text if len(text) <= limit else f"{text[:limit].rpartition(',')[0]},..."


def _operation(wait: Wait) -> Waiter:
    group = wait.group
    # A group's second backend is tracked as "name:backend", while the metrics use only the name.
    name = group.name.removesuffix(f":{group.tracks[wait.waiters[0]].backend}")
    awaited = ranges(wait.awaited or wait.unseen)
    return Waiter(group=name, group_desc=group.desc, op=wait.call.op, seq=wait.seq, awaited=awaited)


def _unlisted_operation(job: JobSnapshot, snapshot: Snapshot) -> Waiter:
    if snapshot.in_rendezvous:
        return Waiter(op="init_process_group")
    last, end = snapshot.last_call, snapshot.end
    if last and end and end.reason and end.has_trace:
        # The rank's last call raised an exception, and older Gloo records such a call as finished.
        desc = job.group_of(snapshot.rank, last.group).desc or None
        return Waiter(group=last.group, group_desc=desc, op=last.call.op, seq=last.seq)
    return Waiter()
