"""The ``/metrics`` page, built afresh from views at each scrape."""

from __future__ import annotations

import itertools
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
from rankwatch.agent.collectors import (
    Collector,
    collectives,
    pace,
    progress,
    readings,
    state,
    verdict,
    wait_counters,
)
from rankwatch.agent.job.following import Following
from rankwatch.agent.view import WorkerView

_COLLECTORS: tuple[Collector, ...] = (
    state.collect,
    progress.collect,
    collectives.collect,
    pace.collect,
    wait_counters.collect,
    readings.collect,
)
_agent_process = ProcessCollector(registry=None)


class Page:
    """A prometheus-client collector for some of this host's workers."""

    def __init__(self, workers: Sequence[WorkerView], jobs: Mapping[str, Following]) -> None:
        self._workers = workers
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for metric in catalogue.METRICS:
            family = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
            families[metric.name] = family(metric.name, metric.help, labels=metric.labels)
        for metric, labels, value in self._samples():
            families[metric.name].add_metric(labels, value)
        yield from (family for family in families.values() if family.samples)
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

    def _samples(self) -> Iterator[tuple[catalogue.Metric, tuple[str, ...], float]]:
        for worker in self._workers:
            identity = (worker.run, str(worker.rank))
            for collect in _COLLECTORS:
                try:
                    for metric, labels, value in collect(worker):
                        yield metric, identity + labels, value
                except Exception as error:  # one collector's fault must not cost the scrape
                    logs.warn_once(f"{collect.__module__}: {error!r}", worker.run, worker.rank)
        for run, found in self._jobs.items():
            if found.watch.exported:
                yield from verdict.collect(run, found.watch.exported)
            for trigger, count in found.incidents.counts.items():
                yield catalogue.INCIDENTS, (run, trigger), count
        yield from self._thresholds()
        yield catalogue.LIVE_WORKERS, (), sum(not worker.has_ended for worker in self._workers)
        yield catalogue.BUILD_INFO, (rankwatch.__version__,), 1

    def _thresholds(self) -> Iterator[tuple[catalogue.Metric, tuple[str, ...], float]]:
        # A worker that has no group yet, or no longer, does not know the default group's timeout.
        informed_last = sorted(self._workers, key=lambda worker: bool(worker.groups))
        of_run = {worker.run: worker.stuck_after for worker in informed_last}
        of_group = {
            (worker.run, view.group.name): view.stuck_after
            for worker in self._workers
            for view in collectives.exported(worker)
            if view.stuck_after != of_run[worker.run]
        }
        yield from ((catalogue.STUCK_AFTER, (run,), value) for run, value in of_run.items())
        yield from ((catalogue.GROUP_STUCK_AFTER, key, value) for key, value in of_group.items())
