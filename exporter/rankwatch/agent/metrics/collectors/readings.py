"""How reading each source went, so that missing data is told apart from good news."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.agent.workers.view import WorkerView


def collect(worker: WorkerView) -> Iterator[Sample]:
    for source, reading in sorted(worker.readings.items()):
        yield catalogue.COLLECTOR_SUPPORTED, (source,), reading.supported
        if reading.success is not None:
            yield catalogue.COLLECTOR_SUCCESS, (source,), reading.success
        if reading.duration is not None:
            yield catalogue.COLLECTOR_DURATION, (source,), reading.duration
