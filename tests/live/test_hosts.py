"""One job across several agents, each with its own port and directory as on separate hosts."""

import contextlib
import os
import signal
import subprocess

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.client import blame, from_all
from tests.harness.monitoring import monitoring
from tests.harness.site import PUPPET, RANKWATCH, Site, join, together, torchrun
from tests.harness.waiting import becomes, until

BARRIER = "def meet():\n  dist.barrier()\nmeet()"
LOAD = "def load_batch():\n  time.sleep(3600)\nload_batch()"


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Site(tmp_path / name))) for name in "abc"]


def launch(hosts, *options, script=(), per_host=1):
    """The first host has rank 0 and the job's store."""
    needs.torch_at_least(2, 8)
    port = free_port()
    for index, host in enumerate(hosts):
        launcher = torchrun(per_host, f"--nnodes={len(hosts)}", f"--node-rank={index}", port=port)
        host.job = host.run([*launcher, PUPPET, *script], "--run=llm", *options)
    return [rank for host in hosts for rank in host.ranks(per_host)]


def launch_in_step(hosts, *options, **more):
    return join(launch(hosts, *options, script=["--no-init"], **more))


def meet(hosts, size, headers=None):
    for host in hosts:
        until(lambda host=host: len(host.get("/health", headers).json()["workers"]) == size)


def culprits(host):
    return host.metrics().label_by_rank("cause", "torch_job_culprit_info")


def test_any_agent_answers_for_the_whole_job_and_one_exports_the_verdict(hosts):
    hosts = hosts[:2]
    ranks = launch_in_step(hosts, "--stuck-after=4s", per_host=2)
    meet(hosts, 4)
    ranks[2].begin(LOAD)
    for rank in (ranks[0], ranks[1], ranks[3]):
        rank.begin(BARRIER)
    becomes(lambda: sorted(map(culprits, hosts), key=len), [{}, {2: "absent"}])
    # Wait for the incident, because reading its native stacks pauses a rank.
    until(lambda: hosts[0].saved() + hosts[1].saved())
    becomes(hosts[0].states, {0: "stuck", 1: "stuck", 2: "idle", 3: "stuck"})
    for host in hosts:
        verdict = host.answer("/diagnosis", from_all).json()
        assert (verdict["status"], verdict["victims"]) == ("stuck", [0, 1, 3])
        assert verdict["culprits"][0]["site"] == "train.py:2"
        assert verdict["summary"].endswith("it is in load_batch (train.py:2)")
        assert sorted(host.answer("/trace", from_all).json()["ranks"]) == ["0", "1", "2", "3"]
        assert host.answer("/trace?rank=3").json()["entries"][-1]["retired"] is False
        becomes(host.states, {0: "stuck", 1: "stuck", 2: "idle", 3: "stuck"})
        # A client without access gets the same verdict, from the agent's cache.
        becomes(lambda host=host: blame(host.verdict({"Host": "elsewhere"})), {2: "absent"})
    if needs.torch_release() >= (2, 10):
        becomes(lambda: hosts[0].get("/wait-counters").json()["no_data"], [])

    command = [*RANKWATCH, "stacks", hosts[0].url]
    shown = until(
        lambda: "unavailable" not in (text := subprocess.check_output(command, text=True)) and text
    )
    heads = [line for line in shown.splitlines() if "MainThread" in line]
    assert heads == ["rank 2, thread MainThread", "ranks 0, 1 and 3, thread MainThread"]
    command = [*RANKWATCH, "diagnose", "--tables", hosts[1].address]

    def diagnosed():
        done = subprocess.run(command, text=True, capture_output=True)
        return done.returncode, done.stdout.partition("\n")[0], "Collectives:" in done.stdout

    becomes(diagnosed, (1, verdict["summary"], True))
    (incident,) = until(lambda: hosts[0].saved() + hosts[1].saved())
    assert {f"rank_{rank}" for rank in range(4)} <= {path.name for path in incident.iterdir()}
    assert not any(host.job.our_lines("warning") or "c10d" in host.job.output for host in hosts)


