"""Real jobs and agents, pushing to a collector that decodes their protobuf."""

import contextlib
import functools
import os
import signal
import socket

import psutil
import pytest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from prometheus_client.parser import text_string_to_metric_families

import rankwatch
from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.client import Client
from tests.harness.collector import Collector, GrpcCollector, attributes
from tests.harness.incidents import read
from tests.harness.site import RANKWATCH, together
from tests.harness.waiting import becomes, until

SHORT_INTERVAL = {"OTEL_METRIC_EXPORT_INTERVAL": "300"}
SECRET = "hunter2-opensesame"


@pytest.fixture(autouse=True)
def no_inherited_settings(site):
    site.env = {name: value for name, value in site.env.items() if not name.startswith("OTEL_")}


@pytest.fixture
def collector():
    with contextlib.closing(Collector()) as opened:
        yield opened


def agent(site, env):
    started = site.start([*RANKWATCH, "agent"], env)
    until(site.is_up)
    return started


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def scraped_series(site):
    families = text_string_to_metric_families(site.metrics().text)
    return {
        (family.type, s.name, frozenset((k, v) for k, v in s.labels.items() if v))
        for family in families
        for s in family.samples
    }


def pushed_series(push, without):
    return {
        (
            "counter" if metric.sum.is_monotonic else metric.WhichOneof("data"),
            name,
            frozenset(attributes(point).items() - without.items()),
        )
        for name, metric in push.metrics.items()
        for point in push.points(name, **without)
    }


def test_a_job_from_its_start_through_a_hang_to_its_end(site, collector):
    needs.torch_at_least(2, 8)
    env = {
        **collector.env,
        **SHORT_INTERVAL,
        "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{SECRET}",
        "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "gzip",
        "OTEL_RESOURCE_ATTRIBUTES": "k8s.namespace.name=team-a,cluster=west",
        "OTEL_TRACES_SAMPLER": "always_off",
    }
    ranks = site.joined_puppets(3, "--run=llm", "--stuck-after=3s", env=env)
    together(ranks, "pair = dist.new_group([1, 2]); dist.barrier()")
    ranks[1].begin("dist.all_reduce(torch.ones(4), group=pair)")
    ranks[0].begin("dist.barrier()")

    becomes(lambda: collector.pushes() and collector.pushes()[-1].culprits(), {2: "absent"})
    promoted = {"namespace": "team-a", "cluster": "west"}
    until(lambda: pushed_series(collector.pushes()[-1], promoted) == scraped_series(site))
    push = collector.pushes()[-1]
    assert {
        "service.name": "rankwatch",
        "service.version": rankwatch.__version__,
        "service.instance.id": f"{socket.gethostname()}:{site.address.split(':')[1]}",
        "host.name": socket.gethostname(),
        "process.pid": site.agent_pid(),
        "k8s.namespace.name": "team-a",
        "telemetry.sdk.language": "python",
    }.items() <= push.resource.items()
    completed = push.metrics["torch_collectives_completed_total"].sum
    assert completed.aggregation_temporality == AGGREGATION_TEMPORALITY_CUMULATIVE
    (point,) = push.points("torch_collectives_completed_total", rank=2, group=0)
    scraped = site.metrics().value("torch_collectives_completed_total", rank=2, group=0)
    assert point.as_double == scraped > 0
    assert 0 < point.start_time_unix_nano < point.time_unix_nano

    (trace,) = until(collector.traces)
    (folder,) = until(site.saved)
    assert {
        "rankwatch.run": "llm",
        "rankwatch.incident.id": folder.name,
        "rankwatch.verdict.status": "stuck",
        "rankwatch.verdict.summary": read(folder, "verdict.json")["summary"],
        "rankwatch.culprit.rank": 2,
        "rankwatch.culprit.cause": "absent",
    }.items() <= trace.about.items()
    assert (trace.root.name, trace.root.status.code) == ("incident stuck", Status.STATUS_CODE_ERROR)
    waits = {rank: attributes(span) for rank, span in trace.waits.items()}
    shown = {r: [w[f"rankwatch.{k}"] for k in ("group", "op", "awaited")] for r, w in waits.items()}
    assert shown == {0: ["0", "barrier", "1-2"], 1: ["1", "all_reduce", "2"]}
    snapshots = read(folder, "snapshots.json")
    for rank, span in trace.waits.items():
        seconds = waits[rank]["rankwatch.waited_seconds"]
        (share,) = [found["waited"] for found in snapshots if found["rank"] == rank]
        assert seconds == pytest.approx(3 * share, abs=0.001)
        assert span.end_time_unix_nano - span.start_time_unix_nano == round(seconds * 1e9)
        assert span.end_time_unix_nano == trace.root.end_time_unix_nano
        assert span.start_time_unix_nano >= trace.root.start_time_unix_nano

    ranks[2].do("dist.all_reduce(torch.ones(4), group=pair)")
    ranks[1].finish()
    together(ranks[1:], "dist.barrier()")
    ranks[0].finish()
    until(lambda: {2: "absent"} in [push.culprits(gone=True) for push in collector.pushes()])
    until(lambda: "torch_job_culprit_info" not in collector.pushes()[-1].metrics)

    for rank in ranks:
        rank.close()
    until(lambda: set(collector.pushes()[-1].states().values()) == {"exited"})
    # The job's end waits for a last scrape, because this test has scraped the agent before.
    until(lambda: site.metrics() and site.job.process.poll() is not None)
    assert site.job.wait() == 0
    assert {request.headers["authorization"] for request in collector.requests} == {
        f"Bearer {SECRET}"
    }
    encodings = {(r.path, r.headers.get("content-encoding")) for r in collector.requests}
    assert encodings == {("/v1/metrics", None), ("/v1/traces", "gzip")}
    assert site.job.our_lines("warning") == []


