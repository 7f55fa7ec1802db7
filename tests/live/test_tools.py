"""The store, native stacks, subprocesses, debug sources and the doctor."""

import json
import os
import socket
import subprocess

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, rank_variables, torchrun
from tests.harness.waiting import becomes, until


@pytest.fixture(scope="module")
def job(shared_site):
    (rank,) = shared_site.puppets(1, "--run=llm", env={"WANDB_API_KEY": "k3y-0123456789"})
    return shared_site, rank


def test_the_store_is_filtered_paged_and_shortened(job):
    needs.torch_at_least(2, 10)
    site, rank = job
    rank.do(
        """
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        for index in range(5):
            store.set(f"mine/{index}", bytes([255, 10]) + b"x" * 1000)
        """
    )
    first = site.answer("/store?prefix=mine/&limit=3").json()
    assert ([key["key"] for key in first["keys"]], first["total"]) == (
        ["mine/0", "mine/1", "mine/2"],
        5,
    )
    assert first["keys"][0] == {
        "key": "mine/0",
        "size": 1002,
        "value": "\\xff\\n" + "x" * 98 + "...",
    }
    rest = site.answer(f"/store?prefix=mine/&offset={first['next_offset']}").json()
    assert ([key["key"] for key in rest["keys"]], rest["next_offset"]) == (
        ["mine/3", "mine/4"],
        None,
    )
    assert "limit must be a whole number from 1 to 1000" in site.get("/store?limit=0").text


def test_native_frames_and_subprocesses(job):
    site, rank = job
    rank.do("batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1)); next(batches)")
    until(lambda: "_worker_loop" in site.get("/stacks?subprocesses=1").text)
    assert "_worker_loop" not in site.answer("/stacks").text

    def native():
        """A note in the reply means that py-spy ran out of time and gave only Python frames."""
        found = site.answer("/stacks?native=1&format=json").json()["ranks"].get("0")
        return found and not found["note"] and found

    frames = until(native)["threads"][0]["frames"]
    assert not frames[0]["filename"].endswith(".py")
    assert "obey" in [frame["name"] for frame in frames]
    assert rank.do("result = 1") == 1
    assert site.get("/health").status == 200
    assert site.answer("/stacks?native=maybe").status == 400


def test_a_source_of_ones_own_is_a_route_and_cannot_harm_the_probe(job):
    site, rank = job
    rank.do(
        """
        import rankwatch
        config = {"loss": float("nan"), "key": os.environ["WANDB_API_KEY"], "dtype": torch.int8}
        rankwatch.register_source("config", lambda: config)
        rankwatch.register_source("broken", lambda: 1 / 0)
        rankwatch.register_source("slow", lambda: time.sleep(3600))
        rankwatch.register_source("no/good", print)
        """
    )
    becomes(lambda: site.get("/sources").json()["sources"], ["broken", "config", "slow"])
    shown = {"loss": "NaN", "key": "<hidden>", "dtype": "torch.int8"}
    becomes(lambda: site.get("/sources/config").json()["ranks"], {"0": shown})
    until(lambda: "it raised ZeroDivisionError" in site.get("/sources/broken?rank=0").text)
    too_slow = {"0": "it did not return within 2 s"}
    for _ in range(2):
        becomes(lambda: site.get("/sources/slow").json()["errors"], too_slow)
    becomes(lambda: site.get("/health").status, 200)
    assert site.get("/sources/other").status == 404
    (warning,) = site.job.our_lines("warning")
    assert "register_source('no/good')" in warning


def doctor(site, *arguments, env=None):
    started = site.start([*RANKWATCH, "doctor", "--json", *arguments], env)
    status = started.wait()
    checks = json.loads(started.output)
    problems = {check["name"]: check["fix"] for check in checks if check["result"] == "problem"}
    assert status == bool(problems)
    return {check["name"] for check in checks}, problems


def test_the_doctor_finds_nothing_wrong_with_a_good_host_or_job(site, job):
    of_the_host = {"kernel-log", "nvml", "infiniband", "pressure", "cgroup"}
    assert doctor(site) == (
        {"torch", "recorder", "ptrace", "incidents", "runtime", "port", "peers", *of_the_host},
        {},
    )

    def problems_of_the_job():
        names, problems = doctor(site, job[0].url)
        assert {"agent", "torch", "recorder", "ptrace", "peers", "incidents"} <= names
        return problems if needs.torch_release() >= (2, 7) else {}

    becomes(problems_of_the_job, {})  # stacks that come late are a problem too


def test_the_doctor_names_the_fix_for_each_problem(site):
    blocked = site.script("", "file") + "/below"
    env = {
        "TORCH_FR_BUFFER_SIZE": "0",
        "RANKWATCH_INCIDENT_DIR": blocked,
        "RANKWATCH_RUNTIME_DIR": blocked,
    }
    with socket.create_server(("127.0.0.1", int(site.address.split(":")[1]))):
        _, problems = doctor(site, env=env)
    flags = {
        "recorder": "unset",
        "incidents": "--incident-dir",
        "runtime": "--runtime-dir",
        "port": "--listen",
    }
    assert {name: flags[name] in fix for name, fix in problems.items()} == dict.fromkeys(
        flags, True
    )
    assert doctor(site, site.url)[1] == {"agent": "check that the job runs"}


def test_the_doctor_misses_the_peers_that_do_not_report(site):
    site.run([PYTHON, PUPPET], env=rank_variables(0, 2, free_port()))
    until(site.states)
    assert "run every host under rankwatch" in doctor(site)[1]["peers"]


def test_where_ptrace_is_denied_the_worker_reports_its_own_stacks(site):
    without = [needs.program("setpriv"), "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0)
    site.start([*without, *RANKWATCH, "run", "--", *torchrun(1), PUPPET])
    (rank,) = site.ranks(1)
    until(site.states)
    rank.do("ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")  # PR_SET_DUMPABLE
    stacks = [*RANKWATCH, "stacks", "--native", site.url]
    shown = until(lambda: "obey (" in (text := subprocess.check_output(stacks, text=True)) and text)
    assert "ptrace is denied; add the capability SYS_PTRACE" in shown
    until(lambda: "SYS_PTRACE" in doctor(site, site.url)[1].get("ptrace", ""))
    rank.begin("hold_gil()")
    until(lambda: site.states() == {0: "gil"})
    until(lambda: "SYS_PTRACE" in site.get("/stacks?rank=0").text)
