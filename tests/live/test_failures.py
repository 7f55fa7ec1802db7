"""Whatever goes wrong on our side costs one warning that names the fix, and training goes on."""

import os
import re
import signal
import socket
import sys

import pytest

from tests.harness import needs
from tests.harness.site import torchrun
from tests.harness.waiting import becomes, until

TRAIN = """
import os, torch, torch.distributed as dist
%s
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
os.write(1, f"sum {int(total)}\\n".encode())
dist.destroy_process_group()
"""


def trains_with_one_warning(job, fix):
    assert job.wait() == 0
    assert job.output.count("sum 2") == 2
    assert "Traceback" not in job.output
    (warning,) = job.our_lines("warning")
    assert re.match(r"rankwatch: run=llm rank=[-01] warning: ", warning)
    assert fix in warning


def launch(site, way, *, before="", env=None):
    env = {"RANKWATCH_RUN": "llm", **(env or {})}
    if way == "run":
        return site.run([*torchrun(2), site.script(TRAIN % before)], env=env)
    script = site.script(TRAIN % f"{before}\nimport rankwatch; rankwatch.start()")
    return site.start([sys.executable, *torchrun(2)[1:], script], env)


@pytest.mark.parametrize("way", ["run", "start"])
def test_a_port_in_use(site, way):
    host, port = site.address.split(":")
    with socket.create_server((host, int(port))):
        trains_with_one_warning(launch(site, way), "the port is in use); choose another address")


@pytest.mark.parametrize("way", ["run", "start"])
def test_an_unwritable_runtime_directory(site, way):
    job = launch(site, way, env={"RANKWATCH_RUNTIME_DIR": site.script("", "file") + "/below"})
    trains_with_one_warning(job, "set --runtime-dir")


def test_an_unwritable_incident_directory(site):
    job = launch(site, "run", env={"RANKWATCH_INCIDENT_DIR": site.script("", "file") + "/below"})
    trains_with_one_warning(job, "set --incident-dir")


def test_a_bad_value_given_to_start(site):
    job = launch(site, "start", env={"RANKWATCH_STUCK_AFTER": "soon"})
    trains_with_one_warning(job, "cannot use 'soon': expected a duration")


@pytest.mark.parametrize(
    "change",
    ["del torch._C._distributed_c10d._WorkerServer", "del dist.ProcessGroupGloo.__base__.name"],
)
@pytest.mark.slow
def test_an_unknown_torch(site, change):
    trains_with_one_warning(launch(site, "start", before=change), "use torch 2.6 to 2.16")


def test_a_recorder_that_the_user_turned_off_stays_off(site):
    needs.torch_at_least(2, 8)
    site.puppets(1, env={"TORCH_FR_BUFFER_SIZE": "0"})[0].do("dist.barrier()")
    success = "rankwatch_collector_success"
    becomes(lambda: site.metrics().value(success, collector="collectives"), 0)
    assert site.metrics().select("torch_collectives_in_flight") == []
    (warning,) = site.job.our_lines("warning")
    assert "set TORCH_FR_BUFFER_SIZE=2000" in warning


def test_a_crashed_agent_comes_back_and_knows_a_worker_that_cannot_answer(site):
    needs.torch_at_least(2, 8)
    ranks = site.puppets(2, "--stuck-after=3s")
    ranks[0].begin("dist.barrier()")
    ranks[1].signal(signal.SIGSTOP)
    for _ in range(2):
        becomes(site.states, {0: "stuck", 1: "frozen"})
        crashed = site.agent_pid()
        os.kill(crashed, signal.SIGKILL)
        until(lambda crashed=crashed: site.agent_pid() != crashed)
    becomes(site.states, {0: "stuck", 1: "frozen"})
    ranks[1].signal(signal.SIGCONT)
    ranks[1].do("dist.barrier()")
    ranks[0].finish()
    for rank in ranks:
        rank.close()
    assert site.job.wait() == 0
    (warning,) = site.job.our_lines("warning")
    assert "the agent stopped and is being started again" in warning


def test_a_forked_child_that_exits_normally_leaves_the_worker_alone(site):
    (rank,) = site.puppets(1, script=["--no-init"])
    code = "if (pid := os.fork()) == 0: sys.exit(4)\nresult = os.waitpid(pid, 0)[1] >> 8"
    assert rank.do(code) == 4
    rank.do("dist.init_process_group('gloo'); dist.barrier()")
    becomes(site.states, {0: "running"})
    becomes(lambda: site.get("/stacks?rank=0").status, 200)
    rank.close()
    assert site.job.wait() == 0


def test_a_second_agent_on_the_port_says_so(site):
    site.agent()
    second = site.start([sys.executable, "-m", "rankwatch", "agent"])
    assert second.wait() == 1
    assert "an agent is already running there" in second.output
