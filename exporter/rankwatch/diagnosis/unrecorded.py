"""Waits that no recorder shows, such as those in ``new_group`` or for the store.

Only stacks show them, and often not whom they are for. So they are taken to be for the ranks that
stand still somewhere else.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rankwatch.diagnosis.job import Group, JobSnapshot
from rankwatch.diagnosis.waits import Wait, Waits
from rankwatch.ranks import Spans, from_spans
from rankwatch.records import waiting
from rankwatch.records.snapshot import Call, Site, Snapshot

# As a share of the threshold. A rank that made progress more recently than this is training.
_STILL = 0.25


def find(job: JobSnapshot, recorded: Waits) -> list[Wait]:
    """``missing`` has the ranks that they may be for and that wait for nobody themselves."""
    alike: dict[tuple[str, Spans], list[int]] = defaultdict(list)
    for rank, snapshot in sorted(job.ranks.items()):
        if snapshot.stall and snapshot.stall.held_in and rank not in recorded.of_rank:
            alike[snapshot.stall.held_in, snapshot.stall.awaited].append(rank)
    if not alike:
        return []
    held = {rank for ranks in alike.values() for rank in ranks}
    held.update(rank for rank in recorded.of_rank if recorded.strong(rank))
    elsewhere = {rank for rank, s in job.ranks.items() if rank not in held and is_still(s)}
    living, waits = sorted(elsewhere - job.ended), []
    for (call, spans), waiters in alike.items():
        wait = Wait(Group(""), 0, Call(call), waiters=waiters, is_complete=False)
        if peers := from_spans(spans):
            wait.missing = sorted(elsewhere.intersection(peers))
            wait.unseen = [rank for rank in peers if rank not in job.ranks]
        else:
            peers, wait.missing = list(job.ranks), living or sorted(elsewhere)
            wait.unseen = job.no_data
        if call == waiting.GPU and not _is_for_others(job, wait):
            wait.missing, wait.unseen = [], []
        # Without that, it waits for ranks that train on, as an evaluator does between checkpoints.
        is_closed = all(rank in held or rank in elsewhere for rank in peers if rank in job.ranks)
        if is_closed or (spans and wait.missing and not job.ended.issuperset(wait.missing)):
            waits.append(wait)
    return waits


def _is_for_others(job: JobSnapshot, wait: Wait) -> bool:
    """A wait for the GPU may as well be for a kernel of the rank's own that has hung."""
    is_unseen = all(job.ranks[rank].unseen for rank in wait.waiters)
    return is_unseen and len(wait.missing) <= len(wait.waiters)


def is_still(snapshot: Snapshot) -> bool:
    return snapshot.end.has_left if snapshot.end else snapshot.waited >= _STILL


@dataclass(frozen=True)
class Side:
    """Ranks that gave ``new_group`` the same members."""

    members: Spans
    ranks: list[int]
    site: Site | None


@dataclass(frozen=True)
class GroupMismatch:
    name: str
    sides: Sequence[Side]
    """The largest first."""

    @property
    def is_tie(self) -> bool:
        return len(self.sides[0].ranks) == len(self.sides[1].ranks)


def group_mismatch(job: JobSnapshot, waits: Sequence[Wait]) -> GroupMismatch | None:
    """A group that holds ranks up, and to which they gave different members.

    Groups that are split off a parent share a name by design, but never a member.
    """
    making: dict[str, list[Snapshot]] = defaultdict(list)
    for snapshot in job.ranks.values():
        if snapshot.stall and snapshot.stall.new_group and snapshot.held_in:
            making[snapshot.stall.new_group].append(snapshot)
    for name in dict.fromkeys([*making, *(wait.group.name for wait in waits)]):
        siblings, sides = job.by_name.get(name, [Group(name)]), dict[Spans, Side]()
        group, alike = siblings[0], [pair for sibling in siblings for pair in sibling.alike]
        given = [(track.spans, ranks, track.made_in) for track, ranks in alike if track.spans]
        stalls = [(s, s.stall) for s in making[name] if s.stall]
        given[:0] = [(stall.members or stall.awaited, [s.rank], s.site) for s, stall in stalls]
        for spans, ranks, site in given:
            sides.setdefault(spans, Side(spans, [], site)).ranks.extend(ranks)
        if len(sides) < 2 or not job.is_live or group.is_default:
            continue
        members = [rank for spans in sides for rank in from_spans(spans)]
        is_plain = all(t.backend == "gloo" and t.made_in for t, _ in alike)
        if len(set(members)) < len(members) or (is_plain and group.desc in ("", "undefined")):
            return GroupMismatch(name, sorted(sides.values(), key=lambda side: -len(side.ranks)))
    return None
