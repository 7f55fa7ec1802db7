"""Whatever befalls the agent, the worker or the host, training ends as it does without us."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.monitoring import monitoring
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, rank_variables
from tests.harness.training import alone, baseline, begin, outcome, step
from tests.harness.waiting import becomes, until

ONE, BOTH = {0: "running"}, {0: "running", 1: "running"}
COMPLETED = "torch_collectives_completed_total"


@pytest.fixture(autouse=True)
def _no_wait_for_a_last_scrape(site):
    site.env["RANKWATCH_LINGER"] = "1s"


def kill_agent(site, number):
    before = site.agent_pid()
    os.kill(before, number)
    until(lambda: site.agent_pid() != before and site.is_up())


def stop_agent(site, *jobs):
    """Stop the agent, and wait until a job has continued it.

    The stop itself is too short to be observed reliably.
    """
    agent = psutil.Process(site.agent_pid())
    agent.suspend()
    until(lambda: any("stopped by a signal" in job.output for job in jobs))
    assert agent.status() != psutil.STATUS_STOPPED


def holds_for(seconds, check):
    """Assert ``check`` throughout ``seconds``, for a fault whose duration is what is tested."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert check()
        time.sleep(0.1)


def test_an_agent_that_is_killed_stopped_or_suspended_with_its_job_pages_nobody(site):
    port = free_port()
    jobs = [site.run([PYTHON, PUPPET], env=rank_variables(n, 2, port)) for n in (0, 1)]
    with monitoring(site) as watched:
        ranks = begin(site.ranks(2))
        until(lambda: len(watched.query('torch_worker_state{state="running"} == 1')) == 2)
        for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
            kill_agent(site, number)
            step(ranks)
            assert site.states() == BOTH

        # Stop the ranks, then the agent, and last their launchers, as a slow scheduler would.
        ranks[0].do("import rankwatch; (phase := rankwatch.phase('save', 6)).__enter__()")
        until(lambda: site.metrics().select("torch_worker_phase", phase="save"))
        agent = psutil.Process(site.agent_pid())
        for rank in ranks:
            rank.signal(signal.SIGSTOP)
        agent.suspend()
        until(lambda: agent.status() == psutil.STATUS_STOPPED)
        holds_for(3, lambda: agent.status() == psutil.STATUS_STOPPED)
        site.signal_all(signal.SIGSTOP)
        holds_for(3, lambda: agent.status() == psutil.STATUS_STOPPED)
        # Resume in an explicit order, because process ids wrap, and an agent that resumes before
        # its ranks rightly finds them frozen.
        for pid in [*(job.process.pid for job in jobs), *(rank.pid for rank in ranks), agent.pid]:
            os.kill(pid, signal.SIGCONT)
        site.signal_all(signal.SIGCONT)
        holds_for(0.6, lambda: site.metrics().reasons() == {})
        ranks[0].do("phase.__exit__()")
        assert not any("by a signal" in job.output for job in jobs)

        stop_agent(site, *jobs)
        assert (site.agent_pid(), site.states()) == (agent.pid, BOTH)
        assert outcome(ranks, *jobs) == baseline(2)
        assert watched.query('count_over_time(ALERTS{severity="critical"}[1h])') == []
        assert watched.pages() == []
    assert site.saved(complete=False) == []


def test_a_rank_without_a_launcher_supervises_the_agent_itself(site):
    needs.torch_at_least(2, 10)  # before that, start() after init finds the recorder off
    if sys.executable != PYTHON:
        pytest.skip("start() needs rankwatch's own environment")
    job = site.start([PYTHON, PUPPET], alone())
    ranks = begin(site.ranks(1))
    ranks[0].do("import rankwatch; rankwatch.start()")
    becomes(site.states, ONE)
    until(lambda: site.metrics().value(COMPLETED))
    stop_agent(site, job)
    kill_agent(site, signal.SIGKILL)
    assert site.states() == ONE
    assert outcome(ranks, job) == baseline(1)


def test_forks_loaders_thousands_of_groups_and_an_exit_in_the_middle_of_a_request(site):
    needs.torch_at_least(2, 8)
    job = site.run([PYTHON, PUPPET], env=alone())
    (rank,) = ranks = begin(site.ranks(1))
    rank.do("os.waitpid(os.fork() or os._exit(0), 0)")
    loader = "torch.utils.data.DataLoader(range(9), num_workers=2, generator=torch.Generator())"
    assert rank.do(f"result = int(sum({loader}))") == 36
    becomes(site.states, ONE)

    rank.do("early = dist.new_group([0], group_desc='early')")
    rank.do("""
        for _ in range(2000):
            group = dist.new_group([0])
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)
        late = dist.new_group([0], group_desc='late')
        dist.barrier(), dist.barrier(early), dist.barrier(late)
        """)
    assert list(site.runtime.glob("*/worker-*/sequel"))
    counts = {"0": 3, "1": 1, "2002": 1}
    # Naming groups takes a read of the entries, and the churn has spent the budget for those.
    becomes(lambda: site.get("/trace?rank=0").status, 200)
    becomes(lambda: site.metrics().by("group", COMPLETED), counts)
    kill_agent(site, signal.SIGKILL)
    becomes(lambda: site.metrics().by("group", COMPLETED), counts)

    rank.do("""
        import rankwatch, threading
        asked = threading.Event()
        rankwatch.register_source("slow", lambda: (asked.set(), time.sleep(3600)))
        """)
    until(lambda: "slow" in site.get("/sources").text)
    curl = [needs.program("curl"), "--noproxy", "*", f"{site.url}/sources/slow"]
    asking = site.start(curl)

    def is_asked():
        nonlocal asking
        has_ended = asking.process.poll() is not None
        found = rank.do("result = asked.wait(1)")
        if has_ended and not found:  # the agent does not ask a probe that is late
            asking = site.start(curl)
        return found

    until(is_asked)
    assert outcome(ranks, job) == baseline(1)
    assert site.saved(complete=False) == []


