"""Agents list themselves in a directory, and a real Prometheus finds them there."""

import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time

import pytest

from rankwatch.agent.metrics import targets
from rankwatch.demo.processes import free_port
from rankwatch.options import parse_address
from tests.harness import examples, slurm
from tests.harness.client import PROMETHEUS
from tests.harness.site import PUPPET, RANKWATCH, rank_variables
from tests.harness.site_wide import listed
from tests.harness.waiting import becomes, until

# A rank that never gets as far as torch starts at once. It runs the line that it is sent.
RANK = [sys.executable, "-c", "import rankwatch; rankwatch.start(); exec(input())"]


def quick_job(site, run, *options, **popen):
    env = rank_variables(0, 1, free_port())
    job = site.run(RANK, f"--run={run}", *options, env=env, stdin=subprocess.PIPE, **popen)
    until(lambda: site.is_up() and site.get(f"/health?run={run}").status == 200)
    return job


def end(job, code="pass"):
    job.process.stdin.write(code.encode() + b"\n")
    job.process.stdin.close()


def checks(site, *arguments, env=None):
    asked = site.start([*RANKWATCH, "doctor", "--json", *arguments], env)
    asked.wait()
    return [check for check in json.loads(asked.output) if check["name"] == "targets"]


def test_prometheus_finds_a_slurm_job_and_an_early_crash_and_sees_both_end(tmp_path):
    with slurm.cluster(tmp_path, nodes=3) as cluster, contextlib.ExitStack() as later:
        root = examples.container("prometheus", cluster.directory / "prometheus")
        directory = root / "etc/prometheus/targets"
        directory.chmod(0o1777)
        env = {"RANKWATCH_TARGETS_DIR": directory}
        batch = cluster.submit("--nodelist=node[1-2]", slurm.SBATCH, PUPPET, env=env)
        crash = f"srun rankwatch run -- python -c '{RANK[-1]}' <<END\nraise ValueError\nEND"
        alone = rank_variables(0, 1, 29500)
        crashed = cluster.submit("--nodelist=node3", "--wrap", crash, user="bob", env=env | alone)
        until(lambda: "waiting up to 60 s for a last scrape" in crashed.output)

        watched = later.enter_context(examples.prometheus(root))
        ranks = cluster.ranks(2)
        assert crashed.wait() == "FAILED"

        def running():
            found = watched.query('torch_worker_state{state="running"} == 1')
            return {labels["instance"]: (labels["run"], labels["rank"]) for labels, _ in found}

        first, second = (node.address for node in cluster.nodes[:2])
        becomes(running, {first: (batch.id, "0"), second: (batch.id, "1")})
        assert listed(directory) == [first, second]
        for rank in ranks:
            rank.close()
        assert batch.wait() == "COMPLETED"
        assert [path.name for path in directory.iterdir()] == [".gitignore"]
        assert " warning: " not in batch.output

        becomes(lambda: watched.api("targets")["activeTargets"], [])
        # By the last evaluation, every agent's series had gone.
        until(lambda: not watched.query("last_over_time(rankwatch_live_workers[3s])"))
        last = watched.query("last_over_time(torch_worker_state[1h]) == 1")
        states = sorted((labels["run"], labels["state"]) for labels, _ in last)
        assert states == [(batch.id, "exited"), (batch.id, "exited"), (crashed.id, "failed")]
        alerts = {(labels["run"], labels["alertname"]) for labels, _ in watched.alerts_so_far()}
        assert (crashed.id, "TorchWorkerUnhealthy") in alerts
        assert not any(run != crashed.id or name == "RankwatchAgentDown" for run, name in alerts)


