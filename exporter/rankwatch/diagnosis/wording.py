"""Putting findings into sentences. They hold no ages, so one hang keeps one summary."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.mismatch import Mismatch
from rankwatch.diagnosis.operations import numbered, shapes
from rankwatch.diagnosis.roots import Root
from rankwatch.diagnosis.verdict import Cause, Culprit, Link
from rankwatch.diagnosis.waits import Wait
from rankwatch.ranks import in_words, to_ranges
from rankwatch.records.snapshot import Call, Site, Snapshot

_MAX_LINKS = 200
_MAX_CLAUSES = 3


class Wording:
    def __init__(self, job: JobSnapshot) -> None:
        self._job = job
        self._formatted: dict[int, tuple[str, str]] = {}

    def culprit(self, root: Root) -> Culprit:
        snapshot = self._job.ranks.get(root.rank, Snapshot(root.rank))
        site = self._site(root, snapshot)
        evidence = [self._clause(root)]
        group = call = seq = waiters = None
        if found := root.mismatch:
            group, call, seq = found.group.name, found.calls[root.rank], found.seq
            waiters = self._ranks(found.sides[0])[1] if found.is_pending else None
        elif wait := root.awaited_in or root.waits_in:
            group, call, seq = wait.group.name, wait.call, wait.seq
        if wait := root.awaited_in:
            names, waiters = self._ranks(wait.waiters)
            evidence.append(f"{names} {_verb(wait.waiters, 'wait')} for it in {_with_shapes(wait)}")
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
            phase=snapshot.phase if root.cause.info.excused_by_pause else None,
            tie=bool(root.mismatch and root.mismatch.is_tie),
        )

    def summary(self, roots: Sequence[Root]) -> str:
        by_cause = defaultdict(list)
        for root in roots:
            by_cause[root.cause].append(root)
        return "; and ".join(self._sentence(alike) for alike in by_cause.values())

    def _sentence(self, alike: list[Root]) -> str:
        first, everyone = alike[0], in_words(root.rank for root in alike)
        if first.mismatch and first.mismatch.is_tie:
            return describe_mismatch(first.mismatch)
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
            return describe_mismatch(found, root.rank, who, site)
        if root.cause is Cause.DEADLOCK and root.waits_in:
            peers = self._ranks(root.waits_in.awaited)[0] if root.waits_in.awaited else "its peers"
            return f"{who} waits for {peers} in {root.waits_in}{called_in}"
        if root.cause is Cause.DEVICE and root.waits_in:
            peers = self._ranks(root.waits_in.finished)[0]
            return f"{who} has not finished {root.waits_in}, which {peers} finished{called_in}"
        if root.cause is Cause.UNREACHABLE:
            where = awaited or "rendezvous"
            return f"there is no data from {who}, which others wait for in {where}"
        if root.cause is Cause.DEAD and snapshot.end:
            what = f"{who} is dead: {snapshot.end.how}"
            what += f" while others waited in {awaited}" if awaited else ""
        elif root.cause is Cause.INIT:
            what = f"{who} has not reached init_process_group"
        else:
            what = f"{who} {root.cause.info.state}"
            if awaited is None:
                what += "makes no progress"
            elif awaited.is_p2p:
                what += f"has not answered the {awaited} of rank {awaited.waiters[0]}"
            else:
                what += f"{'holds up' if snapshot.blind else 'has not entered'} {awaited}"
        return what + self._location(snapshot)

    def _location(self, snapshot: Snapshot) -> str:
        pause = f", during the phase {snapshot.phase}" if snapshot.phase else ""
        if snapshot.overdue:
            pause = f", past the deadline of {snapshot.overdue}"
        if site := snapshot.site:
            inside = f"{site.inside}, called from " if site.inside else ""
            return f"; it {'was' if snapshot.end else 'is'} in {inside}{site}{pause}"
        if last := snapshot.last_call:
            where = f", called in {last.call.site}" if last.call.site else ""
            group = self._job.groups.get(last.group, f"group {last.group}")
            what = numbered(last.call.op, last.seq)
            return f"; its last recorded operation is {what} of {group}{where}"
        return pause

    @staticmethod
    def _site(root: Root, snapshot: Snapshot) -> Site | None:
        own: Call | None = None
        if root.mismatch:
            own = root.mismatch.calls[root.rank]
        elif wait := root.waits_in:
            pending = wait.group.tracks[root.rank].pending
            own = next(p.call for p in pending if (p.seq, p.is_p2p) == (wait.seq, wait.is_p2p))
        if own is None:
            return snapshot.site or (snapshot.last_call.call.site if snapshot.last_call else None)
        # The stack shows the call only for as long as the rank is still in it.
        is_still_there = snapshot.blocked and not (root.mismatch and not root.mismatch.is_pending)
        return own.site or (snapshot.site if is_still_there else None)

    def _ranks(self, ranks: list[int]) -> tuple[str, str]:
        """The result is cached, since each of many culprits may name the same 100,000 waiters."""
        if id(ranks) not in self._formatted:
            self._formatted[id(ranks)] = in_words(ranks), to_ranges(ranks)
        return self._formatted[id(ranks)]


def describe_mismatch(
    found: Mismatch, rank: int | None = None, who: str = "", site: Site | None = None
) -> str:
    def called(side: list[int]) -> str:
        call = found.calls[side[0]]
        return f"called {call.op} {shapes(call)}".rstrip()

    where = f"{numbered('collective', found.seq)} of {found.group}"
    if found.is_tie:
        sides = ", ".join(f"{in_words(side)} {called(side)}" for side in found.sides[:_MAX_CLAUSES])
        return f"a mismatch in {where} is a tie, so either side may be wrong: {sides}"
    odd = found.culprits[0] if rank is None else rank
    place = f" in {site}" if site else ""
    majority = f"{in_words(found.sides[0])} {called(found.sides[0])}"
    return f"{who or f'rank {odd}'} {called([odd])} as {where}{place}, where {majority}"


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
    for link in map(_link, itertools.islice(ordered, _MAX_LINKS)):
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
    elif wait.is_complete:
        text += ", which all have enqueued"
    awaited = to_ranges(wait.awaited or wait.unseen)
    return Link(to_ranges(wait.waiters), awaited, wait.group.name, wait.call.op, wait.seq, text)


def _with_shapes(wait: Wait) -> str:
    return f"{wait} ({shapes(wait.call)})" if shapes(wait.call) else str(wait)


def _verb(ranks: Sequence[int], verb: str) -> str:
    return verb if len(ranks) > 1 else f"{verb}s"
