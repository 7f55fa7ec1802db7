"""Decides when metrics and traces are sent. It runs on the event loop, and alone knows the host."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
import uuid
import weakref

from rankwatch.agent import logs
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.host import Host
from rankwatch.agent.metrics.exposition import Page
from rankwatch.agent.monitor.incident_trigger import Diagnosis
from rankwatch.agent.otel.incident_trace import IncidentTrace, waiters
from rankwatch.agent.otel.sender import Export, Sender
from rankwatch.agent.otel.settings import GRPC, METRICS, TRACES, Settings
from rankwatch.agent.otel.trace_queue import TraceQueue
from rankwatch.agent.sinks.incidents.capture import Capture
from rankwatch.options import Address

_POLL_INTERVAL = 0.25
_CLOSE_TIMEOUT = 1.5
_CLOSE_POLL_INTERVAL = 0.02


def start(host: Host, listen: Address) -> Pusher | None:
    """Returns None unless the environment asks for OTLP."""
    settings = Settings(os.environ)
    if any(to.protocol == GRPC for to in settings.destinations.values()):
        # gRPC's core writes its own log, and would hold up the agent's forks during a request.
        # These variables are its only switches for that.
        os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0")
    return Pusher(host, listen, settings) if settings.destinations or settings.warnings else None


class Pusher:
    def __init__(self, host: Host, listen: Address, settings: Settings) -> None:
        self._host = host
        self._settings = settings
        senders = {
            to.signal: Sender(to, listen, host.clock) for to in settings.destinations.values()
        }
        self._metrics, self._traces = senders.get(METRICS), senders.get(TRACES)
        self._trace_queue = TraceQueue(host.clock)
        self._next_push: asyncio.Queue[tuple[float, Export]] = asyncio.Queue(1)
        self._collected_at = self._sent_up_to = self._due_at = -math.inf
        self._logged_topics: set[str] = set()
        self._job_topics: weakref.WeakKeyDictionary[JobClient, set[str]] = (
            weakref.WeakKeyDictionary()
        )
        self._tasks = [asyncio.create_task(self._keep_polling())]
        if self._metrics:
            self._tasks.append(asyncio.create_task(self._keep_sending_metrics(self._metrics)))
        if self._traces:
            self._tasks.append(asyncio.create_task(self._trace_queue.keep_sending(self._traces)))

    async def take_incident(self, job: JobClient, capture: Capture, diagnosis: Diagnosis) -> None:
        if capture.trigger != "periodic":
            self._due_at = -math.inf  # Push the culprit's metrics without waiting for the interval.
        if self._traces is None or self._traces.is_closed:
            return
        at_ns, (verdict, snapshots) = time.time_ns(), diagnosis
        # When timers expire on every host, each has an incident and reports only its own ranks.
        only = set(job.workers) if capture.only_here else None
        name = capture.name or f"unsaved-{uuid.uuid4().hex}"
        path = str(capture.path) if capture.path else None
        waiting = await asyncio.to_thread(list, waiters(verdict, snapshots, only))
        trace = IncidentTrace(name, job.run, capture.trigger, path, at_ns, verdict, waiting)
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
        self._tasks[0].cancel()
        if self._host.runs:
            self._collect()
            self._trace_queue.retry_now()
            for _ in range(round(_CLOSE_TIMEOUT / _CLOSE_POLL_INTERVAL)):
                if not self._behind(self._collected_at):
                    break
                await asyncio.sleep(_CLOSE_POLL_INTERVAL)
            self._warn()
        for task in self._tasks:
            task.cancel()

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
            left = self._due_at - self._host.clock()
            await asyncio.sleep(left if 0 < left < _POLL_INTERVAL else _POLL_INTERVAL)

    def _collect_if_due(self) -> None:
        """Waits for the push in progress, unless a worker has ended and will soon be gone."""
        workers = (worker for run in self._host.runs.values() for worker in run.values())
        if any(w.final_since is not None and w.final_since > self._collected_at for w in workers):
            self._collect()
            self._trace_queue.retry_now()
        elif self._host.clock() >= self._due_at and self._sent_up_to >= self._collected_at:
            self._collect()

    def _collect(self) -> None:
        now = self._collected_at = self._host.clock()
        self._due_at = now + self._settings.interval
        if self._metrics is None or self._metrics.is_closed:
            return
        try:
            families = list(Page(self._host.views(), self._host.jobs).collect())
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
            await sender.send(export)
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
            for job in (found.job for found in self._host.jobs.values()):
                topics = self._job_topics.setdefault(job, set())
                launcher = next((w.launcher for w in job.workers.values() if w.launcher), None)
                if launcher and topic not in topics:
                    topics.add(topic)
                    with contextlib.suppress(OSError):
                        launcher.notify("warning", message, job.run)
