"""Who waits in what, and for whom.

A rank waits in its oldest pending collective and in any older send or receive. What it enqueued
after those has not begun, since a device works through its queue in order.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwatch.catalogue import State
from rankwatch.diagnosis.job import Group, JobSnapshot
from rankwatch.diagnosis.mismatch import call_at
from rankwatch.diagnosis.operations import needs_everyone, numbered, signature
from rankwatch.records.snapshot import Call, Pending, Snapshot, Track

Head = tuple[Group, Pending]


@dataclass(eq=False)
class Wait:
    """One operation, and where each of its other participants is."""

    group: Group
    seq: int
    call: Call
    is_p2p: bool = False
    is_weak: bool = False
    """Whether its rank has gone on since, in which case it may be a receive posted early."""
    waiters: list[int] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)
    behind: list[int] = field(default_factory=list)
    """Members that have enqueued it behind another pending operation."""
    finished: list[int] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)
    """Members about which nothing reliable is known."""
    is_complete: bool = True
    """Whether all participants are known."""

    @functools.cached_property
    def awaited(self) -> list[int]:
        return self.missing + self.behind

    def __str__(self) -> str:
        op = numbered(self.call.op, self.seq)
        return f"{op} of {self.group}" if self.group.name else op

    def pending_on(self, rank: int) -> Pending:
        pending = self.group.tracks[rank].pending
        return next(one for one in pending if (one.seq, one.is_p2p) == (self.seq, self.is_p2p))

    @property
    def is_inferred(self) -> bool:
        pending = (one for track, _ in self.group.alike for one in track.pending)
        return any(one.is_inferred and one.seq == self.seq for one in pending)

    def not_started(self) -> list[int] | None:
        """The waiters whose GPUs have not reached it. None unless every waiter's GPU tells."""
        if self.is_p2p or not all(track.is_timed for track, _ in self.group.alike):
            return None
        return [rank for rank in self.waiters if not self.pending_on(rank).started]

    def by_call(self) -> list["Wait"]:
        """Split so that each waiter is in the operation that it called, as in a mismatch."""
        if self.is_p2p or len(self.group.alike) < 2:
            return [self]
        parts: dict[object, Wait] = {}
        for rank in self.waiters:
            call = call_at(self.group.tracks[rank], self.seq) or self.call
            if (key := signature(call)) not in parts:
                parts[key] = dataclasses.replace(self, call=call, waiters=[])
            parts[key].waiters.append(rank)
        return list(parts.values()) if len(parts) > 1 else [self]


