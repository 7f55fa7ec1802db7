"""The waits of a page's workers, summed up by group. These labels start with ``run``.

The rules could work them out from the workers' series, but would read eight for every rank to find
the few that wait.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.agent.recorders.activity import Activity
from rankwatch.agent.workers.view import GroupView, WorkerView


def collect(workers: Sequence[WorkerView]) -> Iterator[Sample]:
    found: dict[tuple[str, str], list[tuple[Activity, WorkerView, GroupView]]] = defaultdict(list)
    for worker in workers:
        for view in worker.exported_groups:
            if view.activity and view.activity.oldest > catalogue.WAITING_AFTER:
                found[worker.run, view.group.name].append((view.activity, worker, view))
    for labels, waits in found.items():
        yield catalogue.HOST_IN_FLIGHT, labels, sum(wait.in_flight for wait, _, _ in waits)
        yield catalogue.HOST_OLDEST, labels, max(wait.oldest for wait, _, _ in waits)
        stalls = [wait.stalled(worker.last_progress) for wait, worker, _ in waits]
        yield catalogue.HOST_STALLED, labels, max(stalls)
        if left := [
            (view.timeout - wait.oldest, wait.backend or view.backend)
            for wait, _, view in waits
            if view.timeout
        ]:
            seconds, backend = min(left)
            yield catalogue.HOST_TIME_LEFT, (*labels, backend), seconds
