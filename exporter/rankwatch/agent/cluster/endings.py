"""Telling the job's other agents how this host's workers ended, since this agent may soon leave."""

import asyncio
from collections.abc import Sequence

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.workers.worker import Worker
from rankwatch.records.snapshot import Snapshot

_PEERS_TOLD = 3


class EndingReports:
    """For one attempt of a job. A restart begins with new ones."""

    def __init__(self, job: JobClient) -> None:
        self.received: dict[int, Snapshot] = {}
        self.is_cancelled = False
        self._job = job
        self._sent: set[tuple[Worker, bool]] = set()

    def unsent(self) -> list[Worker]:
        """A cancellation is reported at once, and any other ending once all workers have ended."""
        workers = self._job.workers.values() if self._job.roster.others else ()
        all_ended = all(worker.has_ended for worker in workers)
        due = (worker for worker in workers if all_ended or worker.is_cancelled)
        return [worker for worker in due if (worker, worker.is_cancelled) not in self._sent]

    async def send(self) -> None:
        job = self._job
        for worker in job.workers.values():
            if worker.has_ended and worker.launcher:
                worker.launcher.poll()  # it may have been signalled only milliseconds earlier
        if ready := [worker for worker in self.unsent() if not worker.failure_is_settling]:
            sent = [(worker, worker.is_cancelled) for worker in ready]
            ended = [worker.snapshot() for worker in ready]
            calls = (job.call(p, "ended", ended, bool) for p in job.roster.others[:_PEERS_TOLD])
            await asyncio.gather(*calls, return_exceptions=True)
            self._sent.update(sent)

    def receive(self, ended: Sequence[Snapshot]) -> None:
        self.received |= {snapshot.rank: snapshot for snapshot in ended}
        if any(snapshot.end and snapshot.end.cancelled for snapshot in ended):
            self.note_cancellation()

    def note_cancellation(self) -> None:
        """A stop that was signalled on one host explains the lost connections on the others."""
        self.is_cancelled = True
        for worker in self._job.workers.values():
            worker.note_cancellation()