STOPPED_AFTER_ITS_ERROR = """
stopped = []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
with contextlib.suppress(RuntimeError):
    dist.all_reduce(torch.ones(4))
while not stopped:
    time.sleep(0.3)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
os.kill(os.getpid(), signal.SIGTERM)
"""
STOPPED_AFTER_SAVING_ITS_TRACE = """
from rankwatch.probe import exit_report
signal.signal(signal.SIGTERM, signal.SIG_IGN)

def stop(_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)

exit_report.describe = stop
dist.all_reduce(torch.ones(4))
"""


@pytest.mark.parametrize(
    "waiting",
    ["dist.all_reduce(torch.ones(4))", STOPPED_AFTER_ITS_ERROR, STOPPED_AFTER_SAVING_ITS_TRACE],
    ids=["plain", "stopped", "stopped-later"],
)
@pytest.mark.slow
def test_a_death_is_pushed_before_the_job_exits_even_without_a_disk(site, waiting):
    needs.torch_at_least(2, 8)
    (site.directory / "file").touch()
    with contextlib.closing(GrpcCollector()) as collector:
        env = {
            **collector.env,
            "OTEL_METRIC_EXPORT_INTERVAL": "3600000",
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={SECRET}",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
            "OTEL_SERVICE_NAME": "pretraining",
        }
        ranks = site.puppets(2, f"--incident-dir={site.directory}/file/incidents", env=env)
        process = psutil.Process(site.agent_pid())
        together(ranks, "dist.barrier()")
        ranks[0].begin(waiting)
        # A client without access gets the agent's cached verdict, and causes no new reading.
        cached_verdict = functools.partial(site.verdict, {"Host": "elsewhere"})
        until(lambda: [found["op"] for found in cached_verdict()["suspects"]] == ["all_reduce"])
        ranks[1].signal(signal.SIGKILL)
        assert site.job.wait() == 1
        last, (trace,) = collector.pushes()[-1], collector.traces()
        until(lambda: has_ended(process))
    assert (last.states()[1], last.culprits()) == ("failed", {1: "dead"})
    assert [point.as_double for point in last.points("rankwatch_live_workers")] == [0]
    assert last.resource["service.name"] == "pretraining"
    assert (trace.root.name, trace.about["rankwatch.culprit.rank"]) == ("incident death", 1)
    assert "rankwatch.incident.path" not in trace.about
    assert {rank: span.name for rank, span in trace.waits.items()} == {0: "wait all_reduce"}
    assert {request.headers["x-key"] for request in collector.requests} == {SECRET}
    assert "Traceback" not in site.agent_log()


def test_a_collector_that_hangs_costs_one_warning_and_delays_nothing(site, collector):
    collector.answers.clear()
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url.replace("//", f"//me:{SECRET}@"),
        "OTEL_EXPORTER_OTLP_TIMEOUT": "0",
        **SHORT_INTERVAL,
    }
    ranks = site.puppets(1, "--linger=1h", env=env)
    process = psutil.Process(site.agent_pid())
    until(lambda: collector.arrivals)
    assert site.get("/incidents", method="POST").status < 300
    becomes(lambda: collector.arrivals, ["metrics", "traces"])
    becomes(lambda: site.metrics().states(), {0: "running"})

    ranks[0].close()
    until(lambda: site.metrics() and site.job.process.poll() is not None)
    until(lambda: has_ended(process))
    assert site.job.wait() == 0
    assert collector.arrivals == ["metrics", "traces"]
    (warning,) = site.job.our_lines("warning")
    assert f"the OTLP collector at {collector.url}: " in warning
    assert site.agent_log().count(" warning: ") == 1
    assert SECRET not in site.job.output + site.agent_log()


