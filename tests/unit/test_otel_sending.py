"""Made-up metrics and incidents, sent by the SDK's exporters and decoded at the other end."""

import asyncio
import contextlib
import os
import time
from unittest import mock

import msgspec
import pytest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from rankwatch import catalogue
from rankwatch.agent.sinks.otlp.exporter import Exporter
from rankwatch.agent.sinks.otlp.incident_trace import IncidentTrace, Waiter, waiters
from rankwatch.agent.sinks.otlp.sender import Sender
from rankwatch.agent.sinks.otlp.trace_queue import MAX_TRACES, MAX_WAITERS, TraceQueue
from rankwatch.catalogue import State
from rankwatch.diagnosis.engine import diagnose
from rankwatch.diagnosis.verdict import Status, Verdict
from rankwatch.options import Address
from rankwatch.records.snapshot import Call, Pending, Snapshot, Track
from tests.harness.collector import Collector, GrpcCollector, applied, attributes
from tests.harness.waiting import until
from tests.unit.test_engine import op, rank, waiting

LISTEN = Address("127.0.0.1", 29310)


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def collector():
    with contextlib.closing(Collector()) as opened:
        yield opened


def destination(signal, env):
    return applied({"OTEL_EXPORTER_OTLP_TIMEOUT": "20000", **env}).destinations[signal]


def families(kind, name, **values):
    """One series for each ``run_rank=value``."""
    family = kind(name, "Help.", labels=["run", "rank"])
    for series, value in values.items():
        family.add_metric(series.split("_"), value)
    return [family]


def incident(snapshots=(), name="one", trigger="stuck", only=None):
    verdict = diagnose(snapshots)
    found = list(waiters(verdict, snapshots, only))
    return IncidentTrace(name, "llm", trigger, None, time.time_ns(), verdict, found)


def deliver(env, *incidents):
    """Queues them all before the first request, and returns how many were dropped."""

    async def main():
        queue = TraceQueue(time.monotonic)
        sender = Sender(destination("traces", env), LISTEN, time.time)
        dropped = sum(map(queue.add, incidents))
        sending = asyncio.create_task(queue.keep_sending(sender))
        await asyncio.to_thread(until, lambda: not queue)
        sending.cancel()
        return dropped

    return asyncio.run(main())


def test_every_metric_keeps_its_name_when_a_backend_adds_suffixes(collector):
    kinds = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily}
    numbers = [metric for metric in catalogue.METRICS if metric.kind in kinds]
    everything = [families(kinds[metric.kind], metric.name, a_0=1)[0] for metric in numbers]
    Exporter(destination("metrics", collector.env), LISTEN).send_metrics(everything, 1)
    sent = collector.pushes()[0].metrics
    assert sent.keys() == {metric.name for metric in numbers}
    for name, metric in sent.items():
        unit = {"": "", "s": "_seconds", "By": "_bytes"}[metric.unit]
        assert name.endswith(unit + "_total" * metric.sum.is_monotonic)
    assert sent[catalogue.WAIT_SECONDS.name].unit == "s"
    assert sent[catalogue.BYTES.name].unit == "By"


def test_the_durations_are_a_histogram(collector):
    family = HistogramMetricFamily(catalogue.DURATION.name, "Help.", labels=["run", "op"])
    family.add_metric(["a", "all_reduce"], [("0.1", 2), ("1.0", 2), ("3.0", 5), ("+Inf", 6)], 11.5)
    family.add_metric(["a", "send"], [("0.1", 1), ("1.0", 1), ("3.0", 1), ("+Inf", 1)], 0.01)
    Exporter(destination("metrics", collector.env), LISTEN).send_metrics([family], 1)
    metric = collector.pushes()[0].metrics[catalogue.DURATION.name]
    first, second = metric.histogram.data_points
    assert (metric.unit, attributes(first)) == ("s", {"run": "a", "op": "all_reduce"})
    assert (first.explicit_bounds, first.bucket_counts) == ([0.1, 1, 3], [2, 0, 3, 1])
    assert (first.count, first.sum, second.count, first.HasField("min")) == (6, 11.5, 1, False)


def test_a_counter_that_falls_or_is_new_has_a_new_start(collector):
    exporter = Exporter(destination("metrics", collector.env), LISTEN)
    for at, values in [(10, {"a_0": 5}), (20, {"a_0": 7}), (30, {"a_0": 8}), (40, {"a_0": 1})]:
        more = {"a_1": 1} if at >= 30 else {}
        exporter.send_metrics(families(CounterMetricFamily, "steps", **values, **more), at)
    starts = [[p.start_time_unix_nano for p in s.points("steps_total")] for s in collector.pushes()]
    assert starts == [[10], [10], [10, 20], [30, 20]]


