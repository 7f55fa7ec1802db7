"""An incident, reduced to what its trace shows. A large job's snapshots are too big to queue."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.waits import Wait, Waits
from rankwatch.ranks import to_ranges
from rankwatch.records.snapshot import Snapshot

_LONGEST_LIST = 200


class Waiter(msgspec.Struct, frozen=True, gc=False):
    rank: int
    host: str | None
    state: str | None
    site: str | None
    seconds: float | None
    """As its own host measured it. No two hosts' clocks are ever compared."""
    group: str | None = None
    desc: str | None = None
    op: str | None = None
    seq: int | None = None
    awaited: str | None = None


@dataclass(frozen=True)
class Incident:
    id: str
    run: str
    trigger: str
    path: str | None
    at_ns: int
    """When the verdict was reached, by this host's wall clock."""
    verdict: Verdict
    waiters: Sequence[Waiter]


def waiters(
    verdict: Verdict,
    snapshots: Sequence[Snapshot],
    only: Collection[int] | None = None,
) -> Iterator[Waiter]:
    """The victims, and whoever else is in an operation, as the culprits of a deadlock are."""
    job = JobSnapshot(snapshots, {})
    waits, victims = Waits(job), set(verdict.victims)
    describe = functools.cache(_operation)  # thousands of ranks share one
    for rank, snapshot in sorted(job.ranks.items()):
        own = waits.strong(rank) or (waits.of_rank.get(rank) if rank in victims else None)
        if not (own or rank in victims or snapshot.in_rendezvous):
            continue
        if only is not None and rank not in only:
            continue
        operation = describe(own[0]) if own else _unlisted_operation(job, snapshot)
        seconds = snapshot.waited_seconds
        yield msgspec.structs.replace(
            operation,
            rank=rank,
            host=snapshot.host,
            state=snapshot.state.value if snapshot.state else None,
            site=snapshot.site.short if snapshot.site else None,
            seconds=None if seconds is None else round(seconds, 3),
        )


def ranges(ranks: Collection[int]) -> str:
    text = to_ranges(ranks)
    return text if len(text) <= _LONGEST_LIST else f"{text[:_LONGEST_LIST].rpartition(',')[0]},..."


_UNKNOWN = Waiter(-1, None, None, None, None)


def _operation(wait: Wait) -> Waiter:
    group = wait.group
    # A group's second backend has a track of its own, under a longer name than the metrics use.
    name = group.name.removesuffix(f":{group.tracks[wait.waiters[0]].backend}")
    awaited = ranges(wait.awaited or wait.unseen)
    return msgspec.structs.replace(
        _UNKNOWN, group=name, desc=group.desc, op=wait.call.op, seq=wait.seq, awaited=awaited
    )


def _unlisted_operation(job: JobSnapshot, snapshot: Snapshot) -> Waiter:
    if snapshot.in_rendezvous:
        return msgspec.structs.replace(_UNKNOWN, op="init_process_group")
    last, end = snapshot.last_call, snapshot.end
    if last and end and end.reason and end.has_trace:
        # It raised out of its last call, which older Gloo records as finished.
        desc = job.groups[last.group].desc if last.group in job.groups else None
        return msgspec.structs.replace(
            _UNKNOWN, group=last.group, desc=desc, op=last.call.op, seq=last.seq
        )
    return _UNKNOWN
