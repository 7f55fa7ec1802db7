"""Process groups, and what is in flight in each."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.agent.workers.sampler import COLLECTIVES
from rankwatch.agent.workers.view import WorkerView


def collect(worker: WorkerView) -> Iterator[Sample]:
    if worker.last_progress is not None:
        yield catalogue.LAST_PROGRESS, (), worker.last_progress
    if dropped := len(worker.groups) - len(worker.exported_groups):
        yield catalogue.COLLECTOR_DROPPED, (COLLECTIVES,), dropped
    for view in worker.exported_groups:
        group, activity = view.group, view.activity
        yield catalogue.GROUP_INFO, (group.name, group.desc, view.backend, str(group.size)), 1
        if view.timeout:
            yield catalogue.TIMEOUT, (group.name,), view.timeout
        if activity:
            yield catalogue.IN_FLIGHT, (group.name,), activity.in_flight
            yield catalogue.OLDEST, (group.name,), activity.oldest
            if activity.completed is not None:
                yield catalogue.COMPLETED, (group.name,), activity.completed
