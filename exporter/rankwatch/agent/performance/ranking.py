"""Comparing a job's ranks by how much they wait. One agent does this for all hosts."""

import math
import statistics
from collections.abc import Mapping

import msgspec

from rankwatch.agent.performance import slow_gpus
from rankwatch.agent.performance.close_sampling import Allowance, Survey
from rankwatch.catalogue import STRAGGLER_THRESHOLD, ThreadActivity
from rankwatch.diagnosis import run_ahead, stragglers
from rankwatch.diagnosis.stragglers import Load
from rankwatch.diagnosis.uneven import StepWaits
from rankwatch.diagnosis.verdict import Slowdown, Straggler

INTERVAL = 3.0
MAX_NAMED = 16
# In a job this small, a suspect's few peers must be measured as exactly as the suspect.
_SMALL_JOB = 16

TOO_FEW_PEERS = "too few of its peers have been measured"
CPU_RUNS_AHEAD = "too few ranks are seen to wait for their GPUs; use --gpu-timing"


class Report(msgspec.Struct, frozen=True):
    """How much one host's ranks have waited."""

    loads: dict[int, Load]
    steps: dict[int, StepWaits] = {}
    """Those that have ended since its last report."""
    uses_gpu: bool = False
    durations: slow_gpus.Reported = {}
    can_be_surveyed: bool = True
    """Whether its steps are known, and long enough to be measured one by one."""
    steps_apart: dict[int, int] = {}
    """How many steps lie between each rank's waits for its GPU."""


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
        self._steps_apart: dict[int, int] = {}
        self._gpus = slow_gpus.SlowGpus()
        self._closely: set[int] = set()
        self._activities: tuple[float, ...] = ()
        self._survey, self._allowance = Survey(), Allowance()
        self._ranked_at = -math.inf
        self._why_none = TOO_FEW_PEERS

    def add(self, report: Report, now: float, max_age: float) -> Reply:
        self._loads |= {rank: (now, load) for rank, load in report.loads.items()}
        self._survey.add(report.steps)
        self._steps_apart |= report.steps_apart
        known_durations = self._gpus.add(report.durations, now, max_age)
        if now - self._ranked_at >= max_age / 5:
            self._loads = {n: kept for n, kept in self._loads.items() if now - kept[0] < max_age}
            loads = {rank: load for rank, (_, load) in self._loads.items()}
            self._rank(loads, now, max_age, uses_gpu=report.uses_gpu)
            self._ranked_at = now
        is_surveyed = report.can_be_surveyed and self._survey.is_on(now)
        closely = report.loads if is_surveyed else report.loads.keys() & self._closely
        return Reply(
            scores={rank: self._scores[rank] for rank in report.loads.keys() & self._scores},
            closely=frozenset(closely),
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
        is_blind = uses_gpu and run_ahead.hides_waits(loads.values(), usual)
        needs_timing = is_blind and not self._gpus.has_durations
        self._why_none = CPU_RUNS_AHEAD if needs_timing else TOO_FEW_PEERS
        self._allowance.charge(now, 0 if self.named else len(self._closely) / max(len(loads), 1))
        hints = not self._allowance.is_spent
        found = {
            rank: stragglers.judge(load, usual, was_named=bool(before.get(rank)), take_hints=hints)
            for rank, load in ({} if is_blind else loads).items()
        }
        apart = statistics.median_high([self._steps_apart.get(rank, 1) for rank in loads] or [1])
        found = {
            rank: run_ahead.correct(
                one, loads[rank], usual, apart, was_named=bool(before.get(rank))
            )
            for rank, one in found.items()
        }
        suspects = {rank for rank, one in found.items() if one.needs_more_samples}
        self._closely = set(loads) if suspects and len(loads) <= _SMALL_JOB else suspects
        self._by_stacks = by_stacks = {
            rank: one.score
            for rank, one in found.items()
            if usual.can_be_scored and loads[rank].can_be_scored
        }
        too_early = (rank for rank, load in loads.items() if not load.can_be_scored)
        self._gpus.update(by_stacks, suspects.union(too_early), now, max_age)
        timed = {rank: loss for rank, loss in self._gpus.scores.items() if rank in loads}
        self._scores = by_stacks | timed
        slow = {rank: score for rank, score in self._scores.items() if score > STRAGGLER_THRESHOLD}
        self.named = {
            rank: (slow[rank], self._reason(rank, loads[rank], usual))
            for rank in sorted(slow, key=lambda rank: -slow[rank])[:MAX_NAMED]
        }
        lost = self._survey.update(now, len(loads), usual.windows[-1].held if usual.windows else 0)
        if lost is None or not by_stacks or apart > 1:
            self.uneven = None
        elif all(map(by_stacks.get, suspects)):  # or a straggler's share would be in it
            self.uneven = max(lost - max(by_stacks.values()), 0.0)

    def _reason(self, rank: int, own: Load, usual: Load) -> ThreadActivity:
        loss = self._gpus.scores.get(rank)
        return slow_gpus.reason(own, usual, loss) if loss else stragglers.reason(own, usual)
