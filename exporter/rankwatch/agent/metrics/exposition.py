"""The families of ``/metrics``, built afresh from the workers' views at each scrape."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import core
from prometheus_client.process_collector import ProcessCollector

import rankwatch
from rankwatch import catalogue
from rankwatch.agent import logs
from rankwatch.agent.metrics import job_metrics, worker_metrics
from rankwatch.agent.workers.view import WorkerView
from rankwatch.catalogue import Sample

Collect = Callable[[], Iterable[Sample]]

# A rank with up to 8 groups stays within this, since the sources' extra samples give way.
_MAX_PER_RANK = 150
_agent_process = ProcessCollector(registry=None)


class Exposition:
    """A prometheus-client collector. ``others`` give the samples that belong to no worker."""

    def __init__(self, workers: Sequence[WorkerView], others: Iterable[Collect] = ()) -> None:
        self._workers = workers
        self._others = others

    def collect(self) -> Iterator[core.Metric]:
        found = defaultdict(list)
        for metric, labels, value in self._samples():
            found[metric].append((labels, value))
        for metric in filter(found.__contains__, catalogue.METRICS):
            kind = core.CounterMetricFamily if metric.kind == "counter" else core.GaugeMetricFamily
            family = kind(metric.name, metric.help, labels=metric.labels)
            for labels, value in found[metric]:
                family.add_metric(labels, value)
            yield family
        yield from self._durations()
        yield from _agent_process.collect()

    def _samples(self) -> Iterator[Sample]:
        for worker in self._workers:
            who, own = (worker.info.run, worker.info.rank), []
            for collect in worker_metrics.COLLECTORS:
                own += _guarded(functools.partial(collect, worker), *who)
            for source in worker.sources:
                own += _guarded(source.samples, *who)
            for source in worker.sources:
                room = _MAX_PER_RANK - len(own)
                own += _guarded(functools.partial(source.extra_samples, room), *who)
            identity = tuple(map(str, who))
            yield from [(metric, identity + labels, value) for metric, labels, value in own]
        for of_all in (job_metrics.waits, job_metrics.thresholds, job_metrics.live_workers):
            yield from of_all(self._workers)
        for other in self._others:
            yield from _guarded(other)
        yield catalogue.BUILD_INFO, (rankwatch.__version__,), 1

    def _durations(self) -> Iterator[core.Metric]:
        metric, bounds = catalogue.DURATION, [*map(str, catalogue.DURATION_BUCKETS), "+Inf"]
        family = core.HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        for labels, found in job_metrics.durations(self._workers).items():
            buckets = list(zip(bounds, itertools.accumulate(found.counts), strict=True))
            family.add_metric(labels, buckets, found.seconds)
        if family.samples:
            yield family


def _guarded(collect: Collect, run: str | None = None, rank: int | None = None) -> list[Sample]:
    try:
        return list(collect())
    except Exception as error:  # one collector's fault must not cost the whole scrape
        logs.warn_once(f"a collector failed: {error!r}", run, rank)
        return []
