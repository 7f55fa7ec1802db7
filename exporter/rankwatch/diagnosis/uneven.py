"""The time that a job loses because a different rank is last in each step.

The rank that is last in a step waits least in it, and what the others wait beyond that is lost.
Among many noisy measurements the least is low by chance, however. So one half of a step's samples
chooses the last rank, and the other half measures it.
"""

import math
from collections.abc import Sequence

import msgspec

MIN_STEPS = 24


class StepWait(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The share of one step that a rank waited, by each half of its samples."""

    step: int
    seconds: float
    first: float
    second: float


class StepWaits(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One step, summed over some ranks."""

    ranks: int
    seconds: float
    waited: float
    least_by_first: tuple[float, float]
    """The halves of the rank whose first is least."""
    least_by_second: tuple[float, float]
    """The same for the second half, which comes first here."""

    @classmethod
    def of(cls, one: StepWait) -> "StepWaits":
        halves = one.first, one.second
        return cls(1, one.seconds, sum(halves) / 2, halves, (one.second, one.first))

    def merge(self, other: "StepWaits") -> "StepWaits":
        # A tie must not be broken by the half that measures.
        return StepWaits(
            self.ranks + other.ranks,
            self.seconds + other.seconds,
            self.waited + other.waited,
            min(self.least_by_first, other.least_by_first, key=lambda halves: halves[0]),
            min(self.least_by_second, other.least_by_second, key=lambda halves: halves[0]),
        )


def lost(steps: Sequence[StepWaits]) -> float:
    """The share of time that ranks waited for each step's last, or 0 where that may be chance."""
    lengths = [one.seconds / one.ranks for one in steps]
    shares = [
        one.waited / one.ranks - (one.least_by_first[1] + one.least_by_second[1]) / 2
        for one in steps
    ]
    pairs, total = list(zip(lengths, shares, strict=True)), sum(lengths) or math.inf
    mean = sum(length * share for length, share in pairs) / total
    error = math.sqrt(sum((length * (share - mean)) ** 2 for length, share in pairs)) / total
    return mean if mean > 3 * error else 0.0
