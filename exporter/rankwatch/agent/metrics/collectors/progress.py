"""Steps, phases and the rendezvous."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.agent.workers.view import WorkerView


def collect(worker: WorkerView) -> Iterator[Sample]:
    if worker.rendezvous is not None:
        yield catalogue.RENDEZVOUS, (), worker.rendezvous
    if worker.steps is not None:
        yield catalogue.STEPS, (), worker.steps
    if worker.is_paused:
        yield catalogue.PAUSED, (), 1
    for labels, count in worker.expired.items():
        yield catalogue.EXPIRED, labels, count
    for phase in worker.phases:
        yield catalogue.PHASE, (phase.name, phase.source), 1
        if phase.remaining is not None:
            yield catalogue.PHASE_REMAINING, (phase.name, phase.source), phase.remaining
