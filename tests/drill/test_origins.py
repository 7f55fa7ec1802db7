"""Faults of each origin on hosts in network namespaces, through Prometheus and Alertmanager.

Each host has one real Gloo rank. A GPU's errors are raised as text, and the kernel's log and
InfiniBand are stand-ins. The cuts, the cgroup, the disk and the mount are real.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from tests.drill.case import JOBS
from tests.harness import hosts as faults
from tests.harness import namespaces
from tests.harness.monitoring import monitoring
from tests.harness.namespaces import AGENT_PORT, STORE_PORT
from tests.harness.site import PYTHON, RANKWATCH
from tests.harness.waiting import until

ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
LAUNCH_FAILURE = "raise RuntimeError('CUDA error: unspecified launch failure')"
RETRIES = "raise RuntimeError('NET/IB: Got completion from peer 10.77.0.11<4011> with error 12')"
HANG = "time.sleep(9999)"
CONTROL_PORTS = AGENT_PORT, STORE_PORT


@dataclass(frozen=True)
class Fault:
    name: str
    origin: str
    advice: str
    """How the page begins."""
    code: str = ""
    """It runs on node2, or with ``everywhere`` on all hosts."""
    host: str | None = None
    """The one to be named."""
    plant: Callable = lambda hosts: None
    around: Callable = lambda host: contextlib.nullcontext(())
    """Gives the words that go before node2's command."""
    everywhere: bool = False
    count: int = 3


def xid(code):
    def plant(hosts):
        pid = re.search(r"TRAINING (\d+)", hosts[1].job.output)[1]
        hosts[1].drivers.log_xid(code, gpu=0, pid=pid)

    return plant


def cut(number, ports=()):
    return lambda hosts: hosts[number].cut_off(
        *hosts[:number], *hosts[number + 1 :], but_ports=ports
    )


def partition(hosts):
    hosts[0].cut_off(hosts[1])


def lose_a_port(hosts):
    hosts[1].drivers.set_port("1: DOWN")


AUTHOR, LINK = "Tell the job's author", "Check the link between node1 and node2"
# fmt: off
FAULTS = [
    Fault("a typo", "code", AUTHOR, "modle.eval()"),
    Fault("a typo on all ranks", "code", AUTHOR, "modle.eval()", everywhere=True),
    Fault("a typo on a host with an Xid", "code", AUTHOR, "modle.eval()", plant=xid(79)),
    Fault("a mismatch", "code", AUTHOR, "dist.barrier()"),
    Fault("GPU memory", "code", "Have the job use less GPU memory",
          "raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')"),
    Fault("host memory", "code", "Give the job more host memory",
          "kept = [b'x' * (8 << 20) for _ in range(200)]",
          around=lambda host: faults.memory_cgroup(900)),
    Fault("an Xid of the program", "code", AUTHOR, LAUNCH_FAILURE, plant=xid(31)),

    Fault("an ECC error", "machine", "Drain node2", ECC, "node2"),
    Fault("an Xid and an error", "machine", "Drain node2", LAUNCH_FAILURE, "node2", xid(79)),
    Fault("an Xid and a hang", "machine", "Drain node2", HANG, "node2", xid(119)),

    Fault("node1's training traffic", "network", "Drain node1", "", "node1", cut(0, CONTROL_PORTS)),
    Fault("node3's training traffic", "network", "Drain node3", "", "node3", cut(2, CONTROL_PORTS)),
    Fault("all of node1's traffic", "network", "Drain node1", "", "node1", cut(0)),
    Fault("all of node3's traffic", "network", "Drain node3", "", "node3", cut(2)),
    Fault("a link among three hosts", "network", LINK, plant=partition),
    Fault("the link of two hosts", "network", LINK, plant=partition, count=2),
    Fault("an InfiniBand port", "network", "Drain node2", RETRIES, "node2", lose_a_port),

    Fault("a full disk", "storage", "Free space on the disk of node2",
          "torch.save(torch.ones(1 << 20), 'disk/model.pt')", "node2",
          around=lambda host: faults.small_disk(host.directory / "disk")),
    Fault("a hung mount", "storage", "Check the file system", "open('remote/shard-7')",
          around=lambda host: faults.hung_mount(host.directory / "remote")),

    Fault("a rank that sleeps", "unknown", "Read the rank's line", HANG),
    Fault("a SIGKILL", "unknown", "Read that rank's log", "os.kill(os.getpid(), 9)"),
    Fault("a CUDA error without an Xid", "unknown", "Look for an Xid", LAUNCH_FAILURE),
    Fault("an ECC error on all ranks", "unknown", "Look at what the ranks share", ECC,
          everywhere=True),
]
# fmt: on
SAMPLE = {"node3's training traffic", "an ECC error"}


def start(host, rank, hosts, around):
    env = {"RANK": rank, "WORLD_SIZE": len(hosts), "MASTER_PORT": STORE_PORT}
    env = {"MASTER_ADDR": hosts[0].ip, **{name: str(value) for name, value in env.items()}}
    run = [*RANKWATCH, "run", "--run=drill", "--stuck-after=20s", "--"]
    host.drivers = faults.Drivers.of(host)
    host.job = host.start([*around, *run, PYTHON, JOBS / "on_request.py"], env)


@pytest.mark.parametrize(
    "fault",
    [pytest.param(f, id=f.name, marks=[pytest.mark.sample] * (f.name in SAMPLE)) for f in FAULTS],
)
def test_a_fault_is_one_page_with_its_origin_and_names_no_healthy_host(tmp_path, fault):
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(namespaces.hosts(tmp_path, fault.count))
        around = stack.enter_context(fault.around(hosts[1]))
        watched = stack.enter_context(monitoring(*hosts, interval="2s"))
        for rank, host in enumerate(hosts):
            start(host, rank, hosts, around if rank == 1 else ())
        until(lambda: all("TRAINING" in host.job.output for host in hosts))
        until(lambda: len(watched.query("torch_worker_info")) == len(hosts))
        fault.plant(hosts)
        for host in [*hosts[::2] * fault.everywhere, hosts[1]]:
            (host.directory / "fault.new").write_text(fault.code)
            (host.directory / "fault.new").rename(host.directory / "fault.py")
        watched.first_page()
        watched.wait_until_sent()
        pages = watched.pages()
        ever = watched.query("last_over_time(torch_job_faulty_host_info[1h])")
    alert = pages[0]["alerts"][0]
    text = alert["annotations"]["description"]
    print("PAGE", fault.name, "|", text)
    assert (len(pages), alert["labels"]["origin"]) == (1, fault.origin)
    assert {labels["host"] for labels, _ in ever} == {fault.host} - {None}
    assert text.startswith(fault.advice)