@pytest.mark.slow
def test_a_service_survives_an_outage_and_forgets_a_job_that_left(site, collector):
    needs.torch_at_least(2, 8)
    collector.status = {"metrics": 503, "traces": 503}
    service = agent(site, {**collector.env, **SHORT_INTERVAL})
    ranks = site.puppets(1)
    name = site.get("/incidents", method="POST").json()["id"]
    until(lambda: min(map(collector.arrivals.count, ("metrics", "traces"))) >= 2)
    (warning,) = until(lambda: site.job.our_lines("warning"))
    assert "HTTP status 503" in warning

    collector.status = {"metrics": 200, "traces": 200}
    (trace,) = until(collector.traces)
    assert trace.about["rankwatch.incident.id"] == name
    assert (trace.root.status.code, trace.waits) == (Status.STATUS_CODE_UNSET, {})
    ranks[0].close()
    assert site.job.wait() == 0
    assert {0: "exited"} in [push.states() for push in collector.pushes()]
    until(lambda: not any(name.startswith("torch") for name in collector.pushes()[-1].metrics))
    assert len(service.our_lines("warning")) == len(site.job.our_lines("warning")) == 1


def test_an_agent_that_is_signalled_pushes_once_more(site, collector):
    service = agent(site, {**collector.env, "OTEL_METRIC_EXPORT_INTERVAL": "3600000"})
    site.puppets(1)
    until(collector.pushes)
    service.process.terminate()
    assert service.wait() == 0
    assert [push.states().keys() for push in collector.pushes()] == [set(), {0}]


def test_nothing_is_loaded_unless_it_is_asked_for(site, collector):
    env = {**collector.env, "OTEL_SDK_DISABLED": "TRUE", "PYTHONPROFILEIMPORTTIME": "1"}
    service = agent(site, env)
    assert site.metrics().value("rankwatch_live_workers") == 0
    service.process.terminate()
    assert service.wait() == 0
    assert "aiohttp" in service.output
    assert not [name for name in ("opentelemetry", "protobuf", "grpc") if name in service.output]
    assert collector.arrivals == []


def test_bad_values_are_named_and_the_rest_still_applies(site, collector):
    bad = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "soon",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zip",
        "OTEL_EXPORTER_OTLP_HEADERS": f"good=yes,Bearer {SECRET},broken={SECRET}%0Amore",
        "OTEL_METRIC_EXPORT_INTERVAL": "-1",
        "OTEL_RESOURCE_ATTRIBUTES": "lonely,team=a",
    }
    service = agent(site, {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{collector.url}/in", **bad})
    request = until(lambda: collector.requests)[0]
    assert (request.path, request.headers["good"]) == ("/in", "yes")
    assert collector.pushes()[0].resource["team"] == "a"
    becomes(lambda: [name for name in bad if name not in str(service.our_lines("warning"))], [])
    assert SECRET not in service.output


def test_a_dead_collector_is_named(site):
    url = f"http://127.0.0.1:{free_port()}"
    service = agent(site, {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_TIMEOUT": "0.5"})
    (warning,) = until(lambda: service.our_lines("warning"))
    assert f"{url}: Connection refused; check the collector and OTEL_EXPORTER_OTLP_END" in warning


def test_a_rejection_is_one_warning_with_its_reason_also_after_an_outage(site, collector):
    collector.status["metrics"] = 503
    service = agent(site, {**collector.env, **SHORT_INTERVAL})
    until(lambda: service.our_lines("warning"))
    collector.rejects, collector.reason = 2, "over the limit of series"
    collector.status["metrics"] = 200
    until(lambda: len(collector.pushes()) > 3)
    outage, rejection = service.our_lines("warning")
    assert "HTTP status 503" in outage
    assert "it rejects some data points: 'over the limit of series'" in rejection


def test_the_warning_quotes_why_a_real_prometheus_refuses(site):
    address = f"127.0.0.1:{free_port()}"
    flags = f"--web.listen-address={address}", f"--storage.tsdb.path={site.directory}/tsdb"
    site.start([needs.program("prometheus"), "--config.file=/dev/null", *flags])
    until(lambda: Client(address).is_up() and Client(address).get("/-/ready").status == 200)
    service = agent(site, {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"http://{address}/api/v1/write"})
    (warning,) = until(lambda: service.our_lines("warning"))
    assert "HTTP status 404: 'remote write receiver needs to be enabled" in warning


def test_without_the_grpc_extra_the_warning_names_the_fix(site, collector):
    site.script("import sys; sys.modules['grpc'] = None", "hidden/sitecustomize.py")
    path = os.pathsep.join([str(site.directory / "hidden"), site.env.get("PYTHONPATH", "")])
    env = {**collector.env, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "PYTHONPATH": path}
    service = agent(site, env)
    until(lambda: service.our_lines("warning"))
    assert site.metrics().value("rankwatch_live_workers") == 0
    service.process.terminate()
    assert service.wait() == 0
    (warning,) = service.our_lines("warning")
    assert "pip install opentelemetry-exporter-otlp-proto-grpc" in warning
