"""Everything that can be asked of each rank of a job."""

from __future__ import annotations

from typing import Any

import msgspec

from rankwatch.agent import snapshots, stacks, traces
from rankwatch.agent.channels import Unavailable
from rankwatch.agent.gather import Question
from rankwatch.agent.sampler import WAIT_COUNTERS as _COUNTERS_SOURCE
from rankwatch.agent.worker import Worker
from rankwatch.catalogue import Reason, State
from rankwatch.records.replies import Stacks, WaitCounter
from rankwatch.records.snapshot import Snapshot


class Health(msgspec.Struct, frozen=True):
    run: str
    rank: int
    host: str
    state: State
    healthy: bool
    reason: Reason | None
    detail: str | None


def health_of(worker: Worker) -> Health:
    view = worker.view()
    found = view.condition
    return Health(
        view.run,
        view.rank,
        view.host,
        found.state,
        found.is_healthy,
        found.reason,
        found.detail or None,
    )


async def _health(worker: Worker) -> Health:
    return health_of(worker)


async def _wait_counters(worker: Worker) -> dict[str, WaitCounter]:
    worker.require_running()
    reading = worker.sampler.readings().get(_COUNTERS_SOURCE)
    if reading is None:
        raise Unavailable("it has not loaded torch yet")
    if not reading.supported:
        raise Unavailable("this torch does not publish its wait counters; that came in 2.10")
    return await worker.sampler.read_wait_counters()


HEALTH = Question("health", Health, _health)
WAIT_COUNTERS = Question("wait-counters", dict[str, WaitCounter], _wait_counters)
STACKS = Question("stacks", Stacks, stacks.take)
TRACE = Question("trace", bytes, traces.take_packed)
GLANCE = Question("glance", Snapshot, snapshots.glance)
SNAPSHOT = Question("snapshot", Snapshot, snapshots.with_stack)
THOROUGH_SNAPSHOT = Question("thorough-snapshot", Snapshot, snapshots.thorough)

BY_NAME: dict[str, Question[Any]] = {
    found.name: found for found in list(globals().values()) if isinstance(found, Question)
}
