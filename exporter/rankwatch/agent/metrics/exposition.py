"""The ``/metrics`` page, built afresh from views at each scrape."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.process_collector import ProcessCollector

import rankwatch
from rankwatch import catalogue
from rankwatch.agent import logs
from rankwatch.agent.metrics.collectors import (
    Collector,
    Sample,
    collectives,
    pace,
    progress,
    readings,
    state,
    verdict,
    wait_counters,
    waits,
)
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.workers.view import WorkerView

_COLLECTORS: tuple[Collector, ...] = (
    state.collect,
    progress.collect,
    collectives.collect,
    pace.collect,
    readings.collect,
)
# Wait counters give way, so that a rank with up to 8 groups stays within this.
_PER_RANK = 150
_agent_process = ProcessCollector(registry=None)


class Page:
    """A prometheus-client collector for some of this host's workers."""

    def __init__(self, workers: Sequence[WorkerView], jobs: Mapping[str, JobMonitor]) -> None:
        self._workers = workers
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        for metric, samples in self.by_metric():
            family = family_of(metric)
            for labels, value in samples:
                family.add_metric(labels, value)
            yield family
        yield from self.others()

    def by_metric(self) -> list[tuple[catalogue.Metric, list[tuple[tuple[str, ...], float]]]]:
        """The gauges and counters of the catalogue, in its order."""
        found = defaultdict(list)
        for metric, labels, value in self._samples():
            found[metric].append((labels, value))
        return [(metric, found[metric]) for metric in catalogue.METRICS if metric in found]

    def others(self) -> Iterator[Metric]:
        yield from self._durations()
        yield from _agent_process.collect()

    def _durations(self) -> Iterator[Metric]:
        metric, bounds = catalogue.DURATION, [*map(str, catalogue.DURATION_BUCKETS), "+Inf"]
        family = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        for labels, found in pace.durations(self._workers).items():
            buckets = list(zip(bounds, itertools.accumulate(found.counts), strict=True))
            family.add_metric(labels, buckets, found.seconds)
        if family.samples:
            yield family

    def _samples(self) -> Iterator[Sample]:
        for worker in self._workers:
            identity = (worker.run, str(worker.rank))
            samples: list[Sample] = []
            for collect in _COLLECTORS:
                _add(samples, collect(worker), worker)
            _add(samples, wait_counters.collect(worker, room=_PER_RANK - len(samples)), worker)
            yield from [(metric, identity + labels, value) for metric, labels, value in samples]
        yield from waits.collect(self._workers)
        for run, found in self._jobs.items():
            if found.watch.exported:
                yield from verdict.collect(run, found.watch.exported)
            for trigger, count in found.incidents.counts.items():
                yield catalogue.INCIDENTS, (run, trigger), count
        yield from self._thresholds()
        live: dict[str, int] = defaultdict(int)
        for worker in self._workers:
            live[worker.run] += not worker.has_ended
        yield from ((catalogue.RUN_LIVE_WORKERS, (run,), count) for run, count in live.items())
        yield catalogue.LIVE_WORKERS, (), sum(live.values())
        yield catalogue.BUILD_INFO, (rankwatch.__version__,), 1

    def _thresholds(self) -> Iterator[Sample]:
        # A worker that has no group yet, or no longer, does not know the default group's timeout.
        informed_last = sorted(self._workers, key=lambda worker: bool(worker.groups))
        of_run = {worker.run: worker.stuck_after for worker in informed_last}
        of_group = {
            (worker.run, view.group.name): view.stuck_after
            for worker in self._workers
            for view in worker.exported_groups
            if view.stuck_after != of_run[worker.run]
        }
        yield from ((catalogue.STUCK_AFTER, (run,), value) for run, value in of_run.items())
        yield from ((catalogue.GROUP_STUCK_AFTER, key, value) for key, value in of_group.items())


def family_of(metric: catalogue.Metric) -> CounterMetricFamily | GaugeMetricFamily:
    family = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    return family(metric.name, metric.help, labels=metric.labels)


def _add(samples: list[Sample], collected: Iterator[Sample], worker: WorkerView) -> None:
    try:
        samples += collected
    except Exception as error:  # one collector's fault must not cost the scrape
        logs.warn_once(f"a collector failed: {error!r}", worker.run, worker.rank)
