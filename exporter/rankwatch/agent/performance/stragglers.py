"""Comparing this host's ranks with the rest of the job.

Every few seconds each agent tells the first agent that answers how much its ranks have waited, and
hears what is typical. It then scores its own ranks.
"""

from __future__ import annotations

import collections
import math

import msgspec

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions
from rankwatch.catalogue import STRAGGLER_THRESHOLD
from rankwatch.diagnosis import stragglers
from rankwatch.diagnosis.stragglers import Load, Typical
from rankwatch.diagnosis.verdict import Straggler

_INTERVAL = 3.0
_HOSTS_PER_SECOND = 100
_CALL_PATIENCE = 1.2
_MOST_NAMED = 16
_MOST_EXPLAINED = _PEERS = 3
_SAMPLING_TAKES_AT_MOST = 2.7


class Report(msgspec.Struct, frozen=True):
    loads: dict[int, Load]


class Standing(msgspec.Struct, frozen=True):
    typical: Typical = ()
    slowest: dict[int, float] = {}


class Race:
    def __init__(self, job: JobClient) -> None:
        self._job = job
        self._loads: dict[int, tuple[float, Load]] = {}
        self._standing, self._judged_at = Standing(), -math.inf
        self._heard, self._heard_at = Standing(), -math.inf

    @property
    def named(self) -> tuple[Straggler, ...]:
        job = self._job
        here = {rank: worker.profile.hello.host for rank, worker in job.workers.items()}
        hosts = collections.ChainMap(here, job.roster.hosts)
        return tuple(
            Straggler(
                rank, round(score, 3), round(score * (job.world_size or 0), 2), hosts.get(rank)
            )
            for rank, score in self._heard.slowest.items()
        )

    async def explained(self) -> tuple[Straggler, ...]:
        """With where each spends its time, which takes two seconds of looking at stacks."""
        named = self.named
        slow = [found.rank for found in named[:_MOST_EXPLAINED]]
        if not slow:
            return named
        nearby = range(
            max(slow[0] - _MOST_NAMED, 0), min(slow[0] + _MOST_NAMED, self._job.world_size or 0)
        )
        others = sorted(set(nearby) - self._heard.slowest.keys(), key=lambda n: abs(n - slow[0]))
        ranks = [*slow, *others[:_PEERS]]
        answers = await self._job.ask(questions.TIME_SPENT, ranks, _SAMPLING_TAKES_AT_MOST)
        spent = {rank: dict(found) for rank, found in answers.found.items()}
        peers = [spent[rank] for rank in others if rank in spent]
        return tuple(
            msgspec.structs.replace(
                one, hot_spots=stragglers.hot_spots(spent.get(one.rank, {}), peers)
            )
            for one in named
        )

    def hear(self, report: Report) -> Standing:
        now = self._job.clock()
        self._loads |= {rank: (now, load) for rank, load in report.loads.items()}
        if now - self._judged_at >= _INTERVAL / 2:
            oldest = now - 2.5 * self._interval()
            self._loads = {rank: kept for rank, kept in self._loads.items() if kept[0] > oldest}
            self._standing, self._judged_at = _judge({n: v[1] for n, v in self._loads.items()}), now
        return self._standing

    async def step(self) -> None:
        job = self._job
        if job.clock() - self._heard_at < self._interval():
            return
        meters = {n: w.sampler.meters for n, w in job.workers.items() if not w.has_ended}
        report = Report({rank: load for rank, own in meters.items() if (load := own.load())})
        heard = Standing()
        if report.loads:
            ahead = job.roster.predecessors
            asked = await job.call_first(ahead, "pace", report, Standing, _CALL_PATIENCE)
            heard = self.hear(report) if asked is None else asked
        self._heard, self._heard_at = heard, job.clock()
        for rank, own in meters.items():
            load, usual = report.loads.get(rank, ()), heard.typical
            own.straggler_score = stragglers.score(load, usual) if load and usual else None
            own.needs_more_samples = stragglers.needs_more_samples(load, usual)

    def _interval(self) -> float:
        return max(_INTERVAL, self._job.hosts / _HOSTS_PER_SECOND)


def _judge(loads: dict[int, Load]) -> Standing:
    typical = stragglers.typical(list(loads.values()))
    if not typical:
        return Standing()
    scores = sorted(
        ((stragglers.score(load, typical), n) for n, load in loads.items()), reverse=True
    )
    return Standing(
        typical,
        {rank: score for score, rank in scores[:_MOST_NAMED] if score > STRAGGLER_THRESHOLD},
    )
