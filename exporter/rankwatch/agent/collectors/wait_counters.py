"""torch's wait counters."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.collectors import Sample
from rankwatch.agent.sampler import WAIT_COUNTERS
from rankwatch.agent.view import WorkerView

MOST_COUNTERS = 20


def collect(worker: WorkerView) -> Iterator[Sample]:
    """Past the cap, active counters come first, and then those that changed last."""
    recent_first = reversed(list(worker.wait_counters.items()))
    ranked = sorted(recent_first, key=lambda item: not item[1].active_count)
    if len(ranked) > MOST_COUNTERS:
        yield catalogue.COLLECTOR_DROPPED, (WAIT_COUNTERS,), len(ranked) - MOST_COUNTERS
    for name, counter in ranked[:MOST_COUNTERS]:
        yield catalogue.WAIT_ACTIVE, (name,), counter.active_count
        yield catalogue.WAIT_CALLS, (name,), counter.total_calls
        yield catalogue.WAIT_SECONDS, (name,), counter.total_time_us / 1e6
        yield catalogue.WAIT_MAX, (name,), counter.max_time_us / 1e6
