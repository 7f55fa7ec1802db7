"""torch's wait counters."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.agent.workers.sampler import WAIT_COUNTERS
from rankwatch.agent.workers.view import WorkerView

_FEWEST, _MOST = 8, 20
_SERIES_EACH = 4


def collect(worker: WorkerView, room: int) -> Iterator[Sample]:
    """Past the cap, active counters come first, and then those that changed last."""
    counters = worker.wait_counters
    recent_first = reversed(list(counters))
    ranked = sorted(recent_first, key=lambda name: not counters[name].active_count)
    most = min(max((room - 1) // _SERIES_EACH, _FEWEST), _MOST)
    names = worker.counter_ration.admit(ranked, most)
    if len(names) < len(counters):
        yield catalogue.COLLECTOR_DROPPED, (WAIT_COUNTERS,), len(counters) - len(names)
    for name in names:
        counter = counters[name]
        yield catalogue.WAIT_ACTIVE, (name,), counter.active_count
        yield catalogue.WAIT_CALLS, (name,), counter.total_calls
        yield catalogue.WAIT_SECONDS, (name,), counter.total_time_us / 1e6
        yield catalogue.WAIT_MAX, (name,), counter.max_time_us / 1e6
