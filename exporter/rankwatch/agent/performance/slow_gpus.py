"""Joining the losses that collectives' durations show to the scores from stacks.

A slow GPU makes every rank's CPU wait alike, so only durations show it. They show a rank that is
slow for any other reason too, and for longer, but without that reason.
"""

import math
from collections.abc import Collection, Mapping

from rankwatch.catalogue import ThreadActivity
from rankwatch.diagnosis import late_ranks
from rankwatch.diagnosis.stragglers import Load
from rankwatch.records.durations import Durations

# By then the durations no longer hold the time in which a rank's stack showed it to be slow.
_FORGOTTEN_AFTER = 300.0

Reported = dict[int, Durations | None]
"""Of each rank that has recent durations. None stands for those that the leader has already."""


def to_report(latest: Mapping[int, Durations | None], known: Mapping[int, int]) -> Reported:
    """``known`` is what ``SlowGpus.add`` last returned. Durations are large and rarely change."""
    timed = {rank: own for rank, own in latest.items() if own}
    return {rank: None if known.get(rank) == _version(own) else own for rank, own in timed.items()}


def reason(own: Load, peers: Load, loss: float) -> ThreadActivity:
    """The GPU, unless the rank's CPU is seen to spend that time on something else."""
    shares = zip(ThreadActivity, own.activities, peers.activities, strict=False)
    excess = {activity: ours - theirs for activity, ours, theirs in shares}
    on_cpu = max(ThreadActivity.INPUT, ThreadActivity.GC, key=lambda one: excess.get(one, 0.0))
    return on_cpu if excess.get(on_cpu, 0.0) > loss / 2 else ThreadActivity.GPU


class SlowGpus:
    def __init__(self) -> None:
        self.scores: dict[int, float] = {}
        """Of the ranks about which durations say more than stacks do."""
        self._durations: dict[int, Durations] = {}
        self._heard_at: dict[int, float] = {}
        self._losses: dict[int, float] = {}
        self._compare_at = math.inf
        self._explained_at: dict[int, float] = {}

    @property
    def has_durations(self) -> bool:
        return bool(self._heard_at)

    def add(self, reported: Reported, now: float, max_age: float) -> dict[int, int]:
        """Returns which durations it has of those ranks."""
        self._heard_at |= dict.fromkeys(reported, now)
        if new := {rank: found for rank, found in reported.items() if found}:
            self._durations |= new
            # All ranks were read at one moment, but their agents report one by one.
            self._compare_at = min(self._compare_at, now + max_age / 2)
        return {rank: _version(own) for rank in reported if (own := self._durations.get(rank))}

    def update(
        self, by_stacks: Mapping[int, float], undecided: Collection[int], now: float, max_age: float
    ) -> None:
        """``undecided`` are the ranks whose stacks may yet show them to be slow."""
        self._heard_at = {rank: at for rank, at in self._heard_at.items() if now - at < max_age}
        if now >= self._compare_at:
            self._durations = {n: one for n, one in self._durations.items() if n in self._heard_at}
            self._losses, self._compare_at = late_ranks.losses(self._durations), math.inf
        self._explained_at |= {rank: now for rank, score in by_stacks.items() if score}
        left_to_stacks = {n for n, at in self._explained_at.items() if now - at < _FORGOTTEN_AFTER}
        # Any rank is undecided now and then by chance, and that must not end its alert.
        left_to_stacks.update(rank for rank in undecided if not self.scores.get(rank))
        self.scores = {
            rank: loss
            for rank, loss in self._losses.items()
            if rank in self._heard_at and rank not in (left_to_stacks if loss else by_stacks)
        }


def _version(durations: Durations) -> int:
    return sum(group.last for group in durations.groups) % 2**63
