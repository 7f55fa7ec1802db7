"""Collectives that their members do not agree on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.diagnosis.job import Group, JobSnapshot
from rankwatch.diagnosis.operations import Signature, needs_everyone, signature
from rankwatch.records.snapshot import Call, Track


@dataclass(frozen=True)
class Mismatch:
    group: Group
    seq: int
    calls: dict[int, Call]
    sides: list[list[int]]
    """The ranks that agree with each other, the largest side first."""
    is_pending: bool
    is_settled: bool = False
    """Whether something other than the sizes of the sides has shown the first one to be right."""

    @property
    def is_tie(self) -> bool:
        return len(self.sides[0]) == len(self.sides[1]) and not self.is_settled

    @property
    def culprits(self) -> list[int]:
        return sorted(rank for side in self.sides[not self.is_tie :] for rank in side)


def find(job: JobSnapshot) -> list[Mismatch]:
    """Each group's first mismatch among finished collectives, and its first among pending ones.

    Later ones add nothing: once a rank has skipped a collective, all that follow are shifted.
    """
    found: list[Mismatch] = []
    for group in job.groups:
        if len(group.alike) == 1:
            continue
        pending = {p.seq for track, _ in group.alike for p in track.pending if not p.is_p2p}
        first: dict[bool, Mismatch] = {}
        for seq, field in _disputes(group):
            if (seq in pending) not in first:
                described = _describe(group, seq, field, seq in pending)
                if described.sides[1:]:  # otherwise one rank has two calls under this number
                    first[seq in pending] = described
        found += first.values()
    return found


def _disputes(group: Group) -> Iterator[tuple[int, int]]:
    """Sequence numbers in order, each with the first field of the signature that differs."""
    numbered: dict[Signature, int] = {}
    seen: set[tuple[int, int]] = set()
    for track, _ in group.alike:
        ids = [numbered.setdefault(signature(call), len(numbered)) for call in track.calls]
        seen.update(zip(track.finished, map(ids.__getitem__, track.finished_calls), strict=True))
        for pending in track.pending:
            if not pending.is_p2p:
                seen.add((pending.seq, numbered.setdefault(signature(pending.call), len(numbered))))
    signatures = list(numbered)
    by_seq: dict[int, list[Signature]] = defaultdict(list)
    for seq, number in seen:
        by_seq[seq].append(signatures[number])
    for seq in sorted(seq for seq, versions in by_seq.items() if len(versions) > 1):
        # Seq 0 is unnumbered, so a rank may have finished a broadcast and entered the next call.
        if seq == 0 and not all(needs_everyone(op or "") for op, *_ in by_seq[seq]):
            continue
        for field, values in enumerate(zip(*by_seq[seq], strict=True)):
            if len(set(values) - {None}) > 1:
                yield seq, field
                break


def _describe(group: Group, seq: int, field: int, is_pending: bool) -> Mismatch:
    calls = {rank: call for rank, t in group.tracks.items() if (call := call_at(t, seq))}
    sides = defaultdict(list)
    for rank, call in calls.items():
        if signature(call)[field] is not None:
            sides[signature(call)[field]].append(rank)
    return Mismatch(group, seq, calls, sorted(sides.values(), key=len, reverse=True), is_pending)


def call_at(track: Track, seq: int) -> Call | None:
    for pending in track.pending:
        if pending.seq == seq and not pending.is_p2p:
            return pending.call
    if seq in track.finished:
        return track.calls[track.finished_calls[track.finished.index(seq)]]
    return None
