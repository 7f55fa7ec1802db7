"""The loops that run for a job, for as long as it has workers on this host."""

from rankwatch.agent import memory
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.cluster.evictions import Evictions
from rankwatch.agent.cluster.stopping import Stops
from rankwatch.agent.evidence import questions
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.lost_time.judgement import Judgement
from rankwatch.agent.lost_time.loop import LostTime
from rankwatch.agent.monitor import gaps
from rankwatch.agent.monitor.incident_trigger import Act, Diagnosis
from rankwatch.agent.monitor.past_pages import PastPages
from rankwatch.agent.monitor.performance import PerformanceLoop
from rankwatch.agent.monitor.readers import Readers
from rankwatch.agent.monitor.verdict_loop import VerdictLoop
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis import calm
from rankwatch.diagnosis.verdict import MAX_TRACEBACKS, Status, Verdict
from rankwatch.records.snapshot import Snapshot

TICK, TICK_WHILE_TRAINING = 0.25, 0.5


class JobMonitor:
    def __init__(self, job: JobClient, act: Act, readers: Readers) -> None:
        self.job = job
        self.verdicts = VerdictLoop(job, act, readers)
        self.incidents = self.verdicts.incidents
        self.performance = PerformanceLoop(job)
        self.incidents.add_findings = self.performance.add_to
        self.stops = Stops(job)
        self.evictions = Evictions(job)
        self.lost_time = LostTime(job, self._judge_losses)
        self._is_training = False
        self._tasks = Tasks(job.warn)
        self._tasks.repeat(self.verdicts.gaps.step, gaps.TICK)
        self._tasks.repeat(self.verdicts.step, self.tick)
        self._tasks.repeat(self.verdicts.keep_page, self.tick)
        self._tasks.repeat(PastPages(job, self.verdicts.pages).step, 2 * TICK)
        self._tasks.repeat(self.incidents.step, self.tick)
        self._tasks.repeat(self.stops.step, self.tick)
        self._tasks.repeat(self._follow_evictions, self.tick)
        self._tasks.repeat(lambda: job.roster.maintain(job.workers, job.world_size), 2 * TICK)
        self._tasks.repeat(self._follow_performance, 4 * TICK)
        self._tasks.repeat(self.lost_time.step, self.tick)
        self._tasks.repeat(self.lost_time.share, 4 * TICK)

    def tick(self) -> float:
        """How often the job needs to be looked at. Waking is much of what the agent costs."""
        return TICK_WHILE_TRAINING if self._is_training else TICK

    def _judge_losses(self) -> Judgement:
        verdicts = self.verdicts
        has_page, is_stalled = verdicts.pages.current is not None, verdicts.gaps.stall is not None
        return Judgement(verdicts.verdict, has_page, is_stalled, self.performance.findings)

    async def _follow_performance(self) -> None:
        await self.performance.step()
        if self.performance.is_leader:
            self.incidents.consider_stragglers(self.performance.findings.stragglers)

    async def _follow_evictions(self) -> None:
        """An evicted pod explains a lost connection, even if it is killed before it can say so."""
        await self.evictions.step()
        if self.evictions.recent and any(worker.has_ended for worker in self.job.workers.values()):
            self.verdicts.endings.note_cancellation()

    def update(self, workers: dict[int, Worker]) -> None:
        """After a restart the job keeps its old workers until their failure has been saved."""
        self._is_training = all(w.is_progressing and not w.has_ended for w in workers.values())
        verdicts = self.verdicts
        replaced = [w for rank, w in self.job.workers.items() if workers.get(rank) is not w]
        if any(w.failure and (verdicts.is_busy or not verdicts.has_explained(w)) for w in replaced):
            return
        if replaced:
            verdicts.note_restart()
            self.performance.note_restart()
            memory.release_soon()
        self.job.workers = workers

    async def diagnose(self, question: Question[Snapshot]) -> Diagnosis:
        """On request: the verdict as it is now, and for a job that runs also who slows it down."""
        verdict, snapshots = await self.verdicts.diagnose(question)
        return await self._with_tracebacks(self.performance.add_to(verdict)), snapshots

    async def _with_tracebacks(self, verdict: Verdict) -> Verdict:
        """They are long, and only for a client with access, so snapshots do not carry them."""
        raised = [found.rank for found in verdict.culprits if found.error][:MAX_TRACEBACKS]
        if not raised:
            return verdict
        details = (await self.job.ask(questions.DETAILS, raised)).found
        return verdict.with_tracebacks({rank: found.exception for rank, found in details.items()})

    def cached_verdict(self) -> Verdict:
        """The loop's latest verdict. While it has none, this speaks only for this host's ranks."""
        if self.verdicts.verdict:
            return self.incidents.locate(self.verdicts.verdict)
        living = [worker.snapshot() for worker in self.job.workers.values() if not worker.has_ended]
        if any(snapshot.blind for snapshot in living):
            summary = "what a rank on this host does cannot be seen"
            return Verdict(status=Status.UNKNOWN, summary=summary)
        summary = "no rank on this host is waiting for another"
        if not all(map(calm.has_seen_no_wait, living)):
            summary = "no wait on this host is known to have lasted long"
        healthy = Verdict(status=Status.HEALTHY, summary=summary)
        return self.performance.add_to(healthy)

    def stop(self) -> None:
        self.incidents.stop()
        self._tasks.cancel()
        memory.release_soon()
