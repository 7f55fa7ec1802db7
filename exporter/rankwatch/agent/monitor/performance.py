"""Keeping up to date what slows a job.

Every few seconds each agent tells the first agent that answers how much its ranks have waited. It
hears their scores, which of them to sample closely, and what slows the job as a whole.
"""

import collections
import math
from collections.abc import Mapping

from msgspec.structs import replace

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions
from rankwatch.agent.performance import released_ranking, slow_gpus
from rankwatch.agent.performance.close_sampling import SHORTEST_SURVEYED_STEP
from rankwatch.agent.performance.norm import Norm
from rankwatch.agent.performance.ranking import (
    INTERVAL,
    MAX_NAMED,
    Findings,
    Ranker,
    Reply,
    Report,
)
from rankwatch.agent.performance.steps import time_and_rate
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import STRAGGLER_THRESHOLD, ThreadActivity
from rankwatch.diagnosis import stragglers, stuck
from rankwatch.diagnosis.uneven import StepWaits
from rankwatch.diagnosis.verdict import HotSpot, Status, Straggler, Verdict, describe_uneven_work

_HOSTS_PER_SECOND = 100
_PEERS = 3
_EXPLAIN_EVERY = 30.0

ALONE = "its job has no other rank"
NO_SAMPLES = "its probe sends no samples; it is an older release's, or Python runs without the GIL"
STOPPED = "it makes no steps at present"
TOO_EARLY = "it has not trained for long enough yet"


