"""One hang is one page on every rule engine, while scrapes fail and hosts come and go."""

import contextlib
import time

import pytest

from tests.harness import namespaces, needs
from tests.harness.monitoring import monitoring
from tests.harness.namespaces import MONITORING, STORE_PORT
from tests.harness.site import PYTHON, RANKWATCH, ROOT
from tests.harness.victoria import victoria
from tests.harness.waiting import becomes, until

SCRIPT = ROOT / "tests/drill/jobs/on_request.py"
HANG = "while os.path.exists('fault.py'): time.sleep(0.1)"
OWNER = {"user": "ada", "account": "nlp", "job_name": 'sft "7b"', "partition": "gpu"}
SLURM = {f"SLURM_JOB_{name.removeprefix('job_').upper()}": text for name, text in OWNER.items()}
# Between them, they lack each label that the rules may do without.
ENGINES = {
    "Prometheus": {},
    "vmalert 1.79": {"namespace": "old"},
    "vmalert": {"cluster": "new"},
    "vmalert on OTLP": {"cluster": "pushed"},
}


@pytest.fixture
def hosts(tmp_path):
    needs.torch_at_least(2, 10)
    with namespaces.hosts(tmp_path, 2) as both:
        yield both


def train(hosts, watched, threshold, env=None):
    """The ranks import torch before they meet, so that a slow start is not taken for a hang."""
    script = f"""
        import os, runpy, time, torch.distributed
        print("READY", flush=True)
        while not os.path.exists("../go"): time.sleep(0.1)
        runpy.run_path({str(SCRIPT)!r})
    """
    for rank, host in enumerate(hosts):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": str(STORE_PORT)}
        run = [*RANKWATCH, "run", "--run=5", f"--stuck-after={threshold}s", "--"]
        variables = {**place, "MASTER_ADDR": hosts[0].ip, **(env or {})}
        host.job = host.start([*run, PYTHON, host.script(script)], variables)
    until(lambda: all("READY" in host.job.output for host in hosts))
    (hosts[0].directory.parent / "go").touch()
    until(lambda: all("TRAINING" in host.job.output for host in hosts))
    until(lambda: len(watched.query('torch_worker_state{state="running"} == 1')) == 2)


def hang(host, code=HANG):
    (host.directory / "fault.new").write_text(code)
    return (host.directory / "fault.new").rename(host.directory / "fault.py")


def sent(watched, status="firing"):
    """The pages' alerts, by engine."""
    found = {}
    for page in watched.pages(status):
        place = {name: text for name, text in page["groupLabels"].items() if name != "run"}
        (engine,) = (name for name, labels in ENGINES.items() if labels == place)
        found.setdefault(engine, []).append(page["alerts"])
    return found


@contextlib.contextmanager
def every_engine(hosts, interval, delay, server):
    """Yields the variables that make the agents push to one of them too."""
    with contextlib.ExitStack() as stack:
        watched = stack.enter_context(monitoring(*hosts, interval=f"{interval}s", server=server))
        more = {"interval": f"{interval}s", "delay": delay, "listen": MONITORING.ip}
        stack.enter_context(victoria("old", watched, hosts, ENGINES["vmalert 1.79"], **more))
        url = stack.enter_context(victoria("new", watched, hosts, ENGINES["vmalert"], **more))
        pushing = {
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{url}/opentelemetry/v1/metrics",
            "OTEL_METRIC_EXPORT_INTERVAL": str(1000 * interval),
            "OTEL_RESOURCE_ATTRIBUTES": "k8s.cluster.name=pushed",
        }
        yield watched, pushing


