"""When metrics and traces are sent, and what is kept meanwhile. This runs on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import operator
import os
import time
import uuid
import weakref
from dataclasses import dataclass

from prometheus_client.core import Metric as Family

from rankwatch.agent import logs
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.host import Host
from rankwatch.agent.metrics.exposition import Page
from rankwatch.agent.monitor.incident_trigger import Diagnosis
from rankwatch.agent.otel import incident, settings
from rankwatch.agent.otel.backlog import Backlog
from rankwatch.agent.otel.lane import Lane
from rankwatch.agent.sinks.incidents.capture import Capture
from rankwatch.options import Address

_TICK = 0.25
_LAST_CHANCE = 1.5
_GLANCE = 0.02


def start(host: Host, listen: Address) -> Pusher | None:
    """Nothing, unless the environment asks for OTLP."""
    found = settings.read(os.environ)
    if not found.destinations and not found.complaints:
        return None
    _contain_libraries()
    return Pusher(host, listen, found)


def _contain_libraries() -> None:
    """They log each attempt, with headers and URLs that may hold secrets."""
    for name in ("opentelemetry", "urllib3", "grpc"):
        logging.getLogger(name).propagate = False
        logging.getLogger(name).addHandler(logging.NullHandler())
    # gRPC's core logs by itself, and would hold up the agent's forks while a request is out.
    os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0")
    for name in settings.superseded(os.environ):
        del os.environ[name]


@dataclass(frozen=True)
class _Page:
    families: list[Family]
    taken_at: float
    at_ns: int


class Pusher:
    def __init__(self, host: Host, listen: Address, found: settings.Settings) -> None:
        self._host = host
        self._settings = found
        lanes = {to.signal: Lane(to, listen, host.clock) for to in found.destinations}
        self._lanes = list(lanes.values())
        self._metrics, self._traces = lanes.get(settings.METRICS), lanes.get(settings.TRACES)
        self._backlog = Backlog(host.clock)
        self._next_page: _Page | None = None
        self._has_page = asyncio.Event()
        self._taken_at = self._sent_up_to = self._due_at = -math.inf
        self._logged: set[str] = set()
        self._told: weakref.WeakKeyDictionary[JobClient, set[str]] = weakref.WeakKeyDictionary()
        self._tasks = [asyncio.create_task(self._keep_looking())]
        if self._metrics:
            self._tasks.append(asyncio.create_task(self._send_pages(self._metrics)))
        if self._traces:
            self._tasks.append(asyncio.create_task(self._backlog.send(self._traces)))

    async def take_incident(self, job: JobClient, capture: Capture, diagnosis: Diagnosis) -> None:
        if capture.trigger != "periodic":
            self._due_at = -math.inf  # its culprit need not wait for the interval
        if self._traces is None or self._traces.is_closed:
            return
        at_ns, (verdict, snapshots) = time.time_ns(), diagnosis
        # When timers expire on every host, each has an incident, and tells only of its own ranks.
        only = set(job.workers) if capture.only_here else None
        found = incident.waiters(verdict, snapshots, only)
        name = capture.name or f"unsaved-{uuid.uuid4().hex}"
        path = str(capture.path) if capture.path else None
        waiters = await asyncio.to_thread(list, found)
        taken = incident.Incident(name, job.run, capture.trigger, path, at_ns, verdict, waiters)
        if self._backlog.add(taken):
            self._traces.note_overflow()
            self._warn()

    def needs_time_for(self, final_since: float) -> bool:
        self._look()
        is_wanted = [lane.is_worth_waiting(due) for lane, due in self._behind(final_since)]
        self._warn()  # now, while the launcher is there to print it
        return any(is_wanted)

    async def close(self) -> None:
        """A job that ended has had its wait. After a signal, one may still be here."""
        self._tasks[0].cancel()
        if self._host.runs:
            self._take_page()
            self._backlog.hurry()
            for _ in range(round(_LAST_CHANCE / _GLANCE)):
                if not self._behind(self._taken_at):
                    break
                await asyncio.sleep(_GLANCE)
            self._warn()
        for task in self._tasks:
            task.cancel()

    def _behind(self, moment: float) -> list[tuple[Lane, float]]:
        """The lanes that have yet to catch up with a moment, and since when they could have."""
        found = []
        if self._metrics and self._sent_up_to < moment:
            found.append((self._metrics, moment))
        if self._traces and self._backlog:
            found.append((self._traces, max(moment, self._backlog.since)))
        return [(lane, due) for lane, due in found if not lane.is_closed]

    async def _keep_looking(self) -> None:
        while True:
            self._look()
            self._warn()
            left = self._due_at - self._host.clock()
            await asyncio.sleep(left if 0 < left < _TICK else _TICK)

    def _look(self) -> None:
        """While a page is out no other is taken, unless it has an ending, which will not last."""
        workers = (worker for run in self._host.runs.values() for worker in run.values())
        if any(w.final_since is not None and w.final_since > self._taken_at for w in workers):
            self._take_page()
            self._backlog.hurry()
        elif self._host.clock() >= self._due_at and self._sent_up_to >= self._taken_at:
            self._take_page()

    def _take_page(self) -> None:
        now = self._taken_at = self._host.clock()
        self._due_at = now + self._settings.interval
        if self._metrics is None or self._metrics.is_closed:
            return
        try:
            families = list(Page(self._host.views(), self._host.jobs).collect())
        except Exception as error:  # the host's own loop leads here, and must go on
            logs.warn_once(f"collecting the metrics for OTLP failed: {error!r}")
            self._sent_up_to = now
        else:
            self._next_page = _Page(families, now, time.time_ns())
            self._has_page.set()

    async def _send_pages(self, lane: Lane) -> None:
        """A page that fails is not kept: the next has the same totals, and newer gauges."""
        await lane.open()
        while not lane.is_closed:
            await self._has_page.wait()
            self._has_page.clear()
            page, self._next_page = self._next_page, None
            assert page is not None
            await lane.send(operator.methodcaller("send_page", page.families, page.at_ns))
            self._sent_up_to = max(self._sent_up_to, page.taken_at)
            self._warn()

    def _warn(self) -> None:
        """Once for each topic in the agent's log, and once in that of each job that it concerns."""
        troubles = [lane.trouble for lane in self._lanes if lane.trouble]
        for topic, message in [*((text, text) for text in self._settings.complaints), *troubles]:
            if topic not in self._logged:
                self._logged.add(topic)
                logs.warn_once(message)
            for job in (found.job for found in self._host.jobs.values()):
                told = self._told.setdefault(job, set())
                launcher = next((w.launcher for w in job.workers.values() if w.launcher), None)
                if launcher and topic not in told:
                    told.add(topic)
                    with contextlib.suppress(OSError):
                        launcher.notify("warning", message, job.run)
