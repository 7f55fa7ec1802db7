"""Finding stragglers from the durations of collectives.

A collective ends at the same moment on all members, so the one with the shortest duration came
last. Members are compared over the same sequence numbers, and never by their clocks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rankwatch.records.durations import Durations, GroupDurations, Total

MIN_LOSS = 0.05
_MIN_SECONDS, _MIN_SLICES = 1.0, 12
_PAUSE = 3.0  # times as long as nine in ten slices
_MAX_PEERS = 32
_CHANCE = 0.0001


def losses(by_rank: Mapping[int, Durations]) -> dict[int, float]:
    """The share of the job's time that is lost to each rank that can be compared with another.

    It is 0 where it is small, may be chance, or is only passed on from another rank.
    """
    alike: dict[object, dict[int, GroupDurations]] = defaultdict(dict)
    for rank, durations in by_rank.items():
        for group in durations.groups:
            alike[group.name, group.spans, durations.role][rank] = group
    groups_of = defaultdict(list)
    for compared in map(_Comparison, alike.values()):
        for rank in compared.members if compared.is_usable else ():
            groups_of[rank].append(compared)
    # The more ranks there are, the further one of them strays by chance, in standard errors.
    needed = math.sqrt(2 * math.log(max(len(groups_of), 1) / _CHANCE))
    return {rank: _loss(rank, groups, needed) for rank, groups in groups_of.items()}


def _loss(rank: int, groups: Sequence["_Comparison"], needed: float) -> float:
    """Its peers must have waited for it, and must have been held up more than it was in all."""
    late = [group for group in groups if group.lead(Total.IN_GROUP, rank) > 0]
    keeps_waiting = sum(group.lead(Total.IN_GROUP, rank) for group in late)
    if keeps_waiting < MIN_LOSS:
        return 0.0
    steady = (group for group in late if group.is_steadily_last(rank, needed))
    loss = min(max((g.lead(Total.HELD_UP, rank) for g in steady), default=0.0), keeps_waiting, 1.0)
    is_inherited = sum(group.waits(rank) for group in groups) >= loss / 2
    return loss if loss >= MIN_LOSS and not is_inherited else 0.0


class _Comparison:
    """Members of one group that do the same work, over the collectives that they have all timed."""

    def __init__(self, members: Mapping[int, GroupDurations]) -> None:
        # In a large group, a few members whose dumps are older must not spoil it for the rest.
        spare, stride = len(members) // 20, max(one.stride for one in members.values())
        first = sorted(one.first for one in members.values())[-1 - spare]
        last = sorted(one.last for one in members.values())[spare]
        self.members = {r: m for r, m in members.items() if m.first <= first <= last <= m.last}
        marks = range(first + -first % stride, last + 1, stride)
        self.is_usable = len(self.members) > 1 and len(marks) > _MIN_SLICES
        if not self.is_usable:
            return
        one = next(iter(self.members.values()))
        times = {part: one.between(Total.ELAPSED, *part) for part in itertools.pairwise(marks)}
        longest = _PAUSE * sorted(times.values())[len(times) * 9 // 10 - 1]
        self._slices = [part for part, time in times.items() if time <= longest]
        pauses, seconds = times.keys() - self._slices, sum(map(times.__getitem__, self._slices))
        self.is_usable = seconds >= _MIN_SECONDS
        self._shares: dict[Total, dict[int, float]] = defaultdict(dict)
        for total in (Total.IN_GROUP, Total.HELD_UP) if self.is_usable else ():
            for rank, own in self.members.items():
                paused = sum(own.between(total, *part) for part in pauses)
                whole = own.between(total, marks[0], marks[-1])
                self._shares[total][rank] = (whole - paused) / seconds
        self._sorted = {total: sorted(found.values()) for total, found in self._shares.items()}

    def lead(self, total: Total, rank: int) -> float:
        """By what share of the time its total is below that of the median peer."""
        return self._sorted[total][(len(self.members) + 1) // 2] - self._shares[total][rank]

    def waits(self, rank: int) -> float:
        """The share of the time in which it waited for the member that came last."""
        return self._shares[Total.IN_GROUP][rank] - self._sorted[Total.IN_GROUP][0]

    def is_steadily_last(self, rank: int, needed: float) -> bool:
        """Loss that moves from rank to rank cancels out, or is missing from a third of the time."""
        others = (own for peer, own in self.members.items() if peer != rank)
        peers = list(itertools.islice(others, _MAX_PEERS))
        leads = [
            sum(peer.between(Total.HELD_UP, *part) for peer in peers) / len(peers)
            - self.members[rank].between(Total.HELD_UP, *part)
            for part in self._slices
        ]
        count, whole = len(leads), sum(leads)
        thirds = (sum(leads[count * n // 3 : count * (n + 1) // 3]) for n in range(3))
        error = math.dist(leads, [whole / count] * count) * math.sqrt(count / (count - 1))
        # An error that is estimated from few slices needs a wider margin, as in Student's t.
        margin = math.sqrt((count - 1) * math.expm1(needed**2 / (count - 1)))
        return whole > margin * error and min(thirds) >= whole / 6
