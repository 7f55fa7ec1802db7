"""Snapshots from the watchdog's counts, and what the engine can safely conclude from them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from rankwatch import ranks
from rankwatch.diagnosis import engine, young_jobs
from rankwatch.diagnosis.operations import UNKNOWN_OP, kind
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.logs import unexplained
from rankwatch.logs.attempt import Attempt
from rankwatch.logs.events import Counts, Event, Tag, Timeout
from rankwatch.logs.finding import Finding
from rankwatch.records.snapshot import Call, Pending, Snapshot, Stall, Track

_UNKNOWN_CALL = Call(UNKNOWN_OP)
_DEFAULT = Tag("0", "default_pg", is_shared=True)
_UNTAGGED = Tag("?", "", is_shared=False)
# Sends and receives are numbered apart from collectives, and a batch of them is "coalesced".
_MESSAGES = ("send", "recv", "coalesced")
_BARRIER = re.compile(r"Ranks? ((?:\d{1,6}(?:, )?)+) failed to pass monitoredBarrier")


@dataclass(frozen=True)
class _Member:
    """One rank in one group."""

    group_rank: int
    event: Event
    entered: int | None = None
    waits_in: int | None = None
    call: Call = _UNKNOWN_CALL


_Groups = dict[Tag, dict[int, _Member]]


def find(attempt: Attempt) -> Finding | None:
    groups = _groups(attempt)
    if not any(m.waits_in for members in groups.values() for m in members.values()):
        return _monitored_barrier(attempt)
    waiting = {r for members in groups.values() for r, m in members.items() if m.waits_in}
    comparable = {tag: _comparable(tag, members) for tag, members in groups.items()}
    snapshots = _snapshots(attempt, groups, comparable)
    verdict = engine.diagnose(snapshots, attempt.placement.hosts)
    lines = {r: m.event for members in groups.values() for r, m in members.items()}
    tag, members = max(groups.items(), key=lambda group: len(_waiters(group[1])))
    stuck = [members[rank].event for rank in _waiters(members)[:2]]
    named = [culprit.rank for culprit in verdict.culprits]
    if _can_name(attempt, verdict, waiting):
        own = [lines[rank] for rank in named[:4]]
        others = [members[r].event for r in sorted(set(_waiters(members)) - set(named))[:1]]
        notes = [note for note in verdict.notes if note != young_jobs.CAVEAT]
        if verdict.cause is Cause.ABSENT:
            notes.append(
                "The counts are of one group, so they do not show what the rank did instead. "
                "rankwatch run gives its source line"
            )
        verdict = msgspec.structs.replace(verdict, status=Status.FAILED, notes=tuple(notes))
        return Finding(verdict, [*own, *others], snapshots)
    if verdict.cause is Cause.NETWORK and attempt.has_all_ranks and not attempt.logs.is_partial:
        notes = [*_never_worked(attempt), unexplained.ALL_HOSTS]
        verdict = msgspec.structs.replace(verdict, status=Status.FAILED, notes=tuple(notes))
        return Finding(verdict, stuck, snapshots)
    is_silence = verdict.cause in (None, Cause.NETWORK, Cause.UNREACHABLE)
    suspects = None if is_silence or not _has_global_ranks(attempt) else named
    found = unexplained.verdict(attempt, _describe(attempt, tag, members), suspects)
    found = msgspec.structs.replace(found, notes=(*_never_worked(attempt), *found.notes))
    return Finding(
        found, [*stuck, *(lines[r] for r in (suspects or [])[:2] if r in lines)], snapshots
    )


def _can_name(attempt: Attempt, verdict: Verdict, waiting: Collection[int]) -> bool:
    """A log has less than a dump, so some of the engine's conclusions are only suspicions here."""
    causes = {culprit.cause for culprit in verdict.culprits}
    if not _has_global_ranks(attempt):
        return False
    if causes == {Cause.MISMATCH}:
        return not attempt.logs.is_partial
    # Where most ranks have not entered it, those that wait may have made a call too many.
    return causes == {Cause.ABSENT} and len(verdict.culprits) <= len(waiting)


def _has_global_ranks(attempt: Attempt) -> bool:
    """Before torch 2.2 a line has only the rank within the group."""
    return any(event.writer.rank is not None for event in (*attempt.timeouts, *attempt.counts))


def _groups(attempt: Attempt) -> _Groups:
    is_global = _has_global_ranks(attempt)

    def rank_of(event: Timeout | Counts) -> int | None:
        return event.writer.rank if is_global else event.group_rank

    events: Sequence[Timeout | Counts] = [*attempt.timeouts, *attempt.counts]
    # The line of a timeout has no tag, but the same rank's next lines have.
    tags = {
        (rank_of(e), e.group_rank, e.seq if isinstance(e, Timeout) else e.failed_in): e.tag
        for e in events
        if e.tag
    }
    groups: _Groups = defaultdict(dict)
    for timeout in attempt.timeouts:
        if (rank := rank_of(timeout)) is not None and timeout.seq:
            tag = timeout.tag or tags.get((rank, timeout.group_rank, timeout.seq), _UNTAGGED)
            members = groups[_one_spelling(tag)]
            if rank not in members or timeout.seq < (members[rank].waits_in or 0):
                call = _call(timeout)
                members[rank] = _Member(timeout.group_rank, timeout, timeout.seq, timeout.seq, call)
    for counts in attempt.counts:
        if (rank := rank_of(counts)) is None:
            continue
        members = groups[_one_spelling(counts.tag)]
        behind = counts.completed + 1 if counts.enqueued > counts.completed else None
        own = _Member(counts.group_rank, counts, counts.enqueued, counts.failed_in or behind)
        known = members.setdefault(rank, own)
        members[rank] = replace(known, entered=max(counts.enqueued, known.waits_in or 0))
    _place_untagged(groups)
    return groups


