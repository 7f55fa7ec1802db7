"""Telling a pod's eviction from the deletion of its job.

A pod gets the same signal for both, and only the API server knows which it is. But a deletion
reaches the pods one right after another, while a controller takes a second or more to answer an
eviction. So each agent reports when its pod was told to stop, and the job's first agents look for
pods that were told ahead of the rest.
"""

import asyncio
import math
import time
from collections import Counter

import msgspec

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.cluster.roster import Peer

_JUDGES = 3
# A report that is slow to arrive makes its stop seem later, so the quickest of a few counts.
_REPEATS = 4
_GAP = 0.6
_REPORTED_WITHIN = 1.5
_SHOWN_FOR = 120.0


class StopReport(msgspec.Struct, frozen=True):
    """It gives an age, since the hosts' clocks differ."""

    agent: str
    seconds_ago: float


class Evictions:
    def __init__(self, job: JobClient) -> None:
        self.found_at = -math.inf
        self._job = job
        self._evicted: dict[Peer, float] = {}
        self._reports: dict[Peer, float] = {}
        self._heard_at = -math.inf
        self._sent: Counter[float] = Counter()

    @property
    def recent(self) -> list[Peer]:
        return [pod for pod, at in self._evicted.items() if self._job.clock() - at < _SHOWN_FOR]

    @property
    def is_busy(self) -> bool:
        own = self._own_stop()
        return bool(self._reports) or (own is not None and self._sent[own] < _REPEATS)

    def receive(self, report: StopReport) -> None:
        """An agent further down the roster does not hear from everyone, and so cannot judge."""
        roster = self._job.roster
        pod = next((peer for peer in roster.others if peer.id == report.agent), None)
        if pod and len(roster.predecessors) < _JUDGES:
            self._heard_at = time.monotonic()
            at = self._heard_at - report.seconds_ago
            self._reports[pod] = min(at, self._reports.get(pod, at))

    async def step(self) -> None:
        job, own = self._job, self._own_stop()
        if own is not None and self._sent[own] < _REPEATS:
            report = StopReport(job.roster.own_id, time.monotonic() - own)
            calls = (job.call(p, "stopping", report, bool) for p in job.roster.others[:_JUDGES])
            await asyncio.gather(*calls, return_exceptions=True)
            self._sent[own] += 1
        elif self._reports and time.monotonic() - self._heard_at > _REPORTED_WITHIN:
            self._judge(own)

    def _judge(self, own: float | None) -> None:
        """Of the first pods that were told with no gap between them."""
        job, together = self._job, []
        first = last = min(self._reports.values())
        for pod, at in sorted(self._reports.items(), key=lambda report: report[1]):
            if at - last < _GAP:
                together.append(pod)
                last = at
        for pod in together:
            del self._reports[pod]
        was_spared = own is None or own - last >= _GAP
        # Once a pod has failed or finished, its controller stops the others but not that one.
        outcomes = (worker.outcome for worker in job.workers.values())
        was_running = all(not end or end.ending().at > first - _GAP for end in outcomes)
        if was_spared and was_running and 2 * len(together) <= len(job.roster.everyone):
            self.found_at = now = job.clock()
            self._evicted = {pod: self._evicted[pod] for pod in self.recent}
            self._evicted |= dict.fromkeys(together, now)
            for pod in together:
                job.notify("info", f"the pod of {pod.hostname} was evicted or deleted")

    def _own_stop(self) -> float | None:
        workers = self._job.workers.values() if self._job.roster.own_pod_ip else ()
        return min(filter(None, (worker.stop_requested_at for worker in workers)), default=None)
