"""The sink that saves each incident's evidence to a folder, where it outlives the job."""

import asyncio
import collections
import contextlib
import shlex
import weakref
from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent import logs
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.monitor.incident_trigger import Incident
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.sinks.base import Agent, Sink
from rankwatch.agent.sinks.incidents import outcome
from rankwatch.agent.sinks.incidents.capture import Capture
from rankwatch.agent.workers.worker import Worker
from rankwatch.records.incident import ROUTINE

_LOOK_EVERY = _LAST_WRITE_TAKES = 1.0


class IncidentSaver(Sink):
    time_limit = None  # each step of a capture has its own

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.problems = weakref.WeakKeyDictionary[JobClient, str | None]()
        """Why a job's latest incident could not be saved in full."""
        self._counts = weakref.WeakKeyDictionary[JobClient, collections.Counter[str]]()
        self._outcomes, self._is_leaving = Tasks(logs.warn_once), asyncio.Event()

    async def act(self, incident: Incident) -> None:
        job, trigger = incident.job, incident.trigger
        capture = incident.notes[self] = Capture(job, trigger)
        monitor, workers = self.agent.jobs[job.run], list(job.workers.values())
        try:
            await capture.run(incident)
        finally:
            incident.problem = capture.problem
            incident.opened.set()
            incident.local_part_saved.set()
        if incident.path:
            self._counts.setdefault(job, collections.Counter())[trigger] += 1
            path = shlex.quote(str(incident.path))
            message = f"saved an incident; see: rankwatch diagnose {path}"
            logs.info(message, job.run)
            if trigger not in (*ROUTINE, "request"):
                job.notify("info", message)
        self._note_problem(job, capture.problem)
        if incident.path and trigger in ("stuck", "backend", "overdue"):
            self._outcomes.start(self._save_outcome(incident, monitor, workers))

    def _note_problem(self, job: JobClient, problem: str | None) -> None:
        if problem and problem != self.problems.get(job):
            job.warn(problem)
            job.notify("warning", problem)
        self.problems[job] = problem

    async def _save_outcome(
        self, incident: Incident, monitor: JobMonitor, workers: list[Worker]
    ) -> None:
        while not (found := outcome.of(incident, monitor, workers)):
            if self._is_leaving.is_set() or self.agent.jobs.get(monitor.job.run) is not monitor:
                return
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._is_leaving.wait(), _LOOK_EVERY)
        await incident.notes[self].add_outcome(found)

    async def close(self) -> None:
        """The agent of a cancelled job leaves at once, so this is the last chance."""
        self._is_leaving.set()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._outcomes.wait(), _LAST_WRITE_TAKES)

    async def follow_up(self, incident: Incident) -> None:
        assert incident.follows
        capture, incident.path = incident.follows.notes[self], incident.follows.path
        incident.opened.set()
        try:
            if incident.trigger == "timer":
                await capture.add_timers(incident.local_part_saved)
            else:
                await capture.add_endings((await incident.diagnosis())[0])
        finally:
            incident.local_part_saved.set()
        self._note_problem(incident.job, capture.problem)

    def samples(self, job: JobClient) -> Iterator[catalogue.Sample]:
        for trigger, count in self._counts.get(job, collections.Counter()).items():
            yield catalogue.INCIDENTS, (job.run, trigger), count
