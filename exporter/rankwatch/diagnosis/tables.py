"""A job's recordings as four tables: groups, memberships, collectives and calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rankwatch.diagnosis.job import Group, JobSnapshot
from rankwatch.diagnosis.operations import shapes
from rankwatch.ranks import to_ranges
from rankwatch.records.snapshot import Call, Snapshot

Row = tuple[str | int, ...]


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]
    rows: list[Row]


def tables(snapshots: Iterable[Snapshot], last: int | None = None) -> list[Table]:
    """``last`` keeps only so many finished collectives of each group."""
    job = JobSnapshot(snapshots, {})
    groups = sorted(job.groups, key=lambda group: (len(group.name), group.name))
    collectives: list[Row] = []
    calls: list[Row] = []
    for group in groups:
        for seq, alike in _collectives(group, last):
            done = [r for (_, state), ranks in alike.items() if state == "finished" for r in ranks]
            entered = [rank for ranks in alike.values() for rank in ranks]
            absent = [r for r, t in group.tracks.items() if (t.entered or seq) < seq]
            ops = "/".join(sorted({call.op for call, _ in alike}))
            pending = to_ranges(set(entered).difference(done))
            collectives.append((group.label, seq, ops, to_ranges(done), pending, to_ranges(absent)))
            calls += [_call(group, seq, *key, ranks) for key, ranks in alike.items()]
        calls += _messages(group)
    described: list[Row] = [
        (g.label, g.desc, _backend(g), len(g.members), "listed" if g.is_listed else "seen")
        for g in groups
    ]
    return [
        Table("groups", ("group", "desc", "backend", "size", "members"), described),
        Table("memberships", ("group", "ranks"), [(g.label, to_ranges(g.members)) for g in groups]),
        Table("collectives", ("group", "seq", "op", "finished", "pending", "absent"), collectives),
        Table("calls", ("group", "seq", "op", "shapes", "state", "ranks", "site"), calls),
    ]


def _collectives(
    group: Group, last: int | None
) -> list[tuple[int, dict[tuple[Call, str], list[int]]]]:
    by_seq: dict[int, dict[tuple[Call, str], list[int]]] = defaultdict(lambda: defaultdict(list))
    newest = max((max(t.finished, default=0) for t in group.tracks.values()), default=0)
    for rank, track in group.tracks.items():
        for seq, index in zip(track.finished, track.finished_calls, strict=True):
            if last is None or seq > newest - last:
                by_seq[seq][track.calls[index], "finished"].append(rank)
        for pending in track.pending:
            if not pending.is_p2p:
                by_seq[pending.seq][pending.call, "pending"].append(rank)
    return sorted(by_seq.items())


def _messages(group: Group) -> Iterator[Row]:
    for rank, track in group.tracks.items():
        for pending in track.pending:
            if pending.is_p2p:
                name, seq, op, *rest = _call(group, pending.seq, pending.call, "pending", [rank])
                arrow = "->" if op == "send" else "<-"
                ends = f" {pending.ends[0]}{arrow}{pending.ends[1]}" if pending.ends else ""
                yield (name, seq, f"{op}{ends}", *rest)


def _call(group: Group, seq: int, call: Call, state: str, ranks: list[int]) -> Row:
    return group.label, seq, call.op, shapes(call), state, to_ranges(ranks), str(call.site or "")


def _backend(group: Group) -> str:
    return next((track.backend for track in group.tracks.values() if track.backend), "")
