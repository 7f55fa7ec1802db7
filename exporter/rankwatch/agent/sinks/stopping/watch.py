"""Following one hang from its incident until it ends, or until the job is stopped for it."""

import asyncio
import math
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rankwatch.agent.cluster import job_log, stopping
from rankwatch.agent.evidence import questions
from rankwatch.agent.monitor import attempts
from rankwatch.agent.monitor.incident_trigger import Incident
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.monitor.verdict_loop import brief
from rankwatch.agent.scheduling import on_disk
from rankwatch.agent.sinks.base import Agent
from rankwatch.agent.sinks.stopping import decision, history
from rankwatch.agent.workers.journal_reader import Stop
from rankwatch.diagnosis import stuck
from rankwatch.diagnosis.verdict import Status, Verdict
from rankwatch.records.incident import STOPS, PastStop
from rankwatch.records.snapshot import Snapshot

MAX_STOPS = 3
_MIN_INTERVAL, _HOSTS_PER_SECOND = 2.0, 100
_MAX_REASONS_TOLD = 5


class Watch:
    def __init__(self, agent: Agent, monitor: JobMonitor, incident: Incident) -> None:
        self._agent, self._monitor, self._incident = agent, monitor, incident
        self._job = monitor.job
        self._earlier: set[PastStop] = set()
        self._paging_since: float | None = self._job.clock()
        self._paused_until = -math.inf
        self._told: set[str] = set()

    async def run(self) -> None:
        job, incident = self._job, self._incident
        # This comes first, because saving the new incident may prune those that hold the count.
        try:
            self._earlier = await on_disk(history.read, job.incident_dir, job.run)
        except OSError as error:
            await self._decline(f"cannot read {job.incident_dir} ({error.strerror})")
            return
        await incident.handled.wait()
        if self._earlier and incident.path:
            await self._record(incident.path, self._earlier)
        while self._is_open():
            if await self._try_to_stop():
                return
            await asyncio.sleep(max(_MIN_INTERVAL, job.hosts / _HOSTS_PER_SECOND))

    def _is_open(self) -> bool:
        is_followed = self._agent.jobs.get(self._job.run) is self._monitor
        return is_followed and self._monitor.incidents.is_open(self._incident)

    async def _try_to_stop(self) -> bool:
        """Returns whether there is nothing left to watch."""
        job, path = self._job, self._incident.path
        verdict, snapshots = await self._monitor.verdicts.diagnose(questions.SNAPSHOT)
        if not (living := {snapshot.rank for snapshot in snapshots if not snapshot.end}):
            return True
        if not await self._is_certain(verdict, snapshots):
            return False
        if path is None or self._incident.problem:
            await self._decline("its incident could not be saved in full")
            return True
        failure = attempts.hang_identity(verdict)
        count = 1 + sum(one.failure == failure for one in self._earlier)
        if count > MAX_STOPS:
            await self._decline(
                f"the same failure has come back {MAX_STOPS} times, so a restart will not mend "
                f"it: {verdict.summary}"
            )
            return True
        consents = await job.ask(stopping.CONSENT)
        if refusing := living.intersection(consents.errors):
            rank = min(refusing)
            await self._decline(f"rank {rank} cannot be ended: {consents.errors[rank]}")
            self._paging_since = None
            return False
        if not self._page_is_safe():
            return False
        # The count is on disk before the kill, since the job's end may be this agent's too.
        this = PastStop(job.run, failure, path.name, time.time())
        if not await self._record(path, {*self._earlier, this}):
            await self._decline(f"{path / STOPS} cannot be written")
            return True
        verdict, snapshots = await self._monitor.verdicts.diagnose(questions.SNAPSHOT)
        holds = await self._is_certain(verdict, snapshots) and self._is_open()
        if holds and attempts.hang_identity(verdict) == failure:
            stop, message = self._stop_for(verdict, snapshots), _message(verdict, path, count)
            if await self._monitor.stops.stop_everywhere(stop, message, consents.found):
                return True
        await self._record(path, self._earlier)
        return False

    async def _is_certain(self, verdict: Verdict, snapshots: Sequence[Snapshot]) -> bool:
        now = self._job.clock()
        # A rank that leaves a pause which has lasted too long still needs time to reach the others.
        if paused := [s.stall for s in snapshots if s.stall and s.stall.pause]:
            self._paused_until = now + stuck.grace(paused[0].threshold)
        is_excused = self._monitor.verdicts.excuses.at(now)
        if is_excused or not decision.is_paging_hang(verdict, snapshots):
            self._paging_since = None
            return False
        if self._paging_since is None:
            self._paging_since = now
        if why := decision.doubt(verdict, snapshots):
            await self._decline(why)
        return why is None and now >= self._paused_until

    def _page_is_safe(self) -> bool:
        """Whether Prometheus has seen the hang, or is sure to see it after the stop."""
        job, since, now = self._job, self._paging_since or 0.0, self._job.clock()
        info = job.workers[min(job.workers)].info
        if not job_log.is_wrapped(job):
            times = 2  # the agent may end with the job
        elif info.hello.restarts_left:
            times = 1  # a pause of the restarted rank, such as a compile, would excuse the culprit
        else:
            return True
        return now - since >= info.linger or self._agent.scrapers.have_seen(
            job.run, info.rank, since=since, times=times, now=now, periodic_only=True
        )

    def _stop_for(self, hang: Verdict, snapshots: Sequence[Snapshot]) -> Stop:
        summary = f"{hang.summary}; rankwatch stopped the job"
        verdict = msgspec.structs.replace(
            brief(hang), status=Status.FAILED, summary=summary, will_restart=False
        )
        threshold = max(worker.info.stuck_after() for worker in self._job.workers.values())
        # It is rounded up, since the rules page only above the threshold.
        return Stop(verdict, math.floor(stuck.longest_wait(hang, snapshots) * threshold) + 1)

    async def _record(self, incident: Path, stops: set[PastStop]) -> bool:
        try:
            await on_disk(history.write, incident, stops)
        except OSError:
            return False
        return True

    async def _decline(self, why: str) -> None:
        if why not in self._told and len(self._told) < _MAX_REASONS_TOLD:
            self._told.add(why)
            await job_log.tell(self._job, "warning", f"not stopping the job: {why}")


def _message(verdict: Verdict, incident: Path, count: int) -> str:
    return (
        f"stopping the job, as --on-stuck stop asks: {verdict.summary}. This is stop {count} of at "
        f"most {MAX_STOPS} for this failure. The ranks that now die of SIGKILL are not its cause; "
        f"see: rankwatch diagnose {shlex.quote(str(incident))}"
    )