def _one_spelling(tag: Tag) -> Tag:
    return _DEFAULT if tag.desc == _DEFAULT.desc else tag


def _place_untagged(groups: _Groups) -> None:
    """A timeout with no tag is of the default group if its ranks and that group's counts fit."""
    untagged, default = groups.get(_UNTAGGED, {}), groups.get(_DEFAULT, {})
    seqs = {member.waits_in or 0 for member in untagged.values()}
    if len(seqs) != 1 or not default or any(m.group_rank != r for r, m in untagged.items()):
        return
    (seq,) = seqs
    if all(m.waits_in == seq or m.entered == seq - 1 for m in default.values()):
        default.update(groups.pop(_UNTAGGED))


def _call(timeout: Timeout) -> Call:
    op = kind(timeout.op)
    if timeout.elements is None:
        return Call(op)
    # Only a gather into a list may have inputs of different sizes, and its name has no suffix.
    op += "_into_tensor" * (timeout.op.upper() == "_ALLGATHER_BASE")
    inputs, outputs = timeout.elements
    is_uneven = timeout.op.upper() in ("ALLGATHER", "REDUCE_SCATTER") or "_OOP" in timeout.op
    return Call(op) if is_uneven else Call(op, ((inputs,),), ((outputs,),))


def _comparable(tag: Tag, members: dict[int, _Member]) -> dict[int, _Member]:
    """The members whose numbers surely count the same operations of the same group."""
    if any(member.call.op in _MESSAGES for member in members.values()):
        return {}
    waits = {member.waits_in for member in members.values() if member.waits_in}
    if tag is _UNTAGGED and len(waits) > 1:
        return {}
    is_one_group = len({member.group_rank for member in members.values()}) == len(members)
    if not (tag.is_shared and is_one_group):
        # Groups in which a rank has its global number all hold rank 0, and so are no siblings.
        members = {rank: member for rank, member in members.items() if member.group_rank == rank}
    # A count that is further behind may be that of the rank's sends and receives.
    least = min(waits, default=0) - 1
    return {rank: m for rank, m in members.items() if m.waits_in or (m.entered or 0) >= least}


def _snapshots(attempt: Attempt, groups: _Groups, comparable: _Groups) -> list[Snapshot]:
    tracks: dict[int, dict[str, Track]] = {r: {} for members in groups.values() for r in members}
    size = max([*tracks, *attempt.ranks]) + 1
    shared: dict[Track, Track] = {}
    for order, (tag, members) in enumerate(comparable.items()):
        is_everyone = tag is _DEFAULT or len(members) == size
        spans = ((0, size, 1),) if is_everyone else ()
        for rank, member in members.items():
            seq = member.waits_in
            pending = (Pending(seq, member.call, order),) if seq else ()
            track = Track(tag.desc, "nccl", spans, member.entered, pending=pending)
            tracks[rank][tag.name] = shared.setdefault(track, track)
    # A rank that waits where the numbers do not compare is not absent by its own fault.
    blind = {
        rank
        for tag, members in groups.items()
        for rank, member in members.items()
        if rank not in comparable[tag] and (member.waits_in or tag is _DEFAULT)
    }
    blind.update(r for r in attempt.victims if r in tracks and not _has_pending(tracks[r].values()))
    return [
        Snapshot(r, own, world_size=size, blind=r in blind) for r, own in sorted(tracks.items())
    ]


def _has_pending(tracks: Iterable[Track]) -> bool:
    return any(track.pending for track in tracks)


def _waiters(members: dict[int, _Member]) -> list[int]:
    return [rank for rank, member in members.items() if member.waits_in]


def _describe(attempt: Attempt, tag: Tag, members: dict[int, _Member]) -> str:
    by_seq = defaultdict(list)
    for rank in _waiters(members):
        by_seq[members[rank].waits_in].append(rank)
    parts = []
    for seq, waiters in sorted(by_seq.items(), key=lambda item: -len(item[1]))[:3]:
        ops = (members[rank].call.op for rank in waiters)
        op = next((op for op in ops if op != UNKNOWN_OP), UNKNOWN_OP)
        parts.append(f"{ranks.in_words(waiters)} timed out in {op} #{seq}")
    where = (
        "" if tag is _UNTAGGED else f" of {tag.desc if tag is _DEFAULT else f'group {tag.name}'}"
    )
    local = "" if _has_global_ranks(attempt) else " (these are ranks within their group)"
    return ", and ".join(parts) + where + local


def _never_worked(attempt: Attempt) -> list[str]:
    failed = [counts for counts in attempt.counts if counts.failed_in]
    if not failed or any(counts.completed for counts in failed):
        return []
    return [
        "No operation ever completed in that group, which points at how the network is set up. "
        "NCCL_DEBUG=INFO shows how far each rank gets"
    ]


def _monitored_barrier(attempt: Attempt) -> Finding | None:
    """Its error counts ranks within the group, so only rank 0's is taken for global ranks."""
    for error in attempt.errors:
        if error.writer.rank == 0 and (found := _BARRIER.search(error.text)):
            late = sorted({int(rank) for rank in re.findall(r"\d+", found[1])} - attempt.victims)
            if not late or attempt.ranks - attempt.victims != set(late):
                return None
            stall = Stall(0, 0, 0, held_in="monitored_barrier", awaited=ranks.to_spans(late))
            snapshots = [Snapshot(rank, stall=stall) for rank in sorted(attempt.victims)]
            snapshots += (Snapshot(rank, waited=1.0) for rank in late)
            verdict = engine.diagnose(snapshots, attempt.placement.hosts)
            return Finding(msgspec.structs.replace(verdict, status=Status.FAILED), [error])
    return None
