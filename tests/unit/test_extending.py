"""The examples in docs/extending.md work, and each needs only the file that the page shows."""

import importlib
import re
import shutil
import sys

import pytest

from rankwatch import catalogue, plugins
from tests.harness.site import ROOT

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", PAGE, re.DOTALL))
FAULTY_SINK = """
import asyncio
from rankwatch.agent.sinks.base import Sink

class Raises(Sink):
    async def act(self, incident):
        raise KeyError("oops")

class Hangs(Sink):
    async def act(self, incident):
        await asyncio.Event().wait()
"""


@pytest.fixture
def add_file(tmp_path_factory, monkeypatch):
    """Puts a file into one of the agent's packages, for this test only."""
    modules = []

    def add(path, source):
        package, _, name = f"rankwatch/{path[:-3]}".replace("/", ".").rpartition(".")
        folder, module = tmp_path_factory.mktemp("package"), importlib.import_module(package)
        (folder / f"{name}.py").write_text(source)
        monkeypatch.setattr(module, "__path__", [*module.__path__, str(folder)])
        modules.append(f"{package}.{name}")
        plugins.subclasses.cache_clear()

    monkeypatch.setattr(catalogue, "METRICS", list(catalogue.METRICS))
    declared = {}
    exec(EXAMPLES["catalogue.py"], vars(catalogue), declared)
    for name, metric in declared.items():
        monkeypatch.setattr(catalogue, name, metric, raising=False)
    yield add
    for name in modules:
        sys.modules.pop(name, None)
    plugins.subclasses.cache_clear()


def test_a_workers_source_is_polled_at_its_interval_and_exported(add_file, start_job):
    add_file(path := "agent/sources/ping.py", EXAMPLES[path])
    job = start_job()
    job.run_for(30)
    metrics = job.hosts[0].metrics()
    labels = [sample.labels for sample in metrics.select("torch_worker_ping_seconds")]
    assert labels == [{"run": "llm", "rank": str(rank)} for rank in range(4)]
    assert [rank.requests.count("ping") for rank in job.ranks] == [4] * 4
    successes = metrics.select("rankwatch_collector_success", collector="ping")
    assert [sample.value for sample in successes] == [1] * 4


def test_a_hosts_source_is_exported_once(add_file, start_job):
    add_file(path := "agent/sources/shared_memory.py", EXAMPLES[path])
    metrics = start_job().hosts[0].metrics()
    (free,) = metrics.select("torch_host_shm_free_bytes")
    assert 0 < free.value <= shutil.disk_usage("/dev/shm").total
    successes = metrics.select("rankwatch_collector_success", collector="shared_memory")
    assert {sample.value for sample in successes} == {1}


def test_a_source_that_raises_is_reported_and_costs_no_other(add_file, start_job, caplog):
    path = "agent/sources/shared_memory.py"
    add_file(path, EXAMPLES[path].replace("/dev/shm", "/no/such/folder"))
    metrics = start_job().hosts[0].metrics()
    failing = [s for s in metrics.select("rankwatch_collector_success") if not s.value]
    assert {sample.labels["collector"] for sample in failing} == {"shared_memory"}
    assert metrics.states() == dict.fromkeys(range(4), "running")
    assert "No such file" in caplog.text
    caplog.clear()


def test_an_action_runs_once_for_a_hang_on_one_of_the_hosts(add_file, start_job):
    add_file(path := "agent/sinks/job_log.py", EXAMPLES[path])
    job = start_job(hosts=2)
    job.ranks[2].trains = False
    job.run_for(90)
    (line,) = [line for host in job.hosts for line in host.notices() if "the job hangs" in line]
    assert "rank 2 on host1 has not entered all_reduce" in line


def test_an_action_that_raises_or_hangs_stops_no_other(add_file, start_job, caplog):
    add_file("agent/sinks/faulty.py", FAULTY_SINK)
    job = start_job()
    for count in (1, 2):
        job.ranks[2].trains = False
        job.run_for(60)
        assert job.triggers() == ["stuck"] * count
        job.ranks[2].trains = True
        job.run_for(5)
    assert "the sink Raises failed: KeyError('oops')" in caplog.text
    assert "the sink Hangs failed: TimeoutError" in caplog.text
    caplog.clear()


def test_every_module_that_the_docs_name_exists():
    text = PAGE + (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+\.py|\w+/[\w/]*/)`", text)
    assert "agent/recorders/in_flight.py" in named
    roots = [ROOT, ROOT / "exporter/rankwatch", ROOT / "exporter/rankwatch/agent"]
    assert [path for path in named if not any((root / path).exists() for root in roots)] == []


def test_every_metric_that_the_architecture_page_names_exists():
    named = set(re.findall(r"`(torch_\w+)`", (ROOT / "docs/architecture.md").read_text()))
    assert "torch_job_culprit_info" in named
    assert named <= {metric.name for metric in catalogue.METRICS}