@pytest.mark.parametrize(
    "server", ["prometheus", pytest.param("prometheus3", marks=pytest.mark.slow)]
)
def test_a_hang_is_the_same_one_page_on_every_engine_through_failed_scrapes(hosts, server):
    with every_engine(hosts, interval=2, delay="2s", server=server) as (watched, pushing):
        train(hosts, watched, 8, SLURM | pushing)
        fault = hang(hosts[1])
        becomes(lambda: sent(watched).keys(), ENGINES.keys())
        for engine, ((alert,),) in sent(watched).items():
            named = {"alertname": "TorchRankCulprit", "rank": "1", "host": "node2", "run": "5"}
            named |= {"cause": "absent", "origin": "unknown", "severity": "critical"}
            alert["labels"].pop("alertgroup", None)  # vmalert's own
            assert alert["labels"] == named | OWNER | ENGINES[engine], engine
            notes = alert["annotations"]
            assert notes["summary"].startswith('sft "7b" of ada: Read the rank\'s line'), engine
            whose = 'In sft "7b" (job 5 of ada, account nlp, partition gpu), rank 1 on node2 has'
            assert whose in notes["description"], engine
            assert notes["status_url"] == f"http://{hosts[1].address}/?run=5", engine
            assert hosts[1].get("/runbooks/TorchRankCulprit").status == 200
            assert notes["runbook_url"] == f"http://{hosts[1].address}/runbooks/TorchRankCulprit"

        for host in hosts:
            host.cut_off(MONITORING)
        until(lambda: len(watched.query("max_over_time(up[9s]) == 0")) == 2)
        links = [
            alert["annotations"]["status_url"]
            for alert in watched.alertmanager.get("/api/v2/alerts").json()
            if alert["labels"]["alertname"] == "TorchRankCulprit"
        ]
        assert links == [f"http://{hosts[1].address}/?run=5"] * len(ENGINES)
        assert sent(watched, "resolved") == {}
        for host in hosts:
            host.reconnect()
        until(lambda: len(watched.query("min_over_time(up[5s]) == 1")) == 2)

        fault.unlink()
        becomes(lambda: sent(watched, "resolved").keys(), ENGINES.keys())
        assert {name: len(pages) for name, pages in sent(watched).items()} == dict.fromkeys(
            ENGINES, 1
        )


@pytest.mark.slow
@pytest.mark.parametrize("server", ["prometheus", "prometheus3"])
def test_each_engine_pages_within_its_own_delay_and_one_more_interval(hosts, server):
    interval, threshold, arrived = 15, 30, {}
    with every_engine(hosts, interval, delay=None, server=server) as (watched, pushing):
        train(hosts, watched, threshold, pushing)
        hang(hosts[1])
        due = time.monotonic() + threshold

        def have_all_paged():
            for engine in sent(watched):
                arrived.setdefault(engine, round(time.monotonic() - due))
            return arrived.keys() == ENGINES.keys()

        until(have_all_paged, 180)
    print("seconds past the threshold:", arrived)
    # The verdict and Alertmanager take a few seconds, and a scrape and an evaluation an interval.
    assert arrived.pop("Prometheus") <= 6 + 2 * interval
    assert max(arrived.values()) <= 6 + 2 * interval + 30 + interval


@pytest.mark.slow
def test_hangs_that_end_around_the_threshold_never_page_without_their_rank(hosts):
    with monitoring(*hosts) as watched:
        train(hosts, watched, 6)
        for seconds in (5.8, 6.3, 6.8, 7.5, 8.5, 12):
            fault = hang(hosts[1], f"time.sleep({seconds}); os.remove('fault.py')")
            until(lambda fault=fault: not fault.exists())
            until(lambda: not watched.query("max_over_time(torch_job_page[4s]) == 1"))
        watched.wait_until_sent()
        assert {alert["labels"].get("rank") for p in watched.pages() for alert in p["alerts"]} == {
            "1"
        }


@pytest.mark.parametrize("lost", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_host_that_is_lost_and_comes_back_is_one_page(hosts, lost):
    with monitoring(*hosts) as watched:
        train(hosts, watched, 8)
        hosts[lost].cut_off(MONITORING, hosts[1 - lost])
        (alert,) = watched.first_page()["alerts"]
        labels = [alert["labels"].get(name) for name in ("alertname", "host", "cause")]
        assert labels == ["TorchRankCulprit", hosts[lost].name, "unreachable"]
        until(lambda: watched.query('ALERTS{alertname="TorchCollectiveStuck"}'))
        hosts[lost].reconnect()
        until(lambda: watched.pages("resolved"))
        until(lambda: len(watched.query("min_over_time(up[12s]) == 1")) == 2)
        watched.wait_until_sent()
        assert len(watched.pages()) == 1
        assert watched.query('ALERTS{severity="critical"}') == []