class Waits:
    def __init__(self, job: JobSnapshot) -> None:
        self._job = job
        self.outdated = set(_outdated(job))
        """Ranks whose snapshots are stale: peers have finished what these show as not entered."""
        self._readable = {rank for rank, s in job.ranks.items() if not s.blind} - self.outdated
        self._heads = {
            rank: heads
            for rank, snapshot in job.ranks.items()
            if rank in self._readable and (heads := _heads(job, snapshot))
        }
        self.of_rank: dict[int, list[Wait]] = defaultdict(list)
        self.all = list(self._build())

    def strong(self, rank: int) -> list[Wait]:
        return [wait for wait in self.of_rank.get(rank, ()) if not wait.is_weak]

    def outrun(self) -> Iterator[Wait]:
        """Collectives that peers have finished, although a member has them queued behind another.

        That member did take part, so its device has stopped reporting what it completes.
        """
        living = self._readable - self._job.ended
        for group in self._job.groups:
            if len(group.alike) == 1:
                continue
            reached = [
                (_finished_up_to(track), [r for r in ranks if r in living])
                for track, ranks in group.alike
            ]
            furthest = max((count for count, ranks in reached if ranks), default=0)
            for rank in sorted(r for count, ranks in reached if count < furthest for r in ranks):
                heads = [pending for _, pending in self._heads.get(rank, ())]
                for found in group.tracks[rank].pending:
                    is_queued = not (found.is_p2p or found.overtaken or found in heads)
                    is_queued &= not found.is_inferred
                    if is_queued and 0 < found.seq <= furthest and needs_everyone(found.call.op):
                        peers = [r for count, ranks in reached if count >= found.seq for r in ranks]
                        yield Wait(group, found.seq, found.call, waiters=[rank], finished=peers)
                        break

    def _build(self) -> Iterator[Wait]:
        collectives: dict[tuple[Group, int], Wait] = {}
        for rank, heads in sorted(self._heads.items()):
            for group, pending in heads:
                if pending.is_p2p:
                    wait = self._p2p(rank, group, pending)
                    yield wait
                elif (key := (group, pending.seq)) in collectives:
                    wait = collectives[key]
                else:
                    wait = Wait(group, pending.seq, pending.call, is_complete=group.is_listed)
                    collectives[key] = wait
                wait.waiters.append(rank)
                self.of_rank[rank].append(wait)
        for wait in collectives.values():
            waiters, reference = set(wait.waiters), wait.group.tracks[wait.waiters[0]]
            for rank in wait.group.members:
                if rank not in waiters:
                    self._place(wait, rank, reference).append(rank)
            yield wait

    def _place(self, wait: Wait, rank: int, reference: Track) -> list[int]:
        """The list of ``wait`` that a member belongs in."""
        if rank not in self._readable:
            is_missing = self._is_surely_missing(rank) and not self._may_have_done_its_part(
                wait, rank
            )
            return wait.missing if is_missing else wait.unseen
        track = wait.group.tracks.get(rank, Track())
        if any(p.seq == wait.seq and not p.is_p2p and not p.overtaken for p in track.pending):
            return wait.behind
        entered = track.entered
        if entered is None and not wait.group.has_p2p and track.counted is not None:
            # Recorders count from 0 or from 1, so the waiter's own count sets the scale.
            ahead = track.counted - (reference.counted or 0)
            if reference.backend == "nccl":  # its status may lack the entry that is being launched
                entered = max(track.counted, 0)
            elif reference.counted is not None and ahead <= 0:
                entered = (reference.entered or 0) + ahead
        end = self._job.ranks[rank].end
        has_entered = entered is not None and entered >= wait.seq
        if end and (end.reason or (has_entered and end.stopped)):
            return wait.unseen  # it was cut short, and older Gloo calls that finished
        if entered is None and self._may_have_done_its_part(wait, rank):
            return wait.unseen
        if entered is None or not has_entered:
            return wait.missing
        # Without proof that it finished, the ring may have dropped the entry while it was pending.
        is_proven = wait.seq <= entered - track.backlog or wait.seq in track.finished
        return wait.finished if is_proven or not track.backlog else wait.unseen

    def _may_have_done_its_part(self, wait: Wait, rank: int) -> bool:
        """A rank can send its share of a gather, and leave, while the root waits for the others."""
        return self._job.ranks[rank].end is not None and not needs_everyone(wait.call.op)

    def _is_surely_missing(self, rank: int) -> bool:
        """Whether an unreadable rank has left or is frozen, and so cannot take part."""
        snapshot = self._job.ranks.get(rank)
        if snapshot is None or rank in self.outdated:
            return False
        if snapshot.end:
            return snapshot.end.has_left
        return snapshot.state is State.FROZEN

    def _p2p(self, rank: int, group: Group, pending: Pending) -> Wait:
        # On a GPU the CPU runs ahead, so only a known pause shows that the rank is not waiting.
        snapshot, is_on_cpu = self._job.ranks[rank], group.tracks[rank].backend == "gloo"
        is_free = bool(snapshot.phase) and not snapshot.blocked
        is_free |= snapshot.blocked is False and is_on_cpu
        wait = Wait(group, pending.seq, pending.call, True, pending.overtaken or is_free)
        ends, members = pending.ends, group.members
        if ends is None or max(ends) >= len(members) or members[ends[0]] != rank:
            if ends is None or ends[0] != rank or ends[1] not in members:
                wait.is_complete = False
                return wait
            peer = ends[1]  # the name holds global ranks
        else:
            peer = members[ends[1]]
        if peer not in self._readable:
            (wait.missing if self._is_surely_missing(peer) else wait.unseen).append(peer)
            return wait

        def answers(other: Pending) -> bool:
            return other.ends == ends[::-1] and other.call.op != pending.call.op

        if not any(g is group and answers(other) for g, other in self._heads.get(peer, ())):
            queued = any(map(answers, group.tracks.get(peer, Track()).pending))
            (wait.behind if queued else wait.missing).append(peer)
        return wait


def _heads(job: JobSnapshot, snapshot: Snapshot) -> list[Head]:
    busy = (name for name, track in snapshot.tracks.items() if track.pending)
    pending = [
        (group, found)
        for group in (job.group_of(snapshot.rank, name) for name in busy)
        for found in (group.tracks[snapshot.rank].pending if snapshot.rank in group.tracks else ())
        if found.is_p2p or not _was_left_behind(group, found)
    ]
    if len(pending) < 2:
        return pending
    heads: dict[object, Head] = {}
    for group, found in sorted(pending, key=lambda head: head[1].order):
        # Of several messages to one peer, the first that still matters is enough.
        key = group.name, found.ends, found.call.op, found.overtaken
        heads.setdefault(key, (group, found))
        if not found.is_p2p:
            break
    return list(heads.values())


def _finished_up_to(track: Track) -> int:
    pending = [found.seq for found in track.pending if not found.is_p2p]
    by_entries = min(pending) - 1 if pending else track.entered or 0
    by_status = max((track.entered or 0) - track.backlog, max(track.finished, default=0))
    return min(by_entries, by_status)


def _was_left_behind(group: Group, pending: Pending) -> bool:
    """A collective that failed, or that was never retired, in a group that has gone on."""
    if not pending.overtaken:
        return False
    others = (track for track, _ in group.alike if (track.entered or 0) >= pending.seq)
    return any(all(p.seq != pending.seq or p.is_p2p for p in track.pending) for track in others)


def _outdated(job: JobSnapshot) -> Iterator[int]:
    """Ranks whose dumps are older than a peer's, which has finished what they have not entered."""
    for group in job.groups:
        if len(group.alike) == 1:
            continue
        proven = 0
        for track, ranks in group.alike:
            if not job.ended.issuperset(ranks):  # an ending may have cut its operations short
                newest_first = zip(
                    reversed(track.finished), reversed(track.finished_calls), strict=True
                )
                last = next(
                    (n for n, call in newest_first if needs_everyone(track.calls[call].op)), 0
                )
                proven = max(proven, last)
        for track, ranks in group.alike:
            if track.entered and track.entered < proven:
                # Live ranks are exempt: after a long wait, older Gloo calls a timeout finished.
                yield from (rank for rank in ranks if job.ranks[rank].state is None)
