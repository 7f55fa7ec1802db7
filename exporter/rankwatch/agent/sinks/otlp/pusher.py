"""Decides when metrics and traces are sent. This runs on the event loop."""

import asyncio
import contextlib
import math
import os
import time
import uuid
import weakref

from rankwatch.agent import logs
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.monitor.incident_trigger import Incident
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.sinks.base import Agent, Sink
from rankwatch.agent.sinks.otlp.incident_trace import IncidentTrace, waiters
from rankwatch.agent.sinks.otlp.sender import Export, Sender
from rankwatch.agent.sinks.otlp.settings import GRPC, METRICS, TRACES, Settings
from rankwatch.agent.sinks.otlp.trace_queue import TraceQueue
from rankwatch.records.incident import ROUTINE

_POLL_INTERVAL = 0.25
_OPENS_WITHIN = 5.0
_CLOSE_TIMEOUT = 1.5
_CLOSE_POLL_INTERVAL = 0.02


class OtlpPusher(Sink):
    """It does nothing unless the environment asks for OTLP."""

    time_limit = None  # it only queues, but a large job's diagnosis can take long

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        settings = self._settings = Settings(os.environ)
        settings.correct_for_sdk(os.environ)
        destinations = settings.destinations.values()
        if any(to.protocol == GRPC for to in destinations):
            # gRPC's core writes its own log, and would hold up the agent's forks during a request.
            # These variables are its only switches for that.
            os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0")
        senders = {to.signal: Sender(to, agent.listen, agent.clock) for to in destinations}
        self._metrics, self._traces = senders.get(METRICS), senders.get(TRACES)
        self._trace_queue = TraceQueue(agent.clock)
        self._next_push: asyncio.Queue[tuple[float, Export]] = asyncio.Queue(1)
        self._collected_at = self._sent_up_to = self._due_at = -math.inf
        self._logged_topics: set[str] = set()
        self._job_topics = weakref.WeakKeyDictionary[JobClient, set[str]]()
        self._polling, self._sending = Tasks(logs.warn_once), Tasks(logs.warn_once)
        if senders or settings.warnings:
            self._polling.start(self._keep_polling())
        if self._metrics:
            self._sending.start(self._keep_sending_metrics(self._metrics))
        if self._traces:
            self._sending.start(self._trace_queue.keep_sending(self._traces))

    async def act(self, incident: Incident) -> None:
        verdict, snapshots = await incident.diagnosis()
        with contextlib.suppress(asyncio.TimeoutError):  # the incidents' file system may hang
            await asyncio.wait_for(incident.opened.wait(), _OPENS_WITHIN)
        if incident.trigger not in ROUTINE:
            self._due_at = -math.inf  # Push the culprit's metrics without waiting for the interval.
        if self._traces is None or self._traces.is_closed:
            return
        at_ns, job, folder = time.time_ns(), incident.job, incident.path
        only = set(job.workers) if incident.only_here else None
        name, path = (folder.name, str(folder)) if folder else (f"unsaved-{uuid.uuid4().hex}", None)
        waiting = await asyncio.to_thread(list, waiters(verdict, snapshots, only))
        trace = IncidentTrace(name, job.run, incident.trigger, path, at_ns, verdict, waiting)
        if self._trace_queue.add(trace):
            self._traces.note_slow("it takes them more slowly than they come, so some are dropped")
            self._warn()

    def needs_time_for(self, final_since: float) -> bool:
        self._collect_if_due()
        answers = [sender.is_worth_waiting(due) for sender, due in self._behind(final_since)]
        self._warn()  # The launcher is still there to print a warning, and may not be later.
        return any(answers)

    async def close(self) -> None:
        """Pushes once more if a job is still here, as it may be when the agent gets a signal."""
        self._polling.cancel()
        if self.agent.runs:
            self._collect()
            self._trace_queue.retry_now()
            for _ in range(round(_CLOSE_TIMEOUT / _CLOSE_POLL_INTERVAL)):
                if not self._behind(self._collected_at):
                    break
                await asyncio.sleep(_CLOSE_POLL_INTERVAL)
            self._warn()
        self._sending.cancel()

    def _behind(self, moment: float) -> list[tuple[Sender, float]]:
        """The senders that have not sent everything up to a moment, and since when it is due."""
        found = []
        if self._metrics and self._sent_up_to < moment:
            found.append((self._metrics, moment))
        if self._traces and self._trace_queue:
            found.append((self._traces, max(moment, self._trace_queue.last_empty_at)))
        return [(sender, due) for sender, due in found if not sender.is_closed]

    async def _keep_polling(self) -> None:
        while True:
            self._collect_if_due()
            self._warn()
            left = self._due_at - self.agent.clock()
            await asyncio.sleep(left if 0 < left < _POLL_INTERVAL else _POLL_INTERVAL)

    def _collect_if_due(self) -> None:
        """Waits for the push in progress, unless a worker has ended or a page has changed."""
        ends = [w.final_since for run in self.agent.runs.values() for w in run.values()]
        ends += [found.verdicts.pages.changed_at for found in self.agent.jobs.values()]
        if any(since is not None and since > self._collected_at for since in ends):
            self._collect()
            self._trace_queue.retry_now()
        elif self.agent.clock() >= self._due_at and self._sent_up_to >= self._collected_at:
            self._collect()

    def _collect(self) -> None:
        now = self._collected_at = self.agent.clock()
        self._due_at = now + self._settings.interval
        if self._metrics is None or self._metrics.is_closed:
            return
        try:
            families = list(self.agent.metrics())
        except Exception as error:  # The host's own loop calls this, and must go on.
            logs.warn_once(f"collecting the metrics for OTLP failed: {error!r}")
            self._sent_up_to = now
            return
        if self._next_push.full():
            self._next_push.get_nowait()
        at_ns = time.time_ns()
        self._next_push.put_nowait((now, lambda exporter: exporter.send_metrics(families, at_ns)))

    async def _keep_sending_metrics(self, sender: Sender) -> None:
        """A push that fails is not repeated, as the next has the same totals and newer gauges."""
        await sender.open()
        while not sender.is_closed:
            collected_at, export = await self._next_push.get()
            if not await sender.send(export):
                self.agent.scrapers.record_delivery(collected_at)
            self._sent_up_to = max(self._sent_up_to, collected_at)
            self._warn()

    def _warn(self) -> None:
        """Gives each topic's warning once in the agent's log, and once in each job's log."""
        warnings = [(message, message) for message in sorted(self._settings.warnings)]
        for sender in filter(None, (self._metrics, self._traces)):
            warnings += sender.warnings.items()
        for topic, message in warnings:
            if topic not in self._logged_topics:
                self._logged_topics.add(topic)
                logs.warn_once(message)
            for job in (found.job for found in self.agent.jobs.values()):
                topics = self._job_topics.setdefault(job, set())
                if topic not in topics and job.notify("warning", message):
                    topics.add(topic)
