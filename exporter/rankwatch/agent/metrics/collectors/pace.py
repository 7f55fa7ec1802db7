"""What a worker gets done, and how long it waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.agent.recorders.op_totals import Histogram
from rankwatch.agent.workers.view import WorkerView


def collect(worker: WorkerView) -> Iterator[Sample]:
    if worker.step_pace:
        yield catalogue.STEP_SECONDS, (), worker.step_pace[0]
        yield catalogue.STEP_RATE, (), worker.step_pace[1]
    if worker.straggler_score is not None:
        yield catalogue.STRAGGLER_SCORE, (), worker.straggler_score
    for view in worker.exported_groups:
        if view.group.name in worker.waited_seconds:
            yield catalogue.WAITED, (view.group.name,), worker.waited_seconds[view.group.name]
    traffic = worker.traffic
    if traffic.missed is not None:
        yield catalogue.OPS_MISSED, (), traffic.missed
        for op, count in traffic.ops.items():
            yield catalogue.OPS, (op,), count
            yield catalogue.BYTES, (op,), traffic.bytes[op]


def durations(workers: Sequence[WorkerView]) -> dict[tuple[str, str], Histogram]:
    """By run and op, added up over the workers: a histogram for each would be 14 series an op."""
    totals: dict[tuple[str, str], Histogram] = defaultdict(Histogram)
    for worker in workers:
        for op, own in worker.traffic.durations.items():
            total = totals[worker.run, op]
            total.counts = [a + b for a, b in zip(total.counts, own.counts, strict=True)]
            total.seconds += own.seconds
    return totals
