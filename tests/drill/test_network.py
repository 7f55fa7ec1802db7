"""Real cuts between hosts in network namespaces, through a real Prometheus and Alertmanager."""

import contextlib

import pytest

from tests.drill.case import JOBS
from tests.harness import namespaces
from tests.harness.monitoring import monitoring
from tests.harness.namespaces import AGENT_PORT, STORE_PORT
from tests.harness.site import PYTHON
from tests.harness.waiting import until


@contextlib.contextmanager
def training(directory, count):
    with namespaces.hosts(directory, count) as hosts, monitoring(*hosts, interval="2s") as watched:
        for rank, host in enumerate(hosts):
            env = {"RANK": rank, "WORLD_SIZE": count, "MASTER_PORT": STORE_PORT}
            env = {"MASTER_ADDR": hosts[0].name, **{k: str(v) for k, v in env.items()}}
            host.job = host.run(
                [PYTHON, JOBS / "plain.py"], "--run=drill", "--stuck-after=30s", env=env
            )
        until(lambda: all("TRAINING" in host.job.output for host in hosts))
        until(lambda: len(watched.query("torch_worker_info")) == count)
        yield hosts, watched


def the_page(watched):
    """Its origin and its text, and the hosts that any agent has ever named."""
    watched.first_page()
    watched.wait_until_sent()
    (page,) = watched.pages()
    alert = page["alerts"][0]
    named = watched.query("last_over_time(torch_job_faulty_host_info[1h])")
    hosts = {labels["host"] for labels, _ in named}
    return alert["labels"]["origin"], alert["annotations"]["description"], hosts


@pytest.mark.parametrize(
    "spared",
    [pytest.param((AGENT_PORT, STORE_PORT), marks=pytest.mark.sample), ()],
    ids=["its training traffic", "everything"],
)
@pytest.mark.parametrize("number", [0, 2], ids=["node1", "node3"])
def test_a_host_that_is_cut_off_is_named(tmp_path, spared, number):
    with training(tmp_path, 3) as (hosts, watched):
        cut = hosts[number]
        cut.cut_off(*(host for host in hosts if host is not cut), but_ports=spared)
        origin, text, named = the_page(watched)
    assert (origin, named) == ("network", {cut.name}), text
    assert text.startswith(f"Drain {cut.name}, ")


@pytest.mark.parametrize("count", [2, 3])
def test_two_hosts_that_lose_each_other_are_named_as_a_link(tmp_path, count):
    with training(tmp_path, count) as (hosts, watched):
        hosts[0].cut_off(hosts[1])
        origin, text, named = the_page(watched)
    assert (origin, named) == ("network", set()), text
    assert text.startswith("Check the link between node1 and node2")
