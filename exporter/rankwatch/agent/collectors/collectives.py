"""Process groups, and what is in flight in each."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.collectors import Sample
from rankwatch.agent.sampler import COLLECTIVES
from rankwatch.agent.view import GroupView, WorkerView

MOST_GROUPS = 32


def exported(worker: WorkerView) -> list[GroupView]:
    """Past the cap, those that have waited longest come first, and then the oldest groups."""
    ranked = sorted(worker.groups, key=lambda view: -view.activity.oldest if view.activity else 0)
    return ranked[:MOST_GROUPS]


def collect(worker: WorkerView) -> Iterator[Sample]:
    if worker.last_progress is not None:
        yield catalogue.LAST_PROGRESS, (), worker.last_progress
    if len(worker.groups) > MOST_GROUPS:
        yield catalogue.COLLECTOR_DROPPED, (COLLECTIVES,), len(worker.groups) - MOST_GROUPS
    for view in exported(worker):
        group, activity = view.group, view.activity
        backends = ",".join(sorted(backend.name for backend in group.backends))
        yield catalogue.GROUP_INFO, (group.name, group.desc, backends, str(group.size)), 1
        if timeout := (activity and activity.timeout) or group.timeout:
            yield catalogue.TIMEOUT, (group.name,), timeout
        if activity:
            yield catalogue.IN_FLIGHT, (group.name,), activity.in_flight
            yield catalogue.OLDEST, (group.name,), activity.oldest
            if activity.completed is not None:
                yield catalogue.COMPLETED, (group.name,), activity.completed
