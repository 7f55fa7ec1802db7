"""Comparing a job's ranks by how much they wait. One agent does this for all hosts."""

import collections
import math
from collections.abc import Mapping

import msgspec

from rankwatch.agent.performance import slow_gpus
from rankwatch.catalogue import STRAGGLER_THRESHOLD, ThreadActivity
from rankwatch.diagnosis import stragglers, uneven
from rankwatch.diagnosis.stragglers import Load
from rankwatch.diagnosis.uneven import StepWaits
from rankwatch.diagnosis.verdict import Slowdown, Straggler

INTERVAL = 3.0
MAX_NAMED = 16
# In a job this small, a suspect's few peers must be measured as exactly as the suspect.
_SMALL_JOB = 16
_MIN_WAIT_ON_GPU = 0.02
_SURVEY_EVERY, _SURVEY_FOR, _SURVEYED_STEPS = 600.0, 20.0, 2 * uneven.MIN_STEPS
_MAX_OPEN_STEPS = 256

TOO_FEW_PEERS = "too few of its peers have been measured"
CPU_RUNS_AHEAD = "no rank is seen to wait for its GPU; use --gpu-timing"


class Report(msgspec.Struct, frozen=True):
    """How much one host's ranks have waited."""

    loads: dict[int, Load]
    steps: dict[int, StepWaits] = {}
    """Those that have ended since its last report."""
    uses_gpu: bool = False
    durations: slow_gpus.Reported = {}


class Findings(msgspec.Struct, frozen=True):
    """What slows the job as a whole."""

    stragglers: tuple[Straggler, ...] = ()
    uneven: float | None = None
    slowdown: Slowdown | None = None


class Reply(msgspec.Struct, frozen=True):
    """``scores`` and ``closely`` are of the ranks in the report."""

    findings: Findings = Findings()
    scores: dict[int, float] = {}
    closely: frozenset[int] = frozenset()
    why_none: str = TOO_FEW_PEERS
    activities: tuple[float, ...] = ()
    """The job's mean share of each ``ThreadActivity``."""
    known_durations: dict[int, int] = {}


class Ranker:
    def __init__(self) -> None:
        self.named: dict[int, tuple[float, ThreadActivity]] = {}
        """The costliest stragglers' scores and reasons, the worst first."""
        self.uneven: float | None = None
        self._loads: dict[int, tuple[float, Load]] = {}
        self._scores: dict[int, float] = {}
        self._by_stacks: dict[int, float] = {}
        self._gpus = slow_gpus.SlowGpus()
        self._suspects: set[int] = set()
        self._activities: tuple[float, ...] = ()
        self._survey = _Survey()
        self._ranked_at = -math.inf
        self._why_none = TOO_FEW_PEERS

    def add(self, report: Report, now: float, max_age: float) -> Reply:
        self._loads |= {rank: (now, load) for rank, load in report.loads.items()}
        self._survey.add(report.steps)
        known_durations = self._gpus.add(report.durations, now, max_age)
        if now - self._ranked_at >= max_age / 5:
            self._loads = {n: kept for n, kept in self._loads.items() if now - kept[0] < max_age}
            loads = {rank: load for rank, (_, load) in self._loads.items()}
            self._rank(loads, now, max_age, uses_gpu=report.uses_gpu)
            self._ranked_at = now
        everyone = self._survey.is_on(now) or (self._suspects and len(self._loads) <= _SMALL_JOB)
        return Reply(
            scores={rank: self._scores[rank] for rank in report.loads.keys() & self._scores},
            closely=frozenset(report.loads if everyone else report.loads.keys() & self._suspects),
            why_none=self._why_none,
            activities=self._activities,
            known_durations=known_durations,
        )

    def _rank(
        self, loads: Mapping[int, Load], now: float, max_age: float, *, uses_gpu: bool
    ) -> None:
        usual, before = stragglers.typical(list(loads.values())), self._by_stacks
        shares = zip(*(load.activities for load in loads.values() if load.windows), strict=False)
        self._activities = tuple(sum(of_ranks) / len(of_ranks) for of_ranks in shares)
        is_blind = uses_gpu and usual.can_be_scored and usual.windows[-1].held < _MIN_WAIT_ON_GPU
        needs_timing = is_blind and not self._gpus.has_durations
        self._why_none = CPU_RUNS_AHEAD if needs_timing else TOO_FEW_PEERS
        found = {
            rank: stragglers.judge(load, usual, was_named=bool(before.get(rank)))
            for rank, load in ({} if is_blind else loads).items()
        }
        self._suspects = {rank for rank, one in found.items() if one.needs_more_samples}
        self._by_stacks = by_stacks = {
            rank: one.score
            for rank, one in found.items()
            if usual.can_be_scored and loads[rank].can_be_scored
        }
        too_early = (rank for rank, load in loads.items() if not load.can_be_scored)
        self._gpus.update(by_stacks, self._suspects.union(too_early), now, max_age)
        timed = {rank: loss for rank, loss in self._gpus.scores.items() if rank in loads}
        self._scores = by_stacks | timed
        slow = {rank: score for rank, score in self._scores.items() if score > STRAGGLER_THRESHOLD}
        self.named = {
            rank: (slow[rank], self._reason(rank, loads[rank], usual))
            for rank in sorted(slow, key=lambda rank: -slow[rank])[:MAX_NAMED]
        }
        lost = self._survey.update(now, len(loads), usual.windows[-1].held if usual.windows else 0)
        if lost is None or not by_stacks:
            self.uneven = None
        elif all(map(by_stacks.get, self._suspects)):  # or a straggler's share would be in it
            self.uneven = max(lost - max(by_stacks.values()), 0.0)

    def _reason(self, rank: int, own: Load, usual: Load) -> ThreadActivity:
        loss = self._gpus.scores.get(rank)
        return slow_gpus.reason(own, usual, loss) if loss else stragglers.reason(own, usual)


class _Survey:
    """Measuring single steps on every rank. Short steps need close sampling, so that is done only
    now and then, and only where ranks wait enough for it to matter."""

    def __init__(self) -> None:
        self._open: dict[int, StepWaits] = {}
        self._steps: collections.deque[StepWaits] = collections.deque(maxlen=_SURVEYED_STEPS)
        self._began, self._held = -math.inf, 0.0

    def add(self, steps: Mapping[int, StepWaits]) -> None:
        for step, waits in steps.items():
            self._open[step] = self._open[step].merge(waits) if step in self._open else waits

    def is_on(self, now: float) -> bool:
        return now - self._began < _SURVEY_FOR and len(self._steps) < _SURVEYED_STEPS

    def update(self, now: float, ranks: int, held: float) -> float | None:
        """``held`` is the share of time that a typical rank waits. Returns the share lost."""
        for step, waits in list(self._open.items()):
            if waits.ranks >= ranks or len(self._open) > _MAX_OPEN_STEPS:
                self._steps.extend([waits] * (waits.ranks >= ranks > 1))
                del self._open[step]
        has_changed = abs(held - self._held) > STRAGGLER_THRESHOLD
        is_due = now - self._began >= (3 * _SURVEY_FOR if has_changed else _SURVEY_EVERY)
        if is_due and (has_changed or held > STRAGGLER_THRESHOLD):
            self._steps.clear()
            self._began, self._held = now if held > STRAGGLER_THRESHOLD else -math.inf, held
        return uneven.lost(self._steps) if len(self._steps) >= uneven.MIN_STEPS else None
