"""Converts the metric families of ``/metrics`` to the SDK's data points.

The SDK's instruments are not used, because they cannot take a histogram that is already counted,
and would remember the series of every rank that ever existed.
"""

import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client.core import Metric as Family
from prometheus_client.core import Sample

_Labels = tuple[tuple[str, str], ...]
_Series = tuple[str, _Labels]

_CUMULATIVE = sdk.AggregationTemporality.CUMULATIVE
# Only units that end a name are declared: backends append any other to it, and "_ratio" for 1.
_UNITS = {"seconds": "s", "bytes": "By"}
# The rules tell jobs of the same name apart by these labels, which a scrape gets from its target.
_PROMOTED = {"namespace": "k8s.namespace.name", "cluster": "k8s.cluster.name"}
# The NaN by which Prometheus marks a series as gone.
_STALE_NAN: float = struct.unpack(">d", bytes.fromhex("7ff0000000000002"))[0]


class Converter:
    """Remembers enough of the previous push to tell which series have restarted or gone."""

    def __init__(self, resource: Resource, scope: InstrumentationScope) -> None:
        self._resource = resource
        self._scope = scope
        known = resource.attributes
        promoted = {label: known.get(label) or known.get(name) for label, name in _PROMOTED.items()}
        self._common = {label: str(value) for label, value in promoted.items() if value}
        self._at = self._before = 0
        self._totals: dict[_Series, tuple[int, float]] = {}
        self._earlier_totals: dict[_Series, tuple[int, float]] = {}
        self._offered: set[_Series] = set()
        self._accepted: set[_Series] = set()
        self._help: dict[str, str] = {}

    def convert(self, families: Sequence[Family], at_ns: int) -> sdk.MetricsData:
        self._before, self._at = min(self._at or at_ns, at_ns), at_ns
        self._earlier_totals, self._totals = self._totals, {}
        self._help |= {family.name: family.documentation for family in families}
        metrics = list(self._gauges([family for family in families if family.type == "gauge"]))
        for family in families:
            if family.type == "counter":
                metrics.append(self._sum(family))
            elif family.type == "histogram":
                metrics.append(self._histogram(family))
        scoped = sdk.ScopeMetrics(self._scope, metrics, "")
        return sdk.MetricsData([sdk.ResourceMetrics(self._resource, [scoped], "")])

    def note_accepted(self) -> None:
        self._accepted = self._offered

    def _gauges(self, families: Iterable[Family]) -> Iterator[sdk.Metric]:
        """Adds a last point for each series that has gone, until the collector has accepted it.

        A backend would otherwise show the series for minutes, so a former culprit would still page
        and a finished pause would still suppress alerts. The series of a job that has left are not
        ended, because the rules may not have seen its last state yet.
        """
        values = {(f.name, _key(s.labels)): float(s.value) for f in families for s in f.samples}
        runs = {dict(labels).get("run") for _, labels in values}
        missing = (self._accepted | self._offered) - values.keys()
        gone = [series for series in sorted(missing) if dict(series[1]).get("run") in runs]
        self._offered = set(values)
        points = defaultdict(list)
        for (name, labels), value in (values | dict.fromkeys(gone, _STALE_NAN)).items():
            points[name].append(sdk.NumberDataPoint(self._attributes(labels), 0, self._at, value))
        for name, found in points.items():
            yield sdk.Metric(name, self._help[name], _unit(name), sdk.Gauge(found))

    def _sum(self, family: Family) -> sdk.Metric:
        points = []
        for sample in family.samples:
            labels, value = _key(sample.labels), float(sample.value)
            start = self._start((family.name, labels), value)
            points.append(sdk.NumberDataPoint(self._attributes(labels), start, self._at, value))
        data = sdk.Sum(points, _CUMULATIVE, is_monotonic=True)
        # With the suffix, the name is right whether or not a backend is set to add suffixes.
        return sdk.Metric(f"{family.name}_total", family.documentation, _unit(family.name), data)

    def _histogram(self, family: Family) -> sdk.Metric:
        series: dict[_Labels, list[Sample]] = defaultdict(list)
        for sample in family.samples:
            series[_key({**sample.labels, "le": ""})].append(sample)
        points = []
        for labels, samples in series.items():
            buckets = {float(s.labels["le"]): int(s.value) for s in samples if "le" in s.labels}
            count = buckets[math.inf]
            point = sdk.HistogramDataPoint(
                self._attributes(labels),
                self._start((family.name, labels), count),
                self._at,
                count=count,
                sum=next(s.value for s in samples if s.name == f"{family.name}_sum"),
                bucket_counts=[b - a for a, b in itertools.pairwise([0, *buckets.values()])],
                explicit_bounds=list(buckets)[:-1],
                min=None,
                max=None,
            )
            points.append(point)
        data = sdk.Histogram(points, _CUMULATIVE)
        return sdk.Metric(family.name, family.documentation, _unit(family.name), data)

    def _start(self, series: _Series, total: float) -> int:
        """The start time of a total. One that is new, or has fallen, began at the previous push."""
        start, earlier = self._earlier_totals.get(series, (self._before, total))
        self._totals[series] = start if total >= earlier else self._before, total
        return self._totals[series][0]

    def _attributes(self, labels: _Labels) -> dict[str, str]:
        return {**self._common, **dict(labels)}


def flag_gone_series(request: ExportMetricsServiceRequest) -> None:
    """Sets OTLP's flag for "no recorded value", for which the SDK's data points have no field."""
    for metric in request.resource_metrics[0].scope_metrics[0].metrics:
        for point in metric.gauge.data_points:
            if math.isnan(point.as_double):
                point.flags, point.as_double = DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK, 0.0


def _key(labels: Mapping[str, str]) -> _Labels:
    """Drops empty labels, which Prometheus treats as absent."""
    return tuple((name, value) for name, value in labels.items() if value)


def _unit(name: str) -> str:
    return _UNITS.get(name.rpartition("_")[2], "")