class PerformanceLoop:
    def __init__(self, job: JobClient) -> None:
        self.findings = Findings()
        self.is_leader = False
        """Whether this agent has made the findings, and so exports them."""
        self.norm = Norm()
        self._job = job
        self._ranker, self._released_ranker = Ranker(), released_ranking.Ranker()
        self._hot_spots: dict[int, tuple[HotSpot, ...]] = {}
        self._reported_steps: dict[int, int] = {}
        self._known_durations: dict[int, int] = {}
        self._paced_by: object = None
        self._ranked_at = self._explained_at = -math.inf

    def note_restart(self) -> None:
        self.findings, self._ranker, self._reported_steps = Findings(), Ranker(), {}
        self.norm.note_restart()

    def add_to(self, verdict: Verdict) -> Verdict:
        """Slowness matters only while nothing worse is wrong."""
        found = self.findings
        if verdict.status is not Status.HEALTHY:
            return verdict
        said = [one.describe() for one in (*found.stragglers[:1], found.slowdown) if one]
        if (found.uneven or 0.0) > STRAGGLER_THRESHOLD:
            said.append(describe_uneven_work(found.uneven or 0.0))
        is_calm = not (verdict.cause or stuck.is_held_back(verdict))
        return replace(
            verdict,
            summary=f"nothing is stuck, but {said[0]}" if said and is_calm else verdict.summary,
            stragglers=found.stragglers,
            slowdown=found.slowdown,
            uneven_work=found.uneven,
        )

    def answer(self, report: Report) -> Reply:
        reply = self._ranker.add(report, self._job.clock(), max_age=2.5 * self._interval())
        return replace(reply, findings=self.findings)

    def answer_released(self, report: released_ranking.Report) -> released_ranking.Ranking:
        return self._released_ranker.add(report, self._job.clock(), max_age=2.5 * self._interval())

    async def step(self) -> None:
        job = self._job
        if job.clock() - self._ranked_at < self._interval() - 0.1:
            return
        self._ranked_at = job.clock()
        live = {rank: worker for rank, worker in job.workers.items() if not worker.has_ended}
        obstacles = {rank: self._obstacle(worker) for rank, worker in live.items()}
        report = self._report({n: live[n] for n, why in obstacles.items() if why is None})
        leaders = await job.call_leader("performance", report, Reply) if report.loads else None
        reply = leaders or self.answer(report)
        self._known_durations = reply.known_durations
        self._follow_steps(live, reply)
        self.is_leader = leaders is None and bool(report.loads or not job.roster.predecessors)
        self.findings = (
            reply.findings if leaders else await self._find(has_steps=bool(report.loads))
        )
        for rank, worker in live.items():
            is_ready = rank in report.loads and report.loads[rank].can_be_scored
            why = obstacles[rank] or (reply.why_none if is_ready else TOO_EARLY)
            worker.set_straggler_score(reply.scores.get(rank, why), closely=rank in reply.closely)

    def _obstacle(self, worker: Worker) -> str | None:
        if not worker.time_spent.seconds:
            return NO_SAMPLES if worker.has_answered else TOO_EARLY
        if worker.time_spent.stretches.has_stopped:
            return STOPPED
        return ALONE if self._job.world_size == 1 else None

    def _report(self, workers: Mapping[int, Worker]) -> Report:
        steps: dict[int, StepWaits] = {}
        for rank, worker in workers.items():
            waits, reported = worker.time_spent.stretches.step_waits, self._reported_steps.get(rank)
            for one in reversed(waits):
                if one.step == reported:
                    break
                own = StepWaits.of(one)
                steps[one.step] = steps[one.step].merge(own) if one.step in steps else own
            if waits:
                self._reported_steps[rank] = waits[-1].step
        loads = {rank: worker.time_spent.stretches.load() for rank, worker in workers.items()}
        latest = {rank: worker.durations() for rank, worker in workers.items()}
        durations = slow_gpus.to_report(latest, self._known_durations)
        uses_gpu = any(worker.uses_gpu for worker in workers.values())
        paces = (time_and_rate(worker.time_spent.steps.recent) for worker in workers.values())
        is_long = any(pace and pace[0] >= SHORTEST_SURVEYED_STEP for pace in paces)
        apart = {rank: one.time_spent.gpu_waits.steps_apart() for rank, one in workers.items()}
        return Report(loads, steps, uses_gpu, durations, is_long, apart)

    def _follow_steps(self, live: Mapping[int, Worker], reply: Reply) -> None:
        """Each agent learns the norm from its first rank, so that any of them can take over."""
        if not live or not (steps := (first := live[min(live)].time_spent).steps).recent:
            return
        if (paced_by := (steps.unit, self._job.world_size)) != self._paced_by:
            self._paced_by, self.norm = paced_by, Norm()
        self.norm.observe(*steps.recent[-1], reply.activities or first.stretches.load().activities)

    async def _find(self, *, has_steps: bool) -> Findings:
        job, named = self._job, self._ranker.named if has_steps else {}
        is_stale = job.clock() - self._explained_at > _EXPLAIN_EVERY
        if named and (is_stale or not named.keys() <= self._hot_spots.keys()):
            self._hot_spots, self._explained_at = await self._explain(list(named)), job.clock()
        found = tuple(self._straggler(rank, *why) for rank, why in named.items())
        uneven = self._ranker.uneven
        is_running = not all(worker.has_ended for worker in job.workers.values())
        slowdown = self.norm.slowdown if is_running else None
        return Findings(found, None if uneven is None else round(uneven, 3), slowdown)

    def _straggler(self, rank: int, score: float, activity: ThreadActivity) -> Straggler:
        job = self._job
        spots = () if activity is ThreadActivity.GPU else self._hot_spots.get(rank, ())
        here = {number: worker.info.hello.host for number, worker in job.workers.items()}
        host = collections.ChainMap(here, job.roster.hosts).get(rank)
        site = f"{spots[0].function} ({spots[0].site})" if spots else None
        lost = round(score * (job.world_size or 0), 2)
        return Straggler(rank, round(score, 3), lost, host, spots, activity.value, site)

    async def _explain(self, slow: list[int]) -> dict[int, tuple[HotSpot, ...]]:
        size = self._job.world_size or 0
        nearby = set(range(max(slow[0] - MAX_NAMED, 0), min(slow[0] + MAX_NAMED, size)))
        others = sorted(nearby.difference(slow), key=lambda rank: abs(rank - slow[0]))[:_PEERS]
        answers = await self._job.ask(questions.TIME_SPENT, [*slow, *others])
        spent = {rank: dict(found) for rank, found in answers.found.items()}
        peers = [spent[rank] for rank in others if rank in spent]
        return {rank: stragglers.hot_spots(spent.get(rank, {}), peers) for rank in slow}

    def _interval(self) -> float:
        return max(INTERVAL, self._job.hosts / _HOSTS_PER_SECOND)
