"""A worker's steps: those that it declares, or else its optimizer's, or else its rhythm's."""

import collections
import itertools
import math

from rankwatch.records.samples import Stack, StackSample

_RECENT = 30.0
_SLACK, _HEARD_WITHIN = 1.5, 1.0
_MIN_ROUNDS, _MAX_ROUNDS, _MOSTLY = 12, 64, 0.9
_MAX_STACKS = 1024


class Steps:
    def __init__(self) -> None:
        self.recent: list[tuple[float, int]] = []
        """Times on the host's monotonic clock, with the count at each."""
        self.source: str | None = None
        self._rhythm = Rhythm()
        self._counted_calls = 0

    @property
    def count(self) -> int | None:
        return self.recent[-1][1] if self.recent else None

    @property
    def unit(self) -> object:
        """Steps can be compared with each other for as long as this stays the same."""
        return self._rhythm.calls_per_step if self.source == "rhythm" else self.source

    @property
    def next_due(self) -> float:
        """When the next step should have been heard of, going by the longest recent gap."""
        gaps = [later[0] - one[0] for one, later in itertools.pairwise(self.recent)]
        return self.recent[-1][0] + _SLACK * max(gaps) + _HEARD_WITHIN if gaps else math.inf

    def observe_count(self, source: str, at: float, count: int) -> bool:
        """Returns whether there is a new step."""
        if source != self.source:
            self.source, self.recent = source, []
        if count == self.count:
            return False
        recent = [step for step in self.recent if at - step[0] <= _RECENT]
        self.recent = [*(recent or self.recent[-1:]), (at, count)]
        return True

    def observe_sample(self, sample: StackSample, *, is_between_calls: bool) -> int | None:
        """Returns the sample's step, in a numbering that the job's ranks share."""
        if sample.steps is not None or self.source == "declared":
            return sample.steps
        if is_between_calls:
            self._rhythm.observe(sample.stacks[0], sample.calls)
        if not (per_step := self._rhythm.calls_per_step):
            return None
        if self.source != "rhythm" or sample.calls < self._counted_calls:
            self._counted_calls = sample.calls
            self.observe_count("rhythm", sample.at, self.count or sample.calls // per_step)
        elif new := (sample.calls - self._counted_calls) // per_step:
            self._counted_calls += new * per_step
            self.observe_count("rhythm", sample.at, (self.count or 0) + new)
        return sample.calls // per_step


class Rhythm:
    """How many collectives make a step. Between two visits to one stack lie whole steps."""

    def __init__(self) -> None:
        self.calls_per_step: int | None = None
        self._calls_at: dict[Stack, int] = {}
        self._rounds: collections.deque[int] = collections.deque(maxlen=_MAX_ROUNDS)
        self._unused = 0

    def observe(self, stack: Stack, calls: int) -> None:
        if len(self._calls_at) >= _MAX_STACKS:
            self._calls_at.clear()
        before, self._calls_at[stack] = self._calls_at.get(stack, calls), calls
        if calls <= before:
            return
        self._rounds.append(calls - before)
        self._unused += 1
        if self._unused >= max(_MIN_ROUNDS, len(self._rounds) / 2):
            rounds, self._unused = list(self._rounds), 0
            divisors = sorted({1, *map(math.gcd, rounds, rounds[1:])}, reverse=True)
            enough = _MOSTLY * len(rounds)
            self.calls_per_step = next(
                divisor for divisor in divisors if sum(n % divisor == 0 for n in rounds) >= enough
            )
