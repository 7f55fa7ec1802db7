"""The collector in a registry that each worker already serves."""

import signal
import subprocess
import sys

import psutil
import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.client import Client, Metrics
from tests.harness.monitoring import monitoring
from tests.harness.site import ROOT, rank_variables, together
from tests.harness.waiting import becomes, until

WORKER = f"""
import os, sys
sys.path.append({str(ROOT)!r})
import rankwatch
from prometheus_client import REGISTRY, Gauge, start_http_server

Gauge("loss", "The script's own metric.").set(0.5)
REGISTRY.register(rankwatch.collector())
host, port = sys.argv[1].split(":")
start_http_server(int(port), host)

from tests.harness.puppet import obey
obey()
"""


def reaches_agent(metrics):
    assert metrics.value("loss") == 0.5
    return metrics.value("rankwatch_collector_success", collector="agent")


def fresh_metrics(served):
    """Returns a scrape with a new reply from the agent. A slow agent's last reply is repeated."""
    age = "torch_worker_last_progress_seconds"
    ages = [served.metrics().value(age)]

    def read():
        metrics = served.metrics()
        ages.append(metrics.value(age))
        return reaches_agent(metrics) == 1 and ages[-1] != ages[-2] and metrics

    return until(read)


def verdicts(endpoints):
    return [len(endpoint.metrics().select("torch_job_culprit_info")) for endpoint in endpoints]


@pytest.mark.slow
def test_the_rules_page_on_what_the_workers_serve(site):
    needs.torch_at_least(2, 8)
    agent = site.agent("--run=named-by-the-agent", "--stuck-after=3s")
    port, script = free_port(), site.script(WORKER)
    endpoints = [Client(f"127.0.0.1:{free_port()}") for _ in range(2)]
    jobs = [
        site.start([sys.executable, script, endpoint.address], rank_variables(rank, 2, port))
        for rank, endpoint in enumerate(endpoints)
    ]
    for endpoint in endpoints:
        endpoint.directory = site.directory
    with monitoring(*endpoints) as watched:
        ranks = site.ranks(2)
        # The ranks join only now, or one that imports torch slowly would cause the first page.
        together(ranks, "dist.init_process_group('gloo'); dist.barrier()")
        ranks[1].begin("dist.barrier()")
        (alert,) = watched.first_page()["alerts"]
        labels = [alert["labels"][name] for name in ("alertname", "run", "rank", "cause")]
        assert labels == ["TorchRankCulprit", "named-by-the-agent", "0", "absent"]
        becomes(lambda: verdicts(endpoints), [1, 0])

        for rank, metrics in enumerate(map(fresh_metrics, endpoints)):
            assert list(metrics.states()) == [rank]
            assert len(metrics.select("process_start_time_seconds")) == 1
            lint = [needs.program("promtool"), "check", "metrics"]
            subprocess.run(lint, input=metrics.text, text=True, check=True)

        def missing():
            ours, theirs = (
                {(sample.name, *sorted(sample.labels.items())) for sample in found.samples}
                for found in (endpoints[1].metrics(), Metrics(site.get("/metrics?rank=1").text))
            )
            return {name for name, *_ in theirs - ours if not name.startswith("process_")}

        becomes(missing, {"rankwatch_live_workers", "rankwatch_run_live_workers"})
        narrowed = "/metrics?name[]=torch_collectives_completed_total"
        until(lambda: "torch_collectives_completed_total{" in endpoints[1].get(narrowed).text)

        # The rank that exported the verdict stops answering, and the next rank takes that over.
        ranks[0].begin("hold_gil()")
        culprit = "torch_job_culprit_info"
        becomes(lambda: endpoints[1].metrics().label_by_rank("cause", culprit), {0: "gil"})
        ranks[0].release_gil()
    ranks[0].do("dist.barrier()")
    ranks[1].finish()

    fresh_metrics(endpoints[1])
    agent.process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(agent.process.pid).status() == psutil.STATUS_STOPPED)
    assert [reaches_agent(endpoints[1].metrics()) for _ in range(2)] == [1, 0]
    agent.process.send_signal(signal.SIGCONT)
    until(lambda: reaches_agent(endpoints[1].metrics()))
    agent.process.kill()
    agent.wait()
    metrics = endpoints[1].metrics()
    assert (reaches_agent(metrics), metrics.states()) == (0, {})
    assert metrics.by("run", "rankwatch_collector_success") == {"named-by-the-agent": 0}
    site.agent()
    until(lambda: reaches_agent(endpoints[1].metrics()))
    for rank in ranks:
        rank.close()
    assert [job.wait() for job in jobs] == [0, 0]


def test_it_is_loaded_on_demand_and_is_silent_outside_a_rank(site):
    code = """if True:
        import sys, rankwatch
        assert not {"prometheus_client", "rankwatch.probe.session"} & sys.modules.keys()
        from prometheus_client import CollectorRegistry, generate_latest
        registry = CollectorRegistry()
        registry.register(rankwatch.collector())
        assert generate_latest(registry) == b""
        assert not {"torch", "aiohttp", "msgspec"} & sys.modules.keys()
        rankwatch.start(run="too late")
    """
    script = site.start([sys.executable, "-c", code], {"RANKWATCH_SPAWN_AGENT": "0"})
    assert script.wait() == 0
    (warning,) = script.our_lines("warning")
    assert warning.endswith("start()'s options are ignored; call it before collector()")
