"""What the status page reads from the workers, once, when a person with access opens it."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rankwatch.agent.cluster import store_keys
from rankwatch.agent.evidence import questions
from rankwatch.agent.evidence.gather import Answers
from rankwatch.agent.monitor.incident_trigger import Diagnosis
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.stacks import Merged, merge
from rankwatch.diagnosis.tables import Row, Table, tables
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.ranks import by_reason, in_brief, to_ranges
from rankwatch.records.replies import Stacks, WaitCounter
from rankwatch.records.snapshot import Snapshot

# Past this many ranks, a page view reads evidence only from the ranks that matter.
_SMALL = 64
_MAX_KEYS = 100
_RECENT_CALLS = 3


@dataclass(frozen=True)
class Evidence:
    stacks: list[Merged]
    remarks: Mapping[str, list[int]]
    """Why ranks have no stacks."""
    tables: Sequence[Table]
    counters: Table
    ranks: set[int] | None = None
    """Those whose stacks were read, unless it was all."""
    verdict: Verdict | None = None
    store: store_keys.Keys | str | None = None
    traceback: str | None = None
    """Of the one rank that was read."""


async def of_job(monitor: JobMonitor) -> tuple[Evidence, Diagnosis]:
    job = monitor.job
    size = job.world_size or len(job.workers)
    question = questions.FRESH_SNAPSHOT if size <= _SMALL else questions.CACHED_SNAPSHOT
    sample = None if size <= _SMALL else _sample(monitor.cached_verdict(), size)
    (verdict, snapshots), stacks, counters, store = await asyncio.gather(
        monitor.diagnose(question),
        job.ask(questions.STACKS, sample),
        job.ask(questions.WAIT_COUNTERS, sample),
        _store(monitor),
    )
    found = await asyncio.to_thread(_tables, snapshots)
    evidence = Evidence(*_merged(stacks), found, _counter_table(counters), sample, verdict, store)
    return evidence, (verdict, snapshots)


async def of_rank(monitor: JobMonitor, rank: int) -> Evidence:
    details, snapshots, stacks, counters = await asyncio.gather(
        monitor.job.ask(questions.DETAILS, [rank]),
        monitor.job.ask(questions.FRESH_SNAPSHOT, [rank]),
        monitor.job.ask(questions.STACKS, [rank]),
        monitor.job.ask(questions.WAIT_COUNTERS, [rank]),
    )
    found = _tables_of_rank(snapshots.found[rank]) if snapshots.found else []
    raised = details.found[rank].exception if details.found else None
    return Evidence(*_merged(stacks), found, _counter_table(counters), {rank}, traceback=raised)


def _merged(stacks: Answers[Stacks]) -> tuple[list[Merged], Mapping[str, list[int]]]:
    threads = {rank: taken.threads for rank, taken in stacks.found.items()}
    return merge(threads), by_reason(stacks.errors)


def _tables(snapshots: Sequence[Snapshot]) -> list[Table]:
    """Each table's first column is the group, which gets the name that the verdict calls it by."""
    names: dict[str | int, str] = {g.label: str(g) for g in JobSnapshot(snapshots, {}).groups}
    return [
        replace(table, rows=[(names[group], *rest) for group, *rest in _pending_first(table)])
        for table in tables(snapshots, _RECENT_CALLS)
    ]


def _pending_first(table: Table) -> list[Row]:
    """Only the oldest of each group, since a GPU's queue can hold hundreds behind them."""
    pending, others = [], []
    numbers: dict[object, set[object]] = defaultdict(set)
    for row in table.rows:
        cells = dict(zip(table.columns, row, strict=True))
        if cells.get("pending") or cells.get("state") == "pending":
            numbers[cells["group"]].add(cells["seq"])
            pending += [row] * (len(numbers[cells["group"]]) <= _RECENT_CALLS)
        else:
            others.append(row)
    return pending + others


def _tables_of_rank(snapshot: Snapshot) -> list[Table]:
    groups: list[Row] = []
    for group in JobSnapshot([snapshot], {}).groups:
        track = group.tracks[snapshot.rank]
        pending = ", ".join(f"{one.call.op} #{one.seq}" for one in track.pending[:3])
        entered = f"#{track.entered}" if track.entered else ""
        groups.append((str(group), track.backend, in_brief(track.spans), entered, pending))
    calls = _tables([snapshot])[-1]
    at = calls.columns.index("ranks")
    rows = [row[:at] + row[at + 1 :] for row in calls.rows]
    return [
        Table("groups", ("group", "backend", "ranks", "last entered", "waits in"), groups),
        Table("latest calls", calls.columns[:at] + calls.columns[at + 1 :], rows),
    ]


def _sample(verdict: Verdict, size: int) -> set[int]:
    named = [found.rank for found in (*verdict.culprits, *verdict.suspects)][: _SMALL // 2]
    return {*named, *range(0, size, -(-2 * size // _SMALL))}


async def _store(monitor: JobMonitor) -> store_keys.Keys | str:
    try:
        return await store_keys.list_keys(monitor.job, "", 0, _MAX_KEYS)
    except Unavailable as error:
        return str(error)


def _counter_table(answers: Answers[dict[str, WaitCounter]]) -> Table:
    by_name: dict[str, dict[int, WaitCounter]] = defaultdict(dict)
    for rank, counters in answers.found.items():
        for name, counter in counters.items():
            by_name[name][rank] = counter
    rows: list[Row] = [
        (
            name,
            to_ranges(rank for rank, counter in found.items() if counter.active_count),
            sum(counter.total_calls for counter in found.values()),
            f"{max(counter.max_time_us for counter in found.values()) / 1e6:.3f} s",
        )
        for name, found in sorted(by_name.items())
    ]
    rows.sort(key=lambda row: not row[1])
    return Table("wait counters", ("counter", "waiting now", "calls", "longest"), rows)
