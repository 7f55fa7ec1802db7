"""Following waits to the ranks at their root."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rankwatch.catalogue import State
from rankwatch.diagnosis.cycles import components
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.mismatch import Mismatch
from rankwatch.diagnosis.operations import needs_everyone
from rankwatch.diagnosis.unrecorded import GroupMismatch, is_still
from rankwatch.diagnosis.verdict import Cause
from rankwatch.diagnosis.waits import Wait, Waits
from rankwatch.records.snapshot import Snapshot

Node = int | Wait
_UNRECORDED_WAITS = {"recv", "send", "monitored_barrier", "recv_object_list", "send_object_list"}


@dataclass(frozen=True)
class Root:
    """``awaited_in`` is where others wait for the rank, and ``waits_in`` where it waits itself."""

    rank: int
    cause: Cause
    awaited_in: Wait | None = None
    waits_in: Wait | None = None
    mismatch: Mismatch | None = None
    cannot_heal: bool = False
    group_mismatch: GroupMismatch | None = None


class Search:
    def __init__(self, job: JobSnapshot, waits: Waits, mismatches: Iterable[Mismatch]) -> None:
        self._job = job
        self._waits = waits
        self._mismatches = [found for found in mismatches if found.is_pending]
        self._disputed = {(found.group, found.seq) for found in self._mismatches}
        self._all_are_weak = all(wait.is_weak for wait in waits.all)
        unanswered = self._weak_waits_for_absent_ranks()
        self.active = [
            w for w in waits.all if not w.is_weak or w in unanswered or self._needs_weak(w)
        ]
        self._is_active = set(self.active)
        self._awaited_in: dict[int, Wait] = {}
        for wait in sorted(self.active, key=lambda wait: (wait.is_weak, -len(wait.waiters))):
            for rank in wait.awaited:
                self._awaited_in.setdefault(rank, wait)
        in_dispute = {found.group for found in self._mismatches}
        self._lagging = {r: w for r, w in self._find_lagging() if w.group not in in_dispute}

    def roots(self) -> list[Root]:
        lagging = [
            Root(rank, Cause.DEVICE, self._awaited_in.get(rank), wait)
            for rank, wait in self._lagging.items()
        ]
        found = [*self._mismatched(), *lagging, *self._absent(), *self._deadlocked()]
        unique = {root.rank: root for root in reversed(found)}
        roots = self._without_the_excused(list(unique.values())) or list(self._unseen())
        return sorted(roots, key=lambda root: root.rank)

    def _needs_weak(self, wait: Wait) -> bool:
        """A send or receive that the rank went past counts when nothing else holds the rank up."""
        rank = wait.waiters[0]
        if strong := self._waits.strong(rank):
            return not any(other.awaited or other.unseen or other.finished for other in strong)
        return self._all_are_weak and self._job.ranks[rank].state is State.STUCK

    def _weak_waits_for_absent_ranks(self) -> set[Wait]:
        """A rank that others wait for may have gone past a receive only with its CPU. The receive
        counts if it leads, through others like it, to a rank that has nothing pending at all."""
        job, of_rank = self._job, self._waits.of_rank

        def may_hold_up(rank: int) -> list[Wait]:
            snapshot = job.ranks[rank]
            is_busy = snapshot.phase or (snapshot.stall and snapshot.stall.is_working)
            is_unsure = snapshot.uses_device and not (is_busy or self._waits.strong(rank))
            return of_rank.get(rank, []) if is_unsure else []

        def successors(node: Node) -> Iterable[Node]:
            return node.missing if isinstance(node, Wait) else may_hold_up(node)

        awaited = {rank for wait in self._waits.all if not wait.is_weak for rank in wait.missing}
        found: set[Node] = set()
        for component in components(list[Node](awaited & of_rank.keys()), successors):
            beyond = {n for node in component for n in successors(node)}
            ends = [job.ranks[n] for n in component if isinstance(n, int) and n not in of_rank]
            if beyond & found or any(not job.is_live or is_still(end) for end in ends):
                found |= component
        return {node for node in found if isinstance(node, Wait)}

    def _mismatched(self) -> Iterator[Root]:
        for found in self._mismatches:
            # Members that are still on their way may yet break a tie, or turn the majority.
            to_come = sum(
                r not in found.calls and not self._waits.strong(r) for r in found.group.members
            )
            is_settled = not to_come or len(found.sides[0]) - len(found.sides[1]) > to_come
            for rank in found.culprits:
                yield Root(rank, Cause.MISMATCH, mismatch=found, cannot_heal=is_settled)

    def _absent(self) -> Iterator[Root]:
        for rank, wait in self._awaited_in.items():
            snapshot = self._job.ranks[rank]
            is_waiting = any(w in self._is_active for w in self._waits.of_rank.get(rank, ()))
            if not is_waiting and not (snapshot.end and snapshot.end.reason):
                cause = cause_of_absence(snapshot)
                is_gone = cause is Cause.DEAD and not wait.is_weak and self._is_needed(wait)
                yield Root(rank, cause, wait, cannot_heal=is_gone)

    def _is_needed(self, wait: Wait) -> bool:
        """Whether the operation must finish. A receive that its rank never waits for need not."""
        return not wait.is_p2p or self._job.ranks[wait.waiters[0]].blocked is not False

    def _find_lagging(self) -> Iterator[tuple[int, Wait]]:
        """Ranks whose devices are behind their peers', each with the operation that shows it."""
        if all(wait.finished for wait in self.active):
            return  # nobody else is held up, so the snapshots were just taken a moment apart
        for wait in self._waits.outrun():
            yield wait.waiters[0], wait
        for wait in (wait for wait in self.active if not wait.is_inferred):
            # Where most members are still in it, they may all be waiting for one of their number.
            if not wait.awaited and len(wait.finished) >= len(wait.waiters) + len(wait.unseen):
                for rank in wait.waiters:
                    held_back = any(other.awaited for other in self._waits.strong(rank))
                    if needs_everyone(wait.call.op) or not held_back:
                        yield rank, wait
            yield from ((rank, wait) for rank in self._held_by_own_gpu(wait))

    def _held_by_own_gpu(self, wait: Wait) -> list[int]:
        """All have enqueued it, and these ranks' GPUs have not reached it, for no visible reason.

        If that holds for most members, they more likely wait for something that is not recorded.
        """
        if self._job.is_live and wait.group.has_p2p:
            return []  # there the status may not show a later start, so the entries may be stale
        late = [] if wait.awaited or wait.unseen or wait.finished else wait.not_started() or []
        is_alone = all(self._waits.of_rank[rank] == [wait] for rank in late)
        return late if is_alone and 2 * len(late) <= len(wait.waiters) else []

    def _deadlocked(self) -> Iterator[Root]:
        """Cycles that no wait leads out of, and cycles whose ranks each have one operation pending.

        Other cycles may be temporary, made by asynchronous operations queued behind a real culprit.
        """
        sending = {wait.waiters[0] for wait in self.active if wait.is_p2p}
        # Every cycle has a rank that is awaited or has a send or receive pending, so start there.
        waiters: list[Node] = [
            rank for rank in self._waits.of_rank if rank in self._awaited_in or rank in sending
        ]
        for component in components(waiters, self._plainly_waits_for):
            yield from self._cycle(component)
        for component in components(waiters, self._waits_for):
            if all(n in component for node in component for n in self._waits_for(node)):
                yield from self._cycle(component)

    def _waits_for(self, node: Node) -> Iterable[Node]:
        if isinstance(node, Wait):
            if node.is_p2p or node.awaited or node.unseen:
                return node.awaited
            return [rank for rank in node.waiters if self._messages_ahead(rank)]
        if node in self._lagging:
            return ()
        waits = self._waits.strong(node)
        if ahead := self._messages_ahead(node):
            return [w for w in waits if w in ahead or w.awaited or w.unseen]
        return waits

    def _messages_ahead(self, rank: int) -> list[Wait]:
        """On a device, an unanswered send or receive holds up what was enqueued after it."""
        return [
            wait
            for wait in self._waits.strong(rank)
            if wait.is_p2p and wait.awaited and wait.group.tracks[rank].backend != "gloo"
        ]

    def _plainly_waits_for(self, node: Node) -> Iterable[Node]:
        if isinstance(node, Wait):
            return node.missing
        count = sum(len(track.pending) for track in self._job.ranks[node].tracks.values())
        return self._waits_for(node) if count == 1 else ()

    def _cycle(self, component: set[Node]) -> Iterator[Root]:
        if len(component) < 2:
            return
        on_cycle = [node for node in component if isinstance(node, Wait)]
        if any((w.group, w.seq) in self._disputed for w in on_cycle if not w.is_p2p):
            return
        ranks = [node for node in component if isinstance(node, int)]
        # A rank that merely has something in flight may yet enter what it is missing from.
        must_move = {rank for wait in on_cycle for rank in wait.missing if rank in component}
        is_closed = all(self._job.ranks[rank].blocked for rank in must_move)
        awaited_in = {
            rank: wait for wait in sorted(on_cycle, key=str) for rank in self._waits_for(wait)
        }
        for rank in ranks:
            own = next(wait for wait in self._waits.strong(rank) if wait in component)
            yield Root(rank, Cause.DEADLOCK, awaited_in[rank], own, cannot_heal=is_closed)

    def _without_the_excused(self, roots: list[Root]) -> list[Root]:
        """Drop absent ranks that may be waiting, unrecorded or weakly, for another culprit."""
        ranks = {root.rank for root in roots}
        unsure = {r.rank for r in roots if r.cause is Cause.ABSENT and self._may_wait(r.rank)}
        if not unsure or len(ranks) == 1:
            return roots
        excused = {rank for rank in unsure if _is_in_unrecorded_wait(self._job.ranks[rank])}
        if excused == ranks:
            excused = set()

        def successors(node: Node) -> Iterable[Node]:
            return node.awaited if isinstance(node, Wait) else self._waits.of_rank.get(node, ())

        leads_to_a_root: set[Node] = set()
        for component in components(list[Node](unsure), successors):
            beyond = {n for node in component for n in successors(node)} - component
            if beyond & leads_to_a_root:
                excused |= unsure & component
            if beyond & leads_to_a_root or component & ranks:
                leads_to_a_root |= component
        return [root for root in roots if root.rank not in excused] or roots

    def _may_wait(self, rank: int) -> bool:
        snapshot = self._job.ranks[rank]
        # A rank that waits for its GPU can be on any line, so there the stack rules nothing out.
        has_weak = rank in self._waits.of_rank and (
            snapshot.blocked is not False or snapshot.uses_device
        )
        return has_weak or _is_in_unrecorded_wait(snapshot)

    def _unseen(self) -> Iterator[Root]:
        """Blame ranks that cannot be read. This is for when nothing else explains the wait."""
        job = self._job
        suspects: dict[int, Wait] = {}
        for wait in self.active:
            if not wait.awaited and not wait.finished:
                unlisted = job.no_data if not wait.is_complete and not wait.is_p2p else []
                for rank in wait.unseen or (unlisted if len(unlisted) == 1 else []):
                    suspects.setdefault(rank, wait)
        known = {rank: job.ranks[rank] for rank in suspects if rank in job.ranks}
        if holding := [rank for rank, found in known.items() if found.state is State.GIL]:
            yield from (Root(rank, Cause.GIL, suspects[rank]) for rank in holding)
        elif not known and may_blame_unreachable(job):
            yield from (Root(rank, Cause.UNREACHABLE, wait) for rank, wait in suspects.items())


def may_blame_unreachable(job: JobSnapshot) -> bool:
    """When most ranks give no data, it is more likely this agent that is cut off."""
    return len(job.no_data) <= len(job.ranks)


def cause_of_absence(snapshot: Snapshot) -> Cause:
    if snapshot.end and snapshot.end.has_left:
        return Cause.DEAD
    if not snapshot.joined:
        return Cause.INIT
    if snapshot.state is State.GIL:
        return Cause.GIL
    return Cause.FROZEN if snapshot.state is State.FROZEN else Cause.ABSENT


def _is_in_unrecorded_wait(snapshot: Snapshot) -> bool:
    """An older agent's snapshots tell only the function that the user's line called."""
    is_inside = snapshot.blocked and snapshot.site and snapshot.site.inside in _UNRECORDED_WAITS
    return bool(snapshot.held_in or is_inside)