def test_a_gone_series_is_flagged_until_that_is_accepted_unless_its_job_has_left(collector):
    exporter = Exporter(destination("metrics", collector.env), LISTEN)
    exporter.send_metrics(families(GaugeMetricFamily, "paused", a_0=1, a_1=1, b_0=1), 1)
    for status in (400, 400, 200, 200):
        collector.status["metrics"] = status
        exporter.send_metrics(families(GaugeMetricFamily, "paused", a_0=1), 2)
    gone = [[attributes(p) for p in s.points("paused", gone=True)] for s in collector.pushes()]
    assert gone == [[], [{"run": "a", "rank": "1"}], []]
    assert [len(push.points("paused")) for push in collector.pushes()] == [3, 1, 1]


@pytest.mark.parametrize(
    ("status", "fix"),
    [(401, "OTEL_EXPORTER_OTLP_HEADERS"), (404, "OTEL_TRACES_EXPORTER to none"), (302, "")],
)
def test_a_refusal_is_explained_and_not_tried_again(collector, status, fix):
    collector.status["traces"] = status
    failure = Exporter(destination("traces", collector.env), LISTEN).send_spans(incident(), 0, 1)
    assert (failure.reason, fix in failure.fix) == (f"HTTP status {status}", True)
    deliver(collector.env, incident())
    assert collector.arrivals == ["traces"] * 2


def test_every_refusal_over_grpc_is_explained():
    with contextlib.closing(GrpcCollector(["metrics"])) as collector:
        exporter = Exporter(destination("traces", collector.env), LISTEN)
        failures = [exporter.send_spans(incident(), 0, 1) for _ in range(3)]
    assert {(f.reason, f.is_final) for f in failures} == {("gRPC status UNIMPLEMENTED", True)}


@pytest.mark.parametrize(
    ("kind", "compression"),
    [
        *((Collector, compression) for compression in ("none", "gzip", "deflate")),
        *((GrpcCollector, compression) for compression in ("none", "gzip")),
    ],
)
def test_the_flag_of_a_gone_series_arrives_over_every_transport(kind, compression):
    with contextlib.closing(kind()) as collector:
        env = {**collector.env, "OTEL_EXPORTER_OTLP_COMPRESSION": compression}
        exporter = Exporter(destination("metrics", env), LISTEN)
        exporter.send_metrics(families(GaugeMetricFamily, "paused", a_0=1, a_1=1), 1)
        exporter.send_metrics(families(GaugeMetricFamily, "paused", a_0=1), 2)
    (gone,) = collector.pushes()[1].points("paused", gone=True)
    assert (attributes(gone), gone.as_double) == ({"run": "a", "rank": "1"}, 0)


@pytest.fixture(params=[Collector, GrpcCollector])
def either(request):
    with contextlib.closing(request.param()) as opened:
        yield opened


def opened_sender(signal, env, clock=time.monotonic):
    sender = Sender(destination(signal, env), LISTEN, clock)
    asyncio.run(sender.open())
    return sender


def push(sender, **values):
    gauges = families(GaugeMetricFamily, "paused", **values)
    asyncio.run(sender.send(lambda exporter: exporter.send_metrics(gauges, 1)))
    return list(sender.warnings.values())


def test_rejected_points_are_one_warning_with_the_reason_while_that_lasts(either):
    now = 100.0
    sender = opened_sender("metrics", either.env, lambda: now)
    for either.rejects in (3, 7):
        either.reason = f"{either.rejects} samples are too old"
        (warning,) = push(sender, a_0=1)
    assert "it rejects some data points: '7 samples are too old'" in warning
    assert sender.is_worth_waiting(98), "it is not failing"
    either.rejects, either.reason = 0, "this version is deprecated"
    assert push(sender, a_0=1) == [warning]
    now += 60
    assert push(sender, a_0=1) == []


def test_a_gone_series_is_not_flagged_again_after_a_partial_success(either):
    sender, either.rejects = opened_sender("metrics", either.env), 1
    for values in ({"a_0": 1, "a_1": 1}, {"a_0": 1}, {"a_0": 1}):
        push(sender, **values)
    assert [len(sent.points("paused", gone=True)) for sent in either.pushes()] == [0, 1, 0]


def test_rejected_spans_are_explained_and_the_rest_of_the_trace_is_sent_once(either):
    either.rejects, either.reason = 1, "a span is too large"
    failure = Exporter(destination("traces", either.env), LISTEN).send_spans(incident(), 0, 1)
    assert (failure.reason, failure.answer) == ("it rejects some spans", either.reason)
    verdict, many = Verdict(status=Status.STUCK, summary=""), list(map(Waiter, range(1200)))
    deliver(either.env, IncidentTrace("two", "llm", "stuck", None, 0, verdict, many))
    assert len(either.traces()[1].waits) == 1200