def test_with_rank_0_its_host_and_the_store_cut_off_another_agent_takes_over(hosts):
    ranks = launch_in_step(hosts, "--stuck-after=4s")
    meet(hosts, 3)
    if needs.torch_release() >= (2, 10):
        assert "<hidden>" in hosts[1].answer("/store?prefix=rankwatch/secret").text
    hosts[0].signal_all(signal.SIGSTOP)
    becomes(lambda: hosts[1].get("/health").json()["no_data"], [0])
    assert hosts[1].saved(False) + hosts[2].saved(False) == []
    for rank in ranks[1:]:
        rank.begin(BARRIER)
    becomes(lambda: sorted(map(culprits, hosts[1:]), key=len), [{}, {0: "unreachable"}])
    # Whichever agent leads, its incident must be on disk and known to the other agent before one of
    # them is killed.
    until(lambda: hosts[1].saved(False) + hosts[2].saved(False))
    until(lambda: all(list(host.runtime.glob("*/*/covered")) for host in hosts[1:]))

    # An agent that starts again still knows its peers.
    crashed = hosts[2].agent_pid()
    os.kill(crashed, signal.SIGKILL)
    until(lambda: hosts[2].agent_pid() != crashed and hosts[2].is_up())
    becomes(lambda: (blame(v := hosts[2].verdict()), v["no_data"]), ({0: "unreachable"}, [0]))
    stacks = hosts[2].answer("/stacks?format=json", lambda r: len(r.json()["ranks"]) >= 2).json()
    assert (sorted(stacks["ranks"]), stacks["no_data"]) == (["1", "2"], [0])
    assert f"{hosts[0].url} gave no answer" in stacks["errors"]["0"]

    assert "is gone" in hosts[2].get("/store").text
    assert len(until(lambda: hosts[1].saved(False) + hosts[2].saved(False))) == 1

    hosts[0].signal_all(signal.SIGCONT)
    ranks[0].do(BARRIER)
    becomes(lambda: list(map(culprits, hosts)), [{}] * 3)


def test_with_a_token_the_agents_still_reach_each_other_and_nobody_else_does(hosts, tmp_path):
    (tmp_path / "token").write_text("sesame")
    hosts, token = hosts[:2], {"Authorization": "Bearer sesame"}
    launch(hosts, f"--token-file={tmp_path / 'token'}")
    meet(hosts, 2, token)
    becomes(lambda: hosts[0].get("/stacks?rank=1", token).status, 200)
    assert hosts[0].get("/health").json()["no_data"] == [1]
    assert hosts[0].get("/peer/roster", method="POST").status == 403
    assert hosts[0].get("/peer/roster", token, "POST").status == 403
    command = [*RANKWATCH, "stacks", hosts[0].url]
    assert subprocess.run(command, capture_output=True).returncode == 2
    subprocess.run([*command, "--token-file", tmp_path / "token"], check=True)


def test_a_rank_on_another_host_that_never_reaches_rendezvous(hosts):
    hosts = hosts[:2]
    ranks = launch(hosts, "--stuck-after=4s", script=["--no-init"])
    ranks[0].begin("dist.init_process_group('gloo')")
    ranks[1].begin(LOAD)
    becomes(lambda: sorted(map(culprits, hosts), key=len), [{}, {1: "init"}])
    assert hosts[0].metrics().value("torch_worker_rendezvous_seconds", rank=0) > 4
    assert hosts[0].answer("/diagnosis", from_all).json()["culprits"][0]["site"] == "train.py:2"


@pytest.mark.parametrize(
    "code",
    ["os.kill(os.getpid(), signal.SIGKILL)", pytest.param("sys.exit(0)", marks=pytest.mark.slow)],
)
def test_a_death_on_one_host_is_one_page(hosts, code):
    hosts = hosts[:2]
    with monitoring(*hosts) as watched:
        ranks = launch(hosts)
        meet(hosts, 2)
        together(ranks, BARRIER)
        until(lambda: len(watched.query("torch_worker_info")) == 2)
        ranks[0].begin(BARRIER)
        ranks[1].begin(code)
        (alert,) = watched.first_page()["alerts"]
        labels = [alert["labels"][name] for name in ("alertname", "rank", "cause")]
        assert labels == ["TorchRankCulprit", "1", "dead"]
        until(lambda: len(watched.query("max_over_time(up[5s]) == 0")) == 2)
        assert len(watched.notifications) == 1
    assert len(hosts[0].saved() + hosts[1].saved()) == 1


def test_a_job_that_is_cancelled_on_one_host_first_pages_nobody(hosts):
    hosts = hosts[:2]
    with monitoring(*hosts) as watched:
        ranks = launch(hosts)
        meet(hosts, 2)
        until(lambda: len(watched.query("torch_worker_info")) == 2)
        ranks[0].begin(BARRIER)
        hosts[1].job.process.terminate()
        assert hosts[0].job.wait() == 1
        until(lambda: len(watched.query("max_over_time(up[5s]) == 0")) == 2)
        assert watched.alerts_so_far() == []