@pytest.mark.slow
def test_an_elastic_restart_with_the_recorder_off(site):
    ranks = site.puppets(1, env={"TORCH_FR_BUFFER_SIZE": "0"}, launcher=["--max-restarts=1"])
    begin(ranks)[0].begin("os._exit(3)")
    ranks = begin(site.ranks(1))
    until(lambda: site.metrics().value("torch_worker_info", attempt=1))
    becomes(lambda: len(list(site.runtime.glob("*/worker-*"))), 1)
    assert outcome(ranks, site.job) == baseline(1)


def test_a_disk_that_fills_up_in_the_middle_of_the_run(site):
    disk = site.directory / "disk"
    disk.mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mounted += ['mount -t tmpfs -o size=2m none "$0" && exec "$@"', str(disk)]
    if subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("cannot mount a small file system here")
    directories = {
        "RANKWATCH_RUNTIME_DIR": f"{disk}/run",
        "RANKWATCH_INCIDENT_DIR": f"{disk}/saved",
    }
    command = [*mounted, *RANKWATCH, "run", "--", PYTHON, PUPPET]
    job = site.start(command, {**alone(), **directories})
    (rank,) = ranks = begin(site.ranks(1))
    becomes(site.states, ONE)
    seen = site.runtime = Path(f"/proc/{job.process.pid}/root{disk}/run")
    with pytest.raises(OSError, match="No space left"):
        (seen / "filler").write_bytes(bytes(4 << 20))

    rank.do("for _ in range(100): dist.destroy_process_group(dist.new_group([0]))")
    assert site.get("/incidents", method="POST").status != 500
    kill_agent(site, signal.SIGKILL)
    rank.do("import rankwatch; rankwatch.phase('save').__enter__()")
    until(lambda: site.metrics().select("torch_worker_phase", phase="save"))
    becomes(site.states, ONE)

    second = site.start(["nsenter", "-U", "-m", "--preserve-credentials", f"-t{job.process.pid}",
                         *RANKWATCH, "run", "--", "sh", "-c", "exit 7"], directories)  # fmt: skip
    assert second.wait() == 7
    (warning,) = second.our_lines("warning")
    assert "set --runtime-dir" in warning
    assert outcome(ranks, job) == baseline(1)
    assert "is not exported" not in job.output


def test_the_wall_clock_jumps_both_ways(site):
    needs.torch_at_least(2, 8)
    faketime = [needs.program("faketime"), "-m", "now", "printenv", "LD_PRELOAD"]
    offset = site.directory / "offset"
    offset.write_text("+0")
    # libfaketime 0.9.10 breaks the system call behind time.sleep.
    sleep = "import select, time; time.sleep = lambda seconds: select.select([], [], [], seconds)"
    site.env |= {
        "PYTHONPATH": os.path.dirname(site.script(sleep, "path/sitecustomize.py")),
        "LD_PRELOAD": subprocess.check_output(faketime, text=True).strip(),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_CACHE_DURATION": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }
    port = free_port()
    jobs = [site.run([PYTHON, PUPPET], env=rank_variables(n, 2, port)) for n in (0, 1)]
    ranks = begin(site.ranks(2))
    until(lambda: len(site.metrics().select(COMPLETED)) == 2)
    for days in (2, -2):
        ranks[0].do("work = dist.barrier(async_op=True)")
        began = time.monotonic()
        offset.with_name("next").write_text(f"{days:+}d")
        offset.with_name("next").replace(offset)
        until(
            lambda d=days: round((ranks[1].do("result = time.time()") - time.time()) / 86400) == d
        )
        becomes(lambda: site.get("/trace?rank=0").status, 200)
        oldest = "torch_collective_oldest_in_flight_seconds"
        age = until(lambda oldest=oldest: site.metrics().value(oldest, rank=0))
        assert age < time.monotonic() - began + 600
        becomes(site.states, BOTH)
        ranks[1].do("dist.barrier()")
        ranks[0].do("work.wait()")
        becomes(lambda: site.metrics().in_flight(0), {})
    assert outcome(ranks, *jobs) == baseline(2)
    assert site.saved(complete=False) == []


def test_a_reused_pid_is_taken_for_neither_the_agent_nor_a_worker(site):
    """The files that a killed job left behind name a process that has nothing to do with it."""
    bystander = psutil.Process(site.start(["sleep", "3600"]).process.pid)
    bystander.suspend()
    agent_dir = site.runtime / site.address
    left = agent_dir / f"worker-{bystander.pid}-00000000"
    left.mkdir(parents=True)
    agent_dir.chmod(0o700)
    (agent_dir / "agent.json").write_text(json.dumps({"pid": bystander.pid}))
    events = [
        {"event": "hello", "pid": bystander.pid, "at": time.monotonic()},
        {"event": "identity", "run": "old", "rank": 5, "joined": True},
    ]
    (left / "journal").write_text("".join(json.dumps(event) + "\n" for event in events))
    job = site.run([PYTHON, PUPPET], env=alone())
    ranks = begin(site.ranks(1))
    becomes(site.states, ONE)
    assert not left.exists()
    assert outcome(ranks, job) == baseline(1)
    assert bystander.status() == psutil.STATUS_STOPPED
