"""Jobs that nobody has changed, on a host where ``rankwatch env`` is in force."""

import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import site_wide
from tests.harness.client import PROMETHEUS, blame
from tests.harness.site import PUPPET, RANKWATCH, ROOT, join, rank_variables, torchrun
from tests.harness.training import alone, baseline, begin, outcome
from tests.harness.waiting import becomes, until

# A rank that never gets as far as torch starts at once.
QUICK = [sys.executable, "-c", "import rankwatch; rankwatch.start(); input()"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The site's rankwatch, and a user's Python that lacks it."""
    directory = tmp_path_factory.mktemp("installed")
    rankwatch = site_wide.with_an_older_kernel(site_wide.site_installation(directory / "site"))
    return rankwatch, site_wide.users_python(directory)


@pytest.fixture
def python(site, installed):
    rankwatch, users_python = installed
    site.script("import sys; sys.mine = True", "mine/sitecustomize.py")
    site.script("raise SystemExit('this is not for the agent')", "mine/aiohttp.py")
    site.env |= {"PYTHONPATH": str(site.directory / "mine"), "RANKWATCH_LINGER": "1s"}
    flags = "--listen=127.0.0.1:0", f"--targets-dir={site.directory / 'targets'}"
    site_wide.switch_on(site, *flags, rankwatch=rankwatch)
    return users_python


def agents(site, count=1):
    return site_wide.listed_agents(site.directory / "targets", count)


def says(site, command, **env):
    started = site.start(command, env)
    started.wait()
    return started.output


def quick_job(site, **env):
    return site.start(QUICK, alone() | env, stdin=subprocess.PIPE)


def end(job):
    job.process.communicate(b"\n")
    assert job.wait() == 0


def files(site):
    return [*site.runtime.glob("*"), *site.directory.glob("targets/*")]


def test_a_job_is_exported_from_a_venv_without_rankwatch(site, python):
    job = site.start([python, PUPPET], alone())
    ranks = begin(site.ranks(1))
    becomes(agents(site)[0].states, {0: "running"})
    assert ranks[0].do("import sys; result = sys.mine")
    assert outcome(ranks, job) == baseline(1)
    assert list(site.directory.glob("targets/*")) == []
    assert " warning: " not in job.output


def test_a_python_without_torch_imports_nothing_more(site, python):
    show = [python, "-c", "import sys; print(sorted(sys.modules), sys.path)"]
    assert says(site, show) == says(site, show, PYTHONPATH=str(site.directory / "mine"))


@pytest.mark.slow
def test_a_job_that_never_joins_a_group_or_opts_out_leaves_nothing(site, python):
    launch = [python, *torchrun(1)[1:], PUPPET]
    job = site.start([*launch, "--no-init"])
    (rank,) = site.ranks(1)
    assert [path.name[:8] for path in site.runtime.glob("*/*")] == ["launcher"]
    rank.close()
    assert (job.wait(), files(site)) == (0, [])

    job = site.run(launch, env={"RANKWATCH_DISABLE": "1"})
    (rank,) = site.ranks(1)
    assert rank.do("import rankwatch, sys; rankwatch.start(); result = sys.mine")
    assert files(site) == []
    rank.close()
    assert (job.wait(), files(site)) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [[], [*RANKWATCH, "run", "--pause-limit=1h", "--"]])
def test_a_job_that_is_wrapped_or_calls_start_has_its_own_options(site, python, wrapper):
    call = "import rankwatch; rankwatch.start(run='mine', stuck_after=77)"
    script = site.script(f"{call}; import runpy; runpy.run_path({PUPPET!r}, run_name='__main__')")
    job = site.start([*wrapper, python, *torchrun(1)[1:], script])
    (rank,) = site.ranks(1)
    (agent,) = agents(site)
    becomes(lambda: agent.metrics().by("run", "rankwatch_stuck_after_seconds"), {"mine": 77})
    assert len(list(site.runtime.glob("*/launcher-*"))) == 1
    rank.close()
    assert (job.wait(), job.our_lines("warning")) == (0, [])
    assert list(site.directory.glob("targets/*")) == []


@pytest.mark.parametrize(("version", "is_used"), [("0.0.9", False), ("0.10.0", True)])
def test_of_the_sites_release_and_the_venvs_the_later_is_used(site, python, version, is_used):
    site.script(f'__version__ = "{version}"', "mine/rankwatch/__init__.py")
    shown = says(site, [python, "-c", "import rankwatch; print(rankwatch.__version__)"])
    assert (shown.strip() == version) is is_used


def test_a_command_that_lacks_a_library_in_the_venv_runs_on_the_sites_python(site, python):
    site.script("import not_installed", "mine/msgspec.py")
    assert "none of your agents runs" in says(site, [*RANKWATCH, "stacks"])


def test_only_a_rank_is_told_that_its_torch_is_too_old(site, python):
    for name in ("__init__", "distributed/__init__", "distributed/distributed_c10d"):
        site.script("", f"mine/torch/{name}.py")
    command = [python, "-c", "import torch.distributed.distributed_c10d; print('ran')"]
    assert says(site, command) == "ran\n"
    assert "cannot follow torch" in says(site, command, RANK="0")


@pytest.mark.slow
def test_the_first_releases_wrapper_accepts_the_sites_variables(site, python):
    archive = subprocess.run(
        ["git", "archive", "85d3ae1", "exporter"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (site.directory / "old.tar").write_bytes(archive.stdout)
    shutil.unpack_archive(site.directory / "old.tar", site.directory / "old")
    env = {"PYTHONPATH": f"{site.env['PYTHONPATH']}:{site.directory / 'old/exporter'}"}
    job = site.run([python, PUPPET], env=alone() | env)
    (rank,) = site.ranks(1)
    becomes(agents(site)[0].states, {0: "running"})
    rank.close()
    assert job.wait() == 0


@pytest.mark.slow
def test_sigterm_is_a_cancellation_although_nobody_saw_the_exit_status(site, python):
    job = site.start([python, PUPPET], alone() | {"RANKWATCH_LINGER": "1h"})
    (rank,) = site.ranks(1)
    (agent,) = agents(site)
    becomes(agent.states, {0: "running"})
    (directory,) = site.runtime.iterdir()
    os.kill(pid := json.loads((directory / "agent.json").read_text())["pid"], signal.SIGSTOP)
    rank.begin("hold_gil()")
    rank.signal(signal.SIGTERM)
    assert job.wait() == -signal.SIGTERM
    os.kill(pid, signal.SIGCONT)
    until(lambda: "info: killed by SIGTERM" in (directory / "agent.log").read_text())


@pytest.mark.parametrize(
    ("fault", "how", "method"),
    [
        ("raise ValueError('nan')", "raised ValueError", "fork"),
        pytest.param("sys.exit(3)", "exited with status 3", "fork", marks=pytest.mark.slow),
        pytest.param(
            "raise ValueError('nan')", "raised ValueError", "spawn", marks=pytest.mark.slow
        ),
        pytest.param("sys.exit(3)", "exited with status 3", "spawn", marks=pytest.mark.slow),
    ],
)
def test_a_failure_under_mp_spawn_pages_although_the_agent_sees_both_ends_at_once(
    site, python, fault, how, method
):
    spawner = site.script(site_wide.SPAWNER.replace("fork", method))
    site.start([python, spawner, "--no-init"], alone() | {"RANKWATCH_LINGER": "1h"})
    ranks = join(site.ranks(2))
    (agent,) = agents(site)
    becomes(lambda: agent.metrics(PROMETHEUS).states(), {0: "running", 1: "running"})
    (directory,) = site.runtime.iterdir()
    os.kill(pid := json.loads((directory / "agent.json").read_text())["pid"], signal.SIGSTOP)
    ranks[1].begin(fault)
    until(lambda: not any(os.path.exists(f"/proc/{rank.pid}") for rank in ranks))
    os.kill(pid, signal.SIGCONT)
    scrape = functools.partial(agent.metrics, PROMETHEUS)
    (page,) = until(lambda: scrape().select("torch_job_page", alert="TorchRankCulprit"))
    assert (page.labels["rank"], page.labels["cause"]) == ("1", "dead")
    assert how in scrape().select("torch_job_page_text")[0].labels["summary"]


def test_slurm_jobs_have_an_agent_each_which_the_commands_find(site, python):
    (old := site.runtime / "127.0.0.1:0@3").mkdir(parents=True)
    os.utime(old, (0, 0))
    assert "none of your agents runs" in says(site, [*RANKWATCH, "stacks"])
    first, second = (quick_job(site, SLURM_JOB_ID=number) for number in "12")
    found = agents(site, 2)
    assert not old.exists()
    several = says(site, [*RANKWATCH, "diagnose", ":0"])
    assert all(agent.address in several for agent in found), several
    assert "<string>" in says(site, [*RANKWATCH, "stacks", "--run=2"])
    end(second)
    checks = json.loads(says(site, [*RANKWATCH, "doctor", "--json"], RANKWATCH_LISTEN=""))
    details = {check["name"]: check["detail"] for check in checks}
    assert details["agent"] == f"answers at {agents(site)[0].url}"
    assert "every torch job is exported" in details["site"]
    end(first)


def test_a_job_whose_port_is_taken_says_so_and_lists_another(site, python):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        job = quick_job(site, RANKWATCH_LISTEN=address)
        (agent,) = agents(site)
        becomes(agent.states, {0: "initializing"})
        (warning,) = until(lambda: job.our_lines("warning"))
        assert f"this job's agent is on port {agent.address.partition(':')[2]}" in warning
        end(job)
    job = quick_job(site, RANKWATCH_LISTEN=address)
    assert agents(site)[0].address == address
    end(job)


@pytest.mark.slow
def test_hosts_find_each_other_also_after_an_agent_restarts(site, python):
    port = free_port()
    for n in range(2):
        own = {"RANKWATCH_RUNTIME_DIR": str(site.runtime / str(n)), "RANKWATCH_STUCK_AFTER": "3s"}
        site.start([python, PUPPET, "--no-init"], rank_variables(n, 2, port) | own)
    ranks, found = join(site.ranks(2)), agents(site, 2)
    for agent in found:
        until(lambda agent=agent: len(agent.get("/health").json()["workers"]) == 2)
    (file,) = site.runtime.glob("1/*/agent.json")
    os.kill(killed := json.loads(file.read_text())["pid"], signal.SIGKILL)
    until(lambda: json.loads(file.read_text())["pid"] != killed)
    ranks[0].begin("dist.barrier()")
    for agent in found:
        until(agent.is_up)
        becomes(lambda agent=agent: blame(agent.verdict()), {1: "absent"})
    assert site_wide.listed(site.directory / "targets") == [agent.address for agent in found]
