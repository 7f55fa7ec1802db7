"""What a sink is. Every subclass in this package is found, and is given every incident."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Protocol

from prometheus_client.core import Metric as Family

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.monitor.incident_trigger import Incident
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Sample
from rankwatch.options import Address


class Scrapes(Protocol):
    def have_seen(
        self, run: str, rank: int, *, since: float, times: int, now: float, periodic_only: bool
    ) -> bool: ...

    def record_delivery(self, collected_at: float) -> None: ...


class Agent(Protocol):
    """What a sink may use of the agent."""

    clock: Callable[[], float]
    listen: Address
    jobs: dict[str, JobMonitor]

    @property
    def runs(self) -> dict[str, dict[int, Worker]]: ...

    @property
    def scrapers(self) -> Scrapes: ...

    def metrics(self) -> Iterable[Family]: ...


class Sink:
    """One instance for the agent. Sinks run side by side, and one that fails stops no other."""

    time_limit: ClassVar[float | None] = 30.0
    """For each incident. A job that has ended is held until its sinks are done."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    async def act(self, incident: Incident) -> None:
        """Called on the event loop of the one agent that opened the incident."""

    async def follow_up(self, incident: Incident) -> None:
        """A rank has died or a timer has expired in the hang of ``incident.follows``."""

    def samples(self, job: JobClient) -> Iterable[Sample]:
        """Its own metrics of a job. Their labels start with ``run``."""
        return ()

    def needs_time_for(self, final_since: float) -> bool:
        """Whether to keep a worker whose ending became final then. It must not be so for long."""
        return False

    async def close(self) -> None:
        pass


async def dispatch(sinks: Sequence[Sink], incident: Incident) -> None:
    async def run(sink: Sink) -> None:
        try:
            work = sink.follow_up(incident) if incident.follows else sink.act(incident)
            await asyncio.wait_for(work, sink.time_limit)
        except Exception as error:
            incident.job.warn(f"the sink {type(sink).__name__} failed: {error!r}")

    await asyncio.gather(*map(run, sinks))
    incident.handled.set()
