"""A job for as long as it has workers on this host."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from rankwatch.agent import logs, memory
from rankwatch.agent.cluster.client import JobClient, Surroundings
from rankwatch.agent.evidence import stacks
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.monitor.verdict_loop import VerdictLoop
from rankwatch.agent.performance.stragglers import Race
from rankwatch.agent.scheduling import next_tick
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis.verdict import Status, Straggler, Verdict
from rankwatch.records.snapshot import Snapshot

_TICK = 0.25


class JobMonitor:
    def __init__(self, run: str, surroundings: Surroundings) -> None:
        self.job = JobClient(run, surroundings)
        self.watch = VerdictLoop(self.job)
        self.incidents = self.watch.incidents
        self.race = Race(self.job)
        urgent = [self.watch.step, self.incidents.step]
        others = [self._meet_peers, self._look_for_pauses, self.race.step]
        self._tasks = [asyncio.create_task(self._repeat(step, _TICK)) for step in urgent]
        self._tasks += [asyncio.create_task(self._repeat(step, 2 * _TICK)) for step in others]

    def update(self, workers: dict[int, Worker]) -> None:
        """After a restart the job keeps its old workers until their failure has been saved."""
        replaced = [w for rank, w in self.job.workers.items() if workers.get(rank) is not w]
        if any(w.failure and (self.is_busy or not self.watch.has_explained(w)) for w in replaced):
            return
        if replaced:
            self.watch.start_afresh()
            memory.release_soon()
        self.job.workers = workers

    @property
    def is_busy(self) -> bool:
        return self.watch.is_busy

    async def diagnose(self, question: Question[Snapshot]) -> tuple[Verdict, list[Snapshot]]:
        """On request: the verdict as it is now, and for a job that runs also who slows it down."""
        (verdict, taken), slow = await asyncio.gather(
            self.watch.diagnose(question), self.race.explained()
        )
        return self.with_stragglers(verdict, slow), taken

    @staticmethod
    def with_stragglers(verdict: Verdict, slow: tuple[Straggler, ...]) -> Verdict:
        if verdict.status is not Status.HEALTHY or not slow:
            return verdict
        summary = f"nothing is stuck, but {slow[0].describe()}"
        return msgspec.structs.replace(verdict, summary=summary, stragglers=slow)

    def stop(self) -> None:
        self.incidents.stop()
        for task in self._tasks:
            task.cancel()
        memory.release_soon()

    async def _meet_peers(self) -> None:
        await self.job.roster.maintain(self.job.workers, self.job.world_size)

    async def _look_for_pauses(self) -> None:
        quiet = (worker for worker in self.job.workers.values() if not worker.is_plainly_fine)
        await asyncio.gather(*map(stacks.look_if_due, quiet))

    async def _repeat(self, step: Callable[[], Awaitable[None]], interval: float) -> None:
        while True:
            try:
                await step()
            except Exception as error:
                logs.warn_once(f"{step.__name__} failed: {error!r}", self.job.run)
            await next_tick(interval)
