"""The ways to launch a job: which processes are exported, and by which agent."""

import re
import signal
import socket
import sys

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.site import CLEAN_END, PUPPET, PYTHON, ROOT, rank_variables, together, torchrun
from tests.harness.waiting import becomes, until

BOTH = {0: "running", 1: "running"}
# `start()` needs rankwatch's own environment.
HERE = sys.executable
IMPORTS = f"""
import os, sys
sys.path.append({str(ROOT)!r})
import torch.distributed as dist, torch.multiprocessing as mp
from tests.harness.puppet import obey
"""
SPAWNER = """
def work(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    obey()

if __name__ == "__main__":
    %s
    mp.start_processes(work, (int(sys.argv[1]),), nprocs=2, start_method=sys.argv[2])
"""


def ends_cleanly(site, ranks, *jobs):
    for rank in ranks:
        rank.close()
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    assert not any(job.our_lines("warning") for job in jobs)
    until(lambda: not site.is_up())
    becomes(lambda: list(site.runtime.glob("*/*-*")), [])


def test_torchrun_exports_its_workers_and_none_of_their_helpers(site):
    port = free_port()
    job = site.run([*torchrun(2, port=port), PUPPET])
    ranks = site.ranks(2)
    together(
        ranks,
        """
        loaders = [
            iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=way))
            for way in ("fork", "spawn")
        ]
        [next(loader) for loader in loaders]
        """,
    )
    becomes(site.states, BOTH)
    assert len(list(site.runtime.glob("*/worker-*"))) == 2
    info = {s.labels["rank"]: s.labels for s in site.metrics().select("torch_worker_info")}
    assert info["1"]["run"] == f"{socket.gethostname()}:{port}"
    assert (info["1"]["local_rank"], info["1"]["attempt"]) == ("1", "0")
    assert info["1"]["torch_version"] == ranks[1].do("result = str(torch.__version__)")
    together(ranks, "del loaders; dist.barrier()")
    becomes(site.states, BOTH)
    for rank in ranks:
        rank.close()
    until(lambda: site.metrics().states() in ({}, {0: "exited", 1: "exited"}))
    until(lambda: not site.metrics().samples)
    ends_cleanly(site, ranks, job)


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.slow
def test_mp_spawn(site, method):
    script = site.script(IMPORTS + SPAWNER % "pass")
    job = site.run([PYTHON, script, str(free_port()), method])
    ranks = site.ranks(2)
    becomes(site.states, BOTH)
    assert len({worker["run"] for worker in site.get("/health").json()["workers"]}) == 1
    ends_cleanly(site, ranks, job)


def test_one_wrapper_per_rank_as_under_srun(site):
    script = site.script(
        IMPORTS
        + """
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
obey()
"""
    )
    url = f"tcp://127.0.0.1:{free_port()}"
    slurm = {"SLURM_JOB_ID": "4711", "SLURM_NTASKS": "2"}
    jobs = [
        site.run([PYTHON, script, url], env={**slurm, "SLURM_PROCID": n, "SLURM_LOCALID": n})
        for n in "01"
    ]
    ranks = site.ranks(2)
    becomes(site.states, BOTH)
    assert {worker["run"] for worker in site.get("/health").json()["workers"]} == {"4711"}
    ranks[0].close()
    assert jobs[0].wait() == 0
    becomes(site.states, {0: "exited", 1: "running"})
    ends_cleanly(site, ranks, *jobs)


def test_a_rank_that_has_not_joined_is_initializing(site):
    site.run([PYTHON, PUPPET], env=rank_variables(0, 2, free_port()))
    becomes(site.states, {0: "initializing"})


def test_start_before_or_after_init_and_twice(site):
    needs.torch_at_least(2, 10)  # before that, start() after init finds the recorder off
    script = site.script(
        IMPORTS
        + """
import rankwatch
if os.environ["RANK"] == "0":
    rankwatch.start(run="mine", stuck_after="2s")
dist.init_process_group("gloo")
rankwatch.start(run="mine", stuck_after=2)
obey()
"""
    )
    job = site.start([HERE, *torchrun(2)[1:], script])
    ranks = site.ranks(2)
    ranks[1].begin("dist.barrier()")
    becomes(site.states, {0: "idle", 1: "stuck"})
    becomes(lambda: site.get("/health?run=mine").status, 200)
    ranks[0].do("dist.barrier()")
    ranks[1].finish()
    ends_cleanly(site, ranks, job)


def test_start_in_the_parent_of_mp_spawn(site):
    script = site.script(IMPORTS + SPAWNER % "import rankwatch; rankwatch.start(run='mine')")
    job = site.start([HERE, script, str(free_port()), "spawn"])
    ranks = site.ranks(2)
    becomes(site.states, BOTH)
    assert site.get("/health?run=mine").status == 200
    ends_cleanly(site, ranks, job)


def test_importing_rankwatch_loads_neither_torch_nor_aiohttp(site):
    code = "import sys, rankwatch; sys.exit(len({'torch', 'aiohttp'} & set(sys.modules)))"
    assert site.start([HERE, "-c", code]).wait() == 0


def test_a_separate_agent_serves_two_jobs_and_outlives_them(site):
    agent = site.agent("--stuck-after=77s")
    first = site.puppets(1, "--run=first")
    job = site.run([*torchrun(1), PUPPET], "--run=second", "--stuck-after=9s")
    second = site.ranks(1)
    thresholds = "rankwatch_stuck_after_seconds"
    becomes(lambda: site.metrics().by("run", thresholds), {"first": 77, "second": 9})
    ambiguous = site.get("/stacks")
    assert ambiguous.status == 400
    assert "choose one with ?run=" in ambiguous.text
    assert site.get("/stacks?run=second").status == 200

    second[0].close()
    becomes(lambda: site.metrics().by("run", thresholds), {"first": 77})
    assert job.wait() == 0
    first[0].close()
    becomes(lambda: site.metrics().select("torch_worker_state"), [])
    assert site.is_up()
    agent.process.send_signal(signal.SIGTERM)
    assert agent.wait() == 0
    assert all(" rankwatch: run=" in line for line in agent.output.splitlines())
    assert re.search(f"run=second rank=0 info: {CLEAN_END}", agent.output)


def test_the_default_threshold_is_half_a_short_timeout(site):
    (rank,) = site.puppets(1, "--run=llm")
    rank.do("dist.new_group([0], timeout=timedelta(seconds=40))")
    of_group = "rankwatch_group_stuck_after_seconds"
    becomes(lambda: site.metrics().by("group", of_group), {"1": 20})
    assert site.metrics().value("rankwatch_stuck_after_seconds") == 300


def test_a_torch_that_does_not_record_gloo_reports_no_counts(site):
    if needs.torch_release() >= (2, 7):
        pytest.skip("needs torch 2.6")
    site.puppets(1)[0].do("dist.barrier()")
    supported = "rankwatch_collector_supported"
    becomes(lambda: site.metrics().value(supported, collector="collectives"), 0)
    assert site.metrics().select("torch_collectives_in_flight") == []
    assert "does not record gloo" in site.get("/trace?rank=0").text
