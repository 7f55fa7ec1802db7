"""``--gpu-timing`` with the real probe and agent, on the model of NCCL."""

import sys

import pytest

from rankwatch.demo.processes import free_port
from tests.drill.case import JOBS, Case
from tests.harness import standin, training
from tests.harness.incidents import diagnose
from tests.harness.monitoring import monitoring
from tests.harness.site import torchrun
from tests.harness.waiting import becomes, until

# The script plays the agent too: it holds the agent's lock, as a read in flight does.
CAPTURE = """
    import fcntl, os, threading, time
    import torch, torch.distributed as dist
    import rankwatch
    from rankwatch.probe import session

    dist.init_process_group("nccl")
    rankwatch.start(gpu_timing=True, spawn_agent=False)
    dist.all_reduce(loss := torch.ones(4))
    while b"duration_ms" not in torch._read():
        time.sleep(0.02)
    directory = session.rank_info().journal
    permit = directory / "may-read-durations"
    assert permit.exists()

    def finish_read():
        while permit.exists():
            time.sleep(0.005)
        events.append("read")
        fcntl.flock(lock, fcntl.LOCK_UN)

    fcntl.flock(lock := os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    events = []
    threading.Thread(target=finish_read, daemon=True).start()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert events == ["read"] and not permit.exists()
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # other reads go on
        os.close(lock)
    assert permit.exists()
"""
SAYS_WHETHER_TIMED = """
    import os, torch.distributed as dist
    dist.init_process_group("nccl")
    print("TIMING", os.environ.get("TORCH_NCCL_ENABLE_TIMING"))
"""


def alone(site, script, **env):
    return [sys.executable, standin.RUN, site.script(script)], training.alone() | env


def start(site, command, backend, ranks=3):
    chosen = {"env": standin.variables(site, backend), "standin": standin.VERSIONS[backend]}
    case = Case(f"nccl_job {command}", ranks, threshold=60, options=("--gpu-timing",), **chosen)
    return case.start(site)


def test_a_late_start_times_existing_groups_and_a_capture_waits_for_a_read(site):
    job = site.start(*alone(site, CAPTURE))
    assert job.wait() == 0, job.output


@pytest.mark.parametrize(
    ("options", "env", "expected"),
    [
        ((), {}, "None"),
        ((), {"RANKWATCH_GPU_TIMING": "1"}, "1"),
        (("--gpu-timing",), {"TORCH_NCCL_ENABLE_TIMING": "0"}, "0"),
    ],
)
def test_timing_is_on_only_if_asked_for(site, options, env, expected):
    command, env = alone(site, SAYS_WHETHER_TIMED, **env)
    job = site.run(command, "--no-spawn-agent", *options, env=env)
    assert job.wait() == 0
    assert f"TIMING {expected}" in job.output


@pytest.mark.slow
@pytest.mark.parametrize("backend", standin.VERSIONS)
def test_no_read_of_durations_spoils_a_capture(site, backend):
    job = start(site, "frequent_captures", backend, ranks=2)
    assert job.wait() == 0, job.output
    assert standin.reads(site, "entries").count(1) >= 2
    assert backend == "nccl2" or not standin.reads(site, "entries", "probe")


@pytest.mark.slow
@pytest.mark.parametrize("backend", standin.VERSIONS)
def test_a_slow_gpu_is_named_and_the_ranks_that_pass_its_delay_on_are_not(
    site, other_site, backend
):
    hosts, port = [site, other_site], free_port()
    script = standin.RUN, JOBS / "nccl_job.py", "slow_gpu_in_mesh"
    with monitoring(*hosts) as watched:
        for index, host in enumerate(hosts):
            launcher = torchrun(2, "--nnodes=2", f"--node-rank={index}", port=port)
            env = standin.variables(site, backend)
            host.run([*launcher, *script], "--run=llm", "--gpu-timing", env=env)
        (alert,) = until(lambda: watched.notifications, 150)[0]["alerts"]
        assert (alert["labels"]["alertname"], alert["labels"]["rank"]) == ("TorchStraggler", "1")
        assert "on its GPU. That loses" in alert["annotations"]["description"]

        def highest_scores():
            found = watched.query("max_over_time(torch_worker_straggler_score[10m])")
            return {int(labels["rank"]): value for labels, value in found}

        becomes(highest_scores, {0: 0, 1: pytest.approx(0.2, rel=0.2), 2: 0, 3: 0})
    for host in hosts:
        (slow,) = diagnose(host.url)["stragglers"]
        assert (slow["rank"], slow["activity"], slow["site"]) == (1, "gpu", None)
