"""Putting findings into sentences. They hold no exact ages, so one hang has few summaries."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from rankwatch.diagnosis import whereabouts
from rankwatch.diagnosis.excuses import Excuses
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.mismatch import Mismatch
from rankwatch.diagnosis.operations import contrast, numbered, shapes
from rankwatch.diagnosis.roots import Root
from rankwatch.diagnosis.unrecorded import GroupMismatch
from rankwatch.diagnosis.verdict import Cause, Culprit, Link
from rankwatch.diagnosis.waits import Wait
from rankwatch.ranks import from_spans, in_words, to_ranges
from rankwatch.records import waiting
from rankwatch.records.snapshot import Call, End, Site, Snapshot

_MAX_LINKS = 200
_MAX_CLAUSES = 3


class Wording:
    def __init__(self, job: JobSnapshot) -> None:
        self._job = job
        self._excuses = Excuses(job)
        self._split: dict[Wait, list[Wait]] = {}
        self._formatted: dict[int, tuple[str, str]] = {}

    def culprit(self, root: Root) -> Culprit:
        snapshot = self._job.ranks.get(root.rank, Snapshot(root.rank))
        site = self._site(root, snapshot)
        evidence = [self._clause(root)]
        group = call = seq = waiters = None
        if found := root.mismatch:
            group, call, seq = found.group.name, found.calls[root.rank], found.seq
            waiters = self._ranks(found.sides[0])[1] if found.is_pending else None
        elif root.group_mismatch:
            group, call = root.group_mismatch.name, Call("new_group")
        elif wait := root.awaited_in or root.waits_in:
            group, call, seq = (
                wait.group.name or None,
                wait.call,
                wait.seq if wait.group.name else None,
            )
        if wait := root.awaited_in:
            waiters = self._ranks(wait.waiters)[1]
            for part in self._parts(wait)[:_MAX_CLAUSES]:
                names, verb = self._ranks(part.waiters)[0], _verb(part.waiters, "wait")
                evidence.append(f"{names} {verb} for it in {_with_shapes(part)}")
        if (last := snapshot.last_call) and snapshot.site and not (root.waits_in or root.mismatch):
            evidence.append(f"its last recorded operation is {numbered(last.call.op, last.seq)}")
        if snapshot.end and snapshot.end.doing:
            evidence.append(f"it was last seen {snapshot.end.doing}")
        return Culprit(
            rank=root.rank,
            cause=root.cause,
            host=self._job.hosts.get(root.rank),
            site=site.short if site else None,
            evidence="; ".join(evidence),
            group=group,
            op=call.op if call else None,
            seq=seq,
            shapes=(shapes(call) or None) if call else None,
            waiters=waiters,
            phase=self._excuses.of(snapshot) if root.cause.info.excused_by_pause else None,
            tie=bool((differs := root.mismatch or root.group_mismatch) and differs.is_tie),
            error=snapshot.error,
        )

    def summary(self, roots: Sequence[Root]) -> str:
        by_cause = defaultdict(list)
        for root in roots:
            by_cause[root.cause].append(root)
        return "; and ".join(self._sentence(alike) for alike in by_cause.values())

    def _sentence(self, alike: list[Root]) -> str:
        first, everyone = alike[0], in_words(root.rank for root in alike)
        if first.group_mismatch:
            return _describe_groups(first.group_mismatch)
        if first.mismatch and first.mismatch.is_tie:
            return describe_mismatch(self._job, first.mismatch)
        if first.cause is Cause.DEAD and all(self._has_finished(root.rank) for root in alike):
            return self._uneven_input(alike)
        if first.cause is Cause.DEADLOCK:
            steps = "; ".join(self._clause(root) for root in alike[:_MAX_CLAUSES])
            return f"{everyone} {first.cause.info.plural}: {steps}"
        if len(alike) == 1:
            return self._clause(first)
        return f"{everyone} {first.cause.info.plural}; for one, {self._clause(first)}"

    def _clause(self, root: Root) -> str:
        snapshot = self._job.ranks.get(root.rank, Snapshot(root.rank))
        who, site, awaited = self._job.who(root.rank), self._site(root, snapshot), root.awaited_in
        called_in = f", called in {site}" if site else ""
        if found := root.mismatch:
            return describe_mismatch(self._job, found, root.rank)
        if root.group_mismatch:
            return _describe_groups(root.group_mismatch)
        if root.cause is Cause.MISMATCH and awaited:
            others = f"{self._ranks(awaited.waiters)[0]} all called {_with_shapes(awaited)}"
            others += f" in {awaited.call.site}" if awaited.call.site else ""
            return f"a mismatch: {others}, and {who} called something smaller, so Gloo aborted it"
        if root.cause is Cause.DEAD and self._has_finished(root.rank):
            return self._uneven_input([root])
        if root.cause is Cause.DEADLOCK and root.waits_in:
            peers = self._ranks(root.waits_in.awaited)[0] if root.waits_in.awaited else "its peers"
            return f"{who} waits for {peers} in {root.waits_in}{called_in}"
        if root.cause is Cause.DEVICE and root.waits_in and not root.waits_in.finished:
            return (
                f"{who} has enqueued {root.waits_in}{called_in}, but its GPU has not started it, "
                "while other members' GPUs have"
            )
        if root.cause is Cause.DEVICE and root.waits_in:
            peers = self._ranks(root.waits_in.finished)[0]
            return f"{who} has not finished {root.waits_in}, which {peers} finished{called_in}"
        if root.cause is Cause.UNREACHABLE:
            where = awaited or "rendezvous"
            return f"there is no data from {who}, which others wait for in {where}"
        if root.cause is Cause.DEAD and snapshot.end:
            what = f"{who} is dead: {ending(snapshot.end)}"
            joint = ";" if snapshot.error else " while"
            what += f"{joint} others waited in {awaited}" if awaited else ""
        elif root.cause is Cause.INIT:
            what = f"{who} has not reached init_process_group"
        else:
            what = f"{who} {root.cause.info.state}"
            if awaited is None:
                what += "makes no progress"
            elif not awaited.group.name:
                what += f"keeps {self._ranks(awaited.waiters)[0]} waiting in {awaited}"
            elif awaited.is_p2p:
                what += f"has not answered the {awaited} of rank {awaited.waiters[0]}"
            else:
                what += f"{'holds up' if snapshot.blind else 'has not entered'} {awaited}"
        return what + self._location(snapshot)

    def _location(self, snapshot: Snapshot) -> str:
        phase = self._excuses.pause_of(snapshot)
        pause = f", during the phase {phase}" if phase else ""
        if snapshot.overdue:
            pause = f", past the deadline of {snapshot.overdue}"
        if place := whereabouts.place(snapshot):
            motion = whereabouts.motion(snapshot, self._excuses.waited_for(snapshot))
            return f"{motion}; it {place}{pause}"
        if (last := snapshot.last_call) and not snapshot.error:
            where = f", called in {last.call.site}" if last.call.site else ""
            group = self._job.group_of(snapshot.rank, last.group)
            what = numbered(last.call.op, last.seq)
            return f"; its last recorded operation is {what} of {group}{where}"
        return pause

    def _has_finished(self, rank: int) -> bool:
        end = self._job.ranks[rank].end
        return end is not None and end.has_finished

    def _uneven_input(self, alike: Sequence[Root]) -> str:
        left = {root.rank for root in alike}
        who = in_words(left) if alike[1:] else self._job.who(alike[0].rank)
        wait = next((root.awaited_in for root in alike if root.awaited_in), None)
        going = (r for r, s in self._job.ranks.items() if not (s.end and s.end.has_finished))
        rest = in_words(wait.waiters if wait else [*going]) if wait or self._job.ended else ""
        where = f" ({wait})" if wait else ""
        return (
            f"{who} finished and left with status 0 while {rest or 'another rank'} had a step "
            f"more to do{where}, which points at uneven input"
        )

    def _site(self, root: Root, snapshot: Snapshot) -> Site | None:
        if found := root.mismatch:
            return _site_in_mismatch(self._job, found, [root.rank])
        if root.group_mismatch:
            return next(side.site for side in root.group_mismatch.sides if root.rank in side.ranks)
        if (wait := root.waits_in) and wait.group.name:
            own = wait.pending_on(root.rank).call
            return own.site or (snapshot.site if snapshot.blocked else None)
        # A dump has no stack. A live rank's last call is a line that it has long left.
        last = snapshot.last_call if snapshot.state is None else None
        return whereabouts.site(snapshot) or (last.call.site if last else None)

    def _parts(self, wait: Wait) -> list[Wait]:
        if wait not in self._split:
            self._split[wait] = wait.by_call()
        return self._split[wait]

    def _ranks(self, ranks: list[int]) -> tuple[str, str]:
        """The result is cached, since each of many culprits may name the same 100,000 waiters."""
        if id(ranks) not in self._formatted:
            self._formatted[id(ranks)] = in_words(ranks), to_ranges(ranks)
        return self._formatted[id(ranks)]


def ending(end: End) -> str:
    return f"raised {end.error}" if end.error else end.how


def start(wait: Wait) -> str:
    return f"{in_words(wait.waiters)} {_verb(wait.waiters, 'wait')} in {wait}"


def describe_standstill(wait: Wait) -> str:
    """For an operation that no member is missing from. On a GPU, enqueued is not yet arrived."""
    backend = wait.group.tracks[wait.waiters[0]].backend
    if backend == "gloo":
        return "all have arrived and none completes, which points at the network"
    if wait.is_inferred:
        return (
            "all have called it and NCCL does not get them connected, which points at the "
            "network, unless their sizes differ; NCCL_DEBUG=INFO shows how far each rank gets"
        )
    if wait.not_started() == []:
        return "every member's GPU has started it and none completes, which points at the network"
    can_be_timed = backend == "nccl" and not wait.is_p2p and wait.not_started() is None
    return (
        "all have enqueued it and none completes, so a GPU or the network is at fault; an Xid "
        "error in a host's dmesg points at its GPU, and rising error counters at a link"
    ) + "; with TORCH_NCCL_ENABLE_TIMING=1 a stuck GPU is named" * can_be_timed


def describe_unexplained(job: JobSnapshot, waits: Sequence[Wait]) -> str:
    """For waits that are not recorded, when they lead to no rank."""
    wait = max(waits, key=lambda one: (one.call.op == waiting.GPU, len(one.waiters)))
    first = job.ranks[wait.waiters[0]]
    text = start(wait) + (f", called in {first.site}" if first.site else "")
    if first.unseen:
        return (
            f"{text}; with {first.unseen} the recorder does not show what for, so a GPU, the "
            "network or a mismatch is at fault"
        )
    if wait.call.op == waiting.GPU:
        return f"{text}; nothing is recorded as pending, so a kernel or a direct NCCL call hangs"
    return f"{text}, and no rank is left to end that wait"


def describe_mismatch(job: JobSnapshot, found: Mismatch, rank: int | None = None) -> str:
    def called(side: list[int], where: str = "") -> str:
        call, site = found.calls[side[0]], _site_in_mismatch(job, found, side)
        other = found.calls[found.sides[side[0] in found.sides[0]][0]]
        text = f"called {call.op} {contrast(call, other)}".rstrip() + where
        return text + " on a second thread" * call.on_other_thread + (f" in {site}" if site else "")

    where = f"{numbered('collective', found.seq)} of {found.group}"
    kinds = {found.calls[side[0]].on_other_thread for side in found.sides}
    threads = "; two threads use one group, so the order of their calls varies" * (len(kinds) > 1)
    if found.is_tie:
        sides = ", ".join(f"{in_words(side)} {called(side)}" for side in found.sides[:_MAX_CLAUSES])
        return f"a mismatch in {where} is a tie, so either side may be wrong: {sides}{threads}"
    odd = found.culprits[0] if rank is None else rank
    majority = f"{in_words(found.sides[0])} {called(found.sides[0])}"
    return f"{job.who(odd)} {called([odd], f' as {where}')}, where {majority}{threads}"


def describe_abort(job: JobSnapshot, rank: int, mismatches: Sequence[Mismatch]) -> str:
    seen = describe_mismatch(job, mismatches[0]) if mismatches else "the traces do not show whose"
    return (
        f"a mismatch of sizes: Gloo aborted {job.who(rank)}, as it does to a rank that is sent "
        f"more than it expects, and the mistake may be the sender's; {seen}"
    )


def _site_in_mismatch(job: JobSnapshot, found: Mismatch, side: Sequence[int]) -> Site | None:
    """A stack shows the call only if the rank is still in it, and made it on that thread."""
    recorded = (found.calls[rank].site for rank in side)
    waiting = (
        job.ranks[r] for r in side if found.is_pending and not found.calls[r].on_other_thread
    )
    return next(
        filter(None, itertools.chain(recorded, (s.site for s in waiting if s.blocked))), None
    )


def _describe_groups(found: GroupMismatch) -> str:
    sides = ", ".join(
        f"{in_words(side.ranks)} gave {to_ranges(from_spans(side.members))}"
        + (f" in {side.site}" if side.site else "")
        for side in found.sides[:_MAX_CLAUSES]
    )
    return (
        f"group {found.name} was made with different members: {sides}; every rank must call "
        "new_group for every group, in the same order"
    )


def chain(waits: Sequence[Wait], culprits: Sequence[int]) -> tuple[Link, ...]:
    """The waits for the culprits, then the waits for those waiters, and so on outwards."""
    for_rank = defaultdict(list)
    for wait in waits:
        for rank in wait.awaited or wait.unseen:
            for_rank[rank].append(wait)
    ordered: dict[Wait, None] = {}
    queue, queued = list(culprits), set(culprits)
    for rank in queue:
        for wait in for_rank[rank]:
            if wait not in ordered:
                ordered[wait] = None
                queue += [waiter for waiter in wait.waiters if waiter not in queued]
                queued.update(wait.waiters)
    ordered |= dict.fromkeys(waits)
    links: dict[tuple[str, str], Link] = {}
    parts = (part for wait in ordered for part in wait.by_call())
    for link in map(_link, itertools.islice(parts, _MAX_LINKS)):
        links.setdefault((link.waiters, link.awaited), link)
    return tuple(links.values())


def _link(wait: Wait) -> Link:
    text = f"{in_words(wait.waiters)} {_verb(wait.waiters, 'wait')} in {_with_shapes(wait)}"
    if wait.awaited:
        text += f" for {in_words(wait.awaited)}"
    elif wait.finished:
        text += f", which {in_words(wait.finished)} finished"
    elif wait.unseen:
        text += f", with no data from {in_words(wait.unseen)}"
    elif wait.is_complete and (wait.is_p2p or len(wait.waiters) == len(wait.group.members)):
        text += f", which all have {'called' if wait.is_inferred else 'enqueued'}"
    awaited = to_ranges(wait.awaited or wait.unseen)
    return Link(to_ranges(wait.waiters), awaited, wait.group.name, wait.call.op, wait.seq, text)


def _with_shapes(wait: Wait) -> str:
    return f"{wait} ({shapes(wait.call)})" if shapes(wait.call) else str(wait)


def _verb(ranks: Sequence[int], verb: str) -> str:
    return verb if len(ranks) > 1 else f"{verb}s"
