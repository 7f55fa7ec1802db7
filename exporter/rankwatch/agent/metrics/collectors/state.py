"""Who a worker is, and how it is."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.agent.workers.view import WorkerView


def collect(worker: WorkerView) -> Iterator[Sample]:
    condition = worker.condition
    known = (worker.host, worker.local_rank, worker.torch_version, worker.attempt, worker.gpu_uuid)
    yield catalogue.WORKER_INFO, tuple("" if value is None else str(value) for value in known), 1
    yield catalogue.WORKER_HEALTHY, (), condition.is_healthy
    for state in catalogue.State:
        yield catalogue.WORKER_STATE, (state.value,), state is condition.state
    yield catalogue.CURRENT_STATE, (condition.state.value,), 1
    if condition.reason:
        yield catalogue.WORKER_UNHEALTHY, (condition.reason.value,), condition.seconds
