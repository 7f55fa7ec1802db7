"""The loops that run for a job, for as long as it has workers on this host."""

import asyncio

import msgspec

from rankwatch.agent import memory
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.monitor.incident_trigger import Act, Diagnosis
from rankwatch.agent.monitor.stragglers import StragglerLoop
from rankwatch.agent.monitor.verdict_loop import VerdictLoop
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis.verdict import Status, Straggler, Verdict
from rankwatch.records.snapshot import Snapshot

_TICK = 0.25


class JobMonitor:
    def __init__(self, job: JobClient, act: Act) -> None:
        self.job = job
        self.verdicts = VerdictLoop(job, act)
        self.incidents = self.verdicts.incidents
        self.stragglers = StragglerLoop(job)
        self._tasks = Tasks(job.warn)
        self._tasks.repeat(self.verdicts.step, _TICK)
        self._tasks.repeat(self.incidents.step, _TICK)
        self._tasks.repeat(lambda: job.roster.maintain(job.workers, job.world_size), 2 * _TICK)
        self._tasks.repeat(self.stragglers.step, 2 * _TICK)

    def update(self, workers: dict[int, Worker]) -> None:
        """After a restart the job keeps its old workers until their failure has been saved."""
        verdicts = self.verdicts
        replaced = [w for rank, w in self.job.workers.items() if workers.get(rank) is not w]
        if any(w.failure and (verdicts.is_busy or not verdicts.has_explained(w)) for w in replaced):
            return
        if replaced:
            verdicts.note_restart()
            memory.release_soon()
        self.job.workers = workers

    async def diagnose(self, question: Question[Snapshot]) -> Diagnosis:
        """On request: the verdict as it is now, and for a job that runs also who slows it down."""
        (verdict, snapshots), slow = await asyncio.gather(
            self.verdicts.diagnose(question), self.stragglers.explained()
        )
        return _with_stragglers(verdict, slow), snapshots

    def cached_verdict(self) -> Verdict:
        """The loop's latest verdict. While it has none, this speaks only for this host's ranks."""
        if self.verdicts.verdict:
            return self.verdicts.verdict
        if any(w.snapshot().blind for w in self.job.workers.values() if not w.has_ended):
            summary = "what a rank on this host does cannot be seen"
            return Verdict(status=Status.UNKNOWN, summary=summary)
        calm = Verdict(status=Status.HEALTHY, summary="no rank on this host is waiting for another")
        return _with_stragglers(calm, self.stragglers.named)

    def stop(self) -> None:
        self.incidents.stop()
        self._tasks.cancel()
        memory.release_soon()


def _with_stragglers(verdict: Verdict, slow: tuple[Straggler, ...]) -> Verdict:
    if verdict.status is not Status.HEALTHY or not slow:
        return verdict
    summary = f"nothing is stuck, but {slow[0].describe()}"
    return msgspec.structs.replace(verdict, summary=summary, stragglers=slow)
