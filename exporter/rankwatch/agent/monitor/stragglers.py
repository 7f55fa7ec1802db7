"""Keeping this host's straggler scores up to date.

Every few seconds each agent tells the first agent that answers how much its ranks have waited, and
hears what is typical. It then scores its own ranks.
"""

import collections
import math

import msgspec

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions
from rankwatch.agent.performance.stragglers import INTERVAL, MAX_NAMED, Ranker, Ranking, Report
from rankwatch.diagnosis import stragglers
from rankwatch.diagnosis.verdict import Straggler

_HOSTS_PER_SECOND = 100
_MAX_EXPLAINED = _PEERS = 3


class StragglerLoop:
    def __init__(self, job: JobClient) -> None:
        self._job = job
        self._ranker = Ranker()
        self._ranking, self._ranked_at = Ranking(), -math.inf

    @property
    def named(self) -> tuple[Straggler, ...]:
        job, size = self._job, self._job.world_size or 0
        here = {rank: worker.info.hello.host for rank, worker in job.workers.items()}
        hosts = collections.ChainMap(here, job.roster.hosts)
        return tuple(
            Straggler(rank, round(score, 3), round(score * size, 2), hosts.get(rank))
            for rank, score in self._ranking.slowest.items()
        )

    async def explained(self) -> tuple[Straggler, ...]:
        """With where each spends its time, which takes two seconds of sampling their stacks."""
        named, size = self.named, self._job.world_size or 0
        if not (slow := [found.rank for found in named[:_MAX_EXPLAINED]]):
            return named
        nearby = set(range(max(slow[0] - MAX_NAMED, 0), min(slow[0] + MAX_NAMED, size)))
        others = sorted(nearby - self._ranking.slowest.keys(), key=lambda n: abs(n - slow[0]))
        answers = await self._job.ask(questions.TIME_SPENT, [*slow, *others[:_PEERS]])
        spent = {rank: dict(found) for rank, found in answers.found.items()}
        peers = [spent[rank] for rank in others if rank in spent]
        spots = (stragglers.hot_spots(spent.get(one.rank, {}), peers) for one in named)
        pairs = zip(named, spots, strict=True)
        return tuple(msgspec.structs.replace(one, hot_spots=found) for one, found in pairs)

    def rank(self, report: Report) -> Ranking:
        return self._ranker.add(report, self._job.clock(), max_age=2.5 * self._interval())

    async def step(self) -> None:
        job = self._job
        if job.clock() - self._ranked_at < self._interval():
            return
        live = {rank: worker for rank, worker in job.workers.items() if not worker.has_ended}
        report = Report({n: load for n, worker in live.items() if (load := worker.wait_load())})
        ranking = Ranking()
        if report.loads:
            ranking = await job.call_leader("pace", report, Ranking) or self.rank(report)
        self._ranking, self._ranked_at = ranking, job.clock()
        for rank, worker in live.items():
            load, typical = report.loads.get(rank, ()), ranking.typical
            worker.set_straggler_score(
                stragglers.score(load, typical) if load and typical else None,
                sample_closely=stragglers.needs_more_samples(load, typical),
            )

    def _interval(self) -> float:
        return max(INTERVAL, self._job.hosts / _HOSTS_PER_SECOND)