def test_a_refusal_is_quoted_on_one_short_line_and_without_secrets(either):
    either.refuse()
    either.reason = "no tenant\nhas \x1b[31m open!sesame or abracadabra " + "x" * 1000
    env = {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Key%20open%21sesame"}
    env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"{either.url}?tenant=abracadabra"
    (warning,) = push(opened_sender("metrics", either.env | env), a_0=1)
    assert r"'no tenant has \x1b[31m <hidden> or <hidden> xxx" in warning
    assert len(warning) < 600


def test_tls_to_a_plain_port_is_explained(collector):
    url = collector.url.replace("http", "https")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_TIMEOUT": "700"}
    exporter = Exporter(destination("metrics", env), LISTEN)
    failure = until(lambda: (found := exporter.send_metrics([], 1)).fix and found)
    assert failure.reason.startswith("TLS failed")


def test_each_of_ten_thousand_waiting_ranks_has_its_span(collector):
    size, pending = 10_001, (Pending(7, Call("all_reduce"), 0),)

    def snapshot(number, **track):
        tracks = {"0": Track("default_pg", "nccl", ((0, size, 1),), **track)}
        return Snapshot(number, tracks, state=State.STUCK, waited_seconds=60 + 60 * number / size)

    others = [snapshot(number, entered=7, pending=pending) for number in range(1, size)]
    assert deliver(collector.env, incident([snapshot(0, entered=6), *others])) == 0
    (trace,) = collector.traces()
    assert trace.waits.keys() == set(range(1, size))
    assert trace.about["rankwatch.incident.waiting_ranks"] == 10_000
    assert attributes(trace.waits[10_000])["rankwatch.waited_seconds"] == pytest.approx(120, 1e-3)
    # By default, a gRPC server takes messages of up to 4 MiB.
    assert max(request.message.ByteSize() for request in collector.requests) < 1 << 20


def test_the_culprits_of_a_deadlock_wait_too(collector):
    live = {"state": State.STUCK, "waited_seconds": 120}
    snapshots = [rank(number, op("all_reduce", 1), waiting(), **live) for number in (0, 1, 2)]
    snapshots.append(rank(3, op("all_reduce", 1), waiting("broadcast", 1, group="1"), **live))
    deliver(collector.env, incident(snapshots))
    (trace,) = collector.traces()
    assert trace.about["rankwatch.verdict.culprits"] == "1,3"
    assert [attributes(event)["rankwatch.culprit.rank"] for event in trace.root.events] == [1, 3]
    seconds = {r: attributes(span)["rankwatch.waited_seconds"] for r, span in trace.waits.items()}
    assert seconds == {0: 120, 1: 120, 2: 120, 3: 120}
    (only,) = incident(snapshots, only={3}).waiters
    assert (only.rank, only.group, only.op, only.waited_seconds) == (3, "1", "broadcast", 120)


def test_a_rendezvous_is_a_wait():
    early = Snapshot(
        0, state=State.INITIALIZING, joined=False, in_rendezvous=True, waited_seconds=90
    )
    late = msgspec.structs.replace(early, rank=1, in_rendezvous=False)
    (found,) = incident([early, late]).waiters
    assert (found.rank, found.op, found.waited_seconds) == (0, "init_process_group", 90)


def test_a_full_queue_drops_periodic_incidents_and_then_the_oldest(collector):
    hangs = [incident(name=f"hang-{number}") for number in range(MAX_TRACES + 1)]
    assert deliver(collector.env, *hangs, incident(trigger="periodic")) == 2
    sent = {trace.about["rankwatch.incident.id"] for trace in collector.traces()}
    assert sent == {hang.id for hang in hangs[1:]}


def test_a_few_large_incidents_also_fill_the_queue():
    queue, verdict = TraceQueue(time.monotonic), Verdict(status=Status.STUCK, summary="")

    def add(size):
        many = [Waiter(0)] * size
        return queue.add(IncidentTrace("one", "llm", "stuck", None, 0, verdict, many))

    sizes = [MAX_WAITERS // 2] * 3 + [2 * MAX_WAITERS]
    assert ([add(size) for size in sizes], len(queue)) == ([0, 0, 1, 2], 1)


def test_a_job_that_ends_waits_for_a_collector_only_while_it_makes_progress(collector):
    now = 100.0
    sender = Sender(destination("metrics", collector.env), LISTEN, lambda: now)

    async def accept():
        await sender.open()
        await sender.send(lambda exporter: exporter.send_metrics([], 1))

    now = 102.9
    assert (sender.is_worth_waiting(100), sender.warnings) == (True, {})
    asyncio.run(accept())
    now = 105.0
    assert sender.is_worth_waiting(100)
    now = 106.0
    assert not sender.is_worth_waiting(100)
    assert "has not taken the job's last state" in sender.warnings[collector.url]
    assert (sender.is_worth_waiting(105.5), sender.is_worth_waiting(104.5)) == (True, False)
    now = 110.0
    asyncio.run(accept())
    assert not sender.is_worth_waiting(100)
