"""The sink of ``--on-stuck stop``, which ends a hung job so that its launcher restarts it."""

from rankwatch.agent import logs
from rankwatch.agent.cluster.stopping import is_asked_for
from rankwatch.agent.monitor.incident_trigger import Incident
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.sinks.base import Agent, Sink
from rankwatch.agent.sinks.stopping.decision import PAGING_TRIGGERS
from rankwatch.agent.sinks.stopping.watch import Watch


class JobStopper(Sink):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._watches = Tasks(logs.warn_once)

    async def act(self, incident: Incident) -> None:
        """The watch runs by itself, since it waits for the other sinks and may last for hours."""
        job = incident.job
        if incident.trigger in PAGING_TRIGGERS and any(map(is_asked_for, job.workers.values())):
            self._watches.start(Watch(self.agent, self.agent.jobs[job.run], incident).run())

    async def close(self) -> None:
        self._watches.cancel()