def test_jobs_share_one_target_which_outlives_a_killed_agent_but_not_the_last_job(site):
    directory = site.directory / "new/targets"
    option = f"--targets-dir={directory}"
    first = quick_job(site, "first", option, umask=0o077)
    becomes(lambda: listed(directory), [site.address])
    (path,) = directory.iterdir()
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, directory, directory.parent)]
    assert modes == [0o644, 0o755, 0o755]
    second, unlisted = quick_job(site, "second", option), quick_job(site, "unlisted")

    before = path.stat().st_ino
    os.kill(site.agent_pid(), signal.SIGKILL)
    until(lambda: path.stat().st_ino != before)
    assert list(directory.iterdir()) == [path]

    # Nothing has scraped the agent, and it does not wait for a first scrape after a clean end.
    end(first)
    end(second)
    assert (first.wait(), second.wait()) == (0, 0)
    assert "last scrape" not in first.output
    (check,) = checks(site, site.address)
    assert check["detail"] == f"listed as {site.address} in {directory}"
    assert listed(directory) == [site.address]
    end(unlisted)
    assert unlisted.wait() == 0
    until(lambda: not site.is_up())
    assert list(directory.iterdir()) == []


def test_a_cancelled_job_and_a_crash_that_nobody_scrapes_leave_no_file(site, other_site):
    directory = site.directory / "targets"
    cancelled = quick_job(site, "cancelled", f"--targets-dir={directory}")
    crashed = quick_job(other_site, "crashed", f"--targets-dir={directory}", "--linger=1s")
    becomes(lambda: listed(directory), sorted([site.address, other_site.address]))
    end(crashed, "raise ValueError")
    assert crashed.wait() == 1
    assert listed(directory) == [site.address]
    site.signal_all(signal.SIGTERM)  # as scancel does
    assert cancelled.wait() == -signal.SIGTERM
    becomes(lambda: list(directory.iterdir()), [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_under_slurm_sigterm_to_every_process_still_leaves_a_last_scrape(site, number):
    """SIGINT is a person at the terminal, who should not be kept waiting."""
    directory, site.env["SLURM_JOB_ID"] = site.directory / "targets", "5"
    job = quick_job(site, "llm", f"--targets-dir={directory}")
    site.metrics(PROMETHEUS)
    site.signal_all(number)
    if number == signal.SIGTERM:
        until(lambda: "for a last scrape" in job.output)
        assert site.metrics(PROMETHEUS).value("torch_job_event_info", event="cancelled") == 1
    assert job.wait() == -number
    assert ("for a last scrape" in job.output) == (number == signal.SIGTERM)
    site.metrics(PROMETHEUS)
    becomes(lambda: list(directory.iterdir()), [])


def test_a_service_is_listed_while_it_runs_and_clears_up_after_killed_agents(site):
    directory = site.directory / "targets"
    directory.mkdir()
    abandoned, renewed = (
        directory / targets.file_name(host, parse_address("127.0.0.1:1"), directory)
        for host in ("lost", "alive")
    )
    not_ours, long_ago = directory / "rankwatch-nodes.json", time.time() - 7200
    for path in (abandoned, renewed, not_ours):
        path.write_text("[]")
    for path in (abandoned, not_ours):
        os.utime(path, (long_ago, long_ago))
    agent = site.agent(f"--targets-dir={directory}")
    until(lambda: not abandoned.exists())
    (own,) = set(directory.iterdir()) - {renewed, not_ours}
    labels = {"__meta_rankwatch_hostname": socket.gethostname()}
    assert json.loads(own.read_text()) == [{"targets": [site.address], "labels": labels}]
    agent.process.terminate()
    assert agent.wait() == 0
    assert set(directory.iterdir()) == {renewed, not_ours}


def test_an_unwritable_directory_costs_one_warning(site, other_site):
    directory = f"{site.script('', 'file')}/targets"
    job = quick_job(site, "llm", f"--targets-dir={directory}", "--linger=1h")
    (check,) = checks(site, site.address)
    assert (check["result"], check["fix"]) == (
        "problem",
        "set --targets-dir or RANKWATCH_TARGETS_DIR to a writable directory",
    )
    assert checks(other_site, env={"RANKWATCH_TARGETS_DIR": directory}) == [check]
    end(job, "raise ValueError")
    code = f"import rankwatch; rankwatch.start(targets_dir={directory!r}, spawn_agent=False)"
    script = other_site.start([sys.executable, "-c", code])
    assert (job.wait(), script.wait()) == (1, 0)  # with no wait for a Prometheus that cannot come
    for started in (job, script):
        (warning,) = started.our_lines("warning")
        assert f"cannot write to {directory} (Not a directory)" in warning
        assert warning.endswith(check["fix"])
