"""Jobs on real Slurm, and what its scheduler does to them."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from rankwatch.mixin.summaries import STATUS, Status
from tests.harness import slurm
from tests.harness.site import PUPPET, RANKWATCH, join
from tests.harness.waiting import becomes, until

TRAIN = "while True:\n  dist.all_reduce(torch.ones(1))\n  time.sleep(0.1)"
THRESHOLD = 6
NAME = 'gpt "big" {{ 1 }} ü'
# A rank that never gets as far as torch starts at once.
QUICK = "python -c 'import rankwatch, time; rankwatch.start(); time.sleep(3600)'"
# Without torchrun, which would cost as much as a rank.
RANKS = (
    "MASTER_ADDR=node1 MASTER_PORT=29500 WORLD_SIZE=2 srun --kill-on-bad-exit "
    f"rankwatch run -- sh -c 'RANK=$SLURM_PROCID exec python {PUPPET} --no-init'"
)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(nodes=1, interval="1s", **more):
            cluster = cleanup.enter_context(slurm.cluster(tmp_path, nodes, **more))
            return cluster, cleanup.enter_context(cluster.monitoring(interval))

        yield start


def submit(cluster, *words, **env):
    listed = {"RANKWATCH_TARGETS_DIR": cluster.targets, "RANKWATCH_STUCK_AFTER": THRESHOLD}
    return cluster.submit(f"--nodes={len(cluster.nodes)}", *words, env=listed | env)


def scraped_ranks(cluster, watched):
    """They join only now, since a job that waited for Prometheus after that would count as idle."""
    ranks = cluster.ranks(2)
    until(lambda: watched.query("up == 1"))
    return join(ranks)


def train(cluster, watched, ranks=None):
    ranks = ranks or scraped_ranks(cluster, watched)
    for rank in ranks:
        rank.begin(TRAIN)
    becomes(lambda: status(watched), Status.FINE)
    until(lambda: len(watched.query('torch_worker_state{state="running"} == 1')) == 2)
    return ranks


def status(watched):
    """The last that was recorded, as the dashboards show it."""
    found = watched.query(f"last_over_time({STATUS}[1h])")
    return Status(int(found[0][1])) if found else None


def stays(watched, expected, seconds):
    """Wait until the status has been that, and no alert has been pending, for so long."""
    history = f"min_over_time({STATUS}[{seconds}s]) == max_over_time({STATUS}[{seconds}s])"
    steady = f"{history} == {expected:d} and {STATUS} offset {seconds}s == {expected:d}"
    until(lambda: watched.query(f"({steady}) unless on () last_over_time(ALERTS[{seconds}s])"))


def nothing_has_fired(watched):
    fired = watched.query('last_over_time(ALERTS{alertstate="firing"}[1h])')
    return (fired, watched.notifications) == ([], [])


def ends_silently(cluster, watched, *, leaves_files=False):
    if not leaves_files:
        assert list(cluster.targets.iterdir()) == []
    until(lambda: not watched.query("rankwatch_run_live_workers"))
    watched.wait_for_evaluation()
    becomes(lambda: (status(watched), watched.query("ALERTS")), (Status.CANCELLED, []))
    assert nothing_has_fired(watched)


def serve(cluster):
    """An agent that runs outside any job, as a service of the jobs' user."""
    for node in cluster.nodes:
        node.start_as("alice", [*RANKWATCH, "agent", f"--targets-dir={cluster.targets}"])
        until(node.is_up)


def test_the_cluster_runs_each_users_tasks_behind_its_prolog(tmp_path):
    with slurm.cluster(tmp_path, nodes=1, task_prolog="echo export SITE=ours") as cluster:
        task = "srun sh -c 'echo $SITE $(hostname) $(whoami) $(rankwatch --version)'"
        jobs = {user: cluster.submit("--wrap", task, user=user) for user in slurm.USERS}
        for user, job in jobs.items():
            assert job.wait() == "COMPLETED"
            assert job.output.startswith(f"ours node1 {user} rankwatch ")


def test_suspending_resuming_and_cancelling_the_example_are_silent(start):
    cluster, watched = start(nodes=2, interval="2s")
    job = submit(cluster, slurm.SBATCH, PUPPET, "--no-init")
    train(cluster, watched)
    cluster.run("scontrol", "suspend", job.id)
    stays(watched, Status.SUSPENDED, THRESHOLD)
    assert not watched.query("rankwatch_live_workers")
    cluster.run("scontrol", "resume", job.id)
    stays(watched, Status.FINE, 4)
    assert len(list(cluster.targets.iterdir())) == 2
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    ends_silently(cluster, watched)
    assert list(cluster.home("alice").glob("incidents/*")) == []


@pytest.mark.parametrize("tracking", ["cgroup", pytest.param("linuxproc", marks=pytest.mark.slow)])
def test_a_service_agent_is_silent_about_a_suspended_job_and_its_cancellation(start, tracking):
    cluster, watched = start(config=[f"ProctrackType=proctrack/{tracking}"])
    serve(cluster)
    job = submit(cluster, "--ntasks=2", "--wrap", RANKS)
    train(cluster, watched)
    cluster.run("scontrol", "suspend", job.id)
    stays(watched, Status.SUSPENDED, THRESHOLD + 2)
    (node,) = cluster.nodes
    assert {worker["state"] for worker in node.get("/health").json()["workers"]} == {"frozen"}
    cluster.run("scontrol", "resume", job.id)
    stays(watched, Status.FINE, 3)
    cluster.run("scontrol", "suspend", job.id)
    becomes(lambda: status(watched), Status.SUSPENDED)
    cluster.run("scancel", job.id)  # which kills a suspended job outright
    assert job.wait() == "CANCELLED"
    ends_silently(cluster, watched, leaves_files=True)


def test_a_rank_that_alone_is_stopped_pages_and_its_lost_host_warns(start):
    """The rank is Slurm's task, so its stop looks like the start of a suspension."""
    cluster, watched = start()
    os.mkfifo(cue := cluster.home("alice") / "cue")
    stops = 'import os; open("cue").read(); os.kill(os.getpid(), 19)'
    rank = QUICK.replace("time.sleep(3600)", stops)
    job = submit(cluster, "--account=ml", "--job-name=gpt", "--wrap", f"srun {rank}")
    until(lambda: status(watched))
    cue.write_text("")
    (alert,) = watched.first_page()["alerts"]
    assert (alert["labels"]["rank"], alert["labels"]["reason"]) == ("0", "frozen")
    until(lambda: len(watched.query("up")) == 1 and watched.query("rankwatch_run_stopping == 0"))

    cluster.nodes[0].kill_all()
    ((labels, _),) = until(lambda: watched.query('ALERTS{alertname="RankwatchAgentDown"}'))
    owner = {"user": "alice", "account": "ml", "job_name": "gpt", "partition": "main"}
    assert labels.items() >= {"run": job.id, "host": "node1", **owner}.items()
    becomes(lambda: status(watched), Status.LOST)


def test_a_cancelled_job_waits_for_the_next_scrape(start):
    cluster, watched = start(interval="5s")
    job = submit(cluster, "--wrap", f"srun rankwatch run -- {QUICK}")
    until(lambda: status(watched))
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    ends_silently(cluster, watched)
    assert watched.query("last_over_time(rankwatch_run_live_workers[1h]) == 0")


@pytest.mark.slow
def test_the_time_limit_is_silent(start):
    cluster, watched = start(interval="15s")
    job = submit(cluster, "--time=1", "--wrap", f"srun rankwatch run -- {QUICK}")
    assert job.wait() == "TIMEOUT"
    ends_silently(cluster, watched)


@pytest.mark.slow
def test_preemption_is_silent(start):
    config = ["PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"]
    config.append("PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP")
    cluster, watched = start(interval="5s", config=config)
    job = submit(cluster, "--exclusive", "--wrap", f"srun rankwatch run -- {QUICK}")
    until(lambda: status(watched))
    cluster.submit("--partition=urgent", "--exclusive", "--wrap", "true", user="bob")
    assert job.wait() == "PREEMPTED"
    ends_silently(cluster, watched)


@pytest.mark.slow
def test_a_requeue_is_silent_and_the_next_attempt_can_lose_its_host(start):
    cluster, watched = start(nodes=2, interval="5s")
    job = submit(cluster, slurm.SBATCH, PUPPET, "--no-init")
    train(cluster, watched)
    cluster.run("scontrol", "requeue", job.id)
    becomes(lambda: job.field("JobState"), "PENDING")
    ends_silently(cluster, watched)
    job.wait_for_attempt(1)
    train(cluster, watched)
    assert len(watched.query('torch_worker_info{attempt="1"}')) == 2
    assert nothing_has_fired(watched)
    for node in cluster.nodes:
        node.kill_all()
    (warning,) = until(lambda: watched.notifications, 150)[:1]
    assert warning["commonLabels"]["alertname"] == "RankwatchAgentDown"
    assert status(watched) is Status.LOST


@pytest.mark.slow
def test_a_job_that_takes_all_of_its_grace_period_is_silent(start):
    cluster, watched = start(interval="5s", config=["KillWait=3"])
    handler = "import signal; signal.signal(signal.SIGTERM, lambda *_: None); "
    deaf = QUICK.replace("import", handler + "import")
    job = submit(cluster, "--wrap", f"srun rankwatch run -- {deaf}")
    until(lambda: status(watched))
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    ends_silently(cluster, watched, leaves_files=True)


@pytest.mark.slow
def test_a_cancelled_job_does_not_wait_for_a_scrape_beyond_its_grace_period(start):
    cluster, watched = start(interval="35s")
    job = submit(cluster, "--wrap", f"srun rankwatch run -- {QUICK}")
    until(lambda: watched.query("rankwatch_run_live_workers"))
    began = time.monotonic()
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    assert 20 < time.monotonic() - began < 30
    ends_silently(cluster, watched, leaves_files=True)


@pytest.mark.slow
def test_a_service_agent_is_silent_about_a_cancelled_script_without_srun(start):
    """The script's shell is the task and dies at once, so its ranks get only SIGKILL."""
    cluster, watched = start(interval="5s")
    serve(cluster)
    job = submit(cluster, "--wrap", f"rankwatch run -- {QUICK}; echo done")
    until(lambda: status(watched))
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    ends_silently(cluster, watched, leaves_files=True)


@pytest.mark.slow
def test_a_crash_pages_on_after_slurm_has_terminated_the_other_hosts(start):
    cluster, watched = start(nodes=2, interval="5s")
    job = submit(cluster, "--wrap", RANKS)
    ranks = scraped_ranks(cluster, watched)
    # As on NCCL, the other rank waits on.
    ranks[0].begin("dist.new_group([0, 1])")
    ranks[1].signal(signal.SIGKILL)
    assert job.wait() == "FAILED"
    until(lambda: not watched.query("rankwatch_run_live_workers"))
    watched.wait_for_evaluation()
    assert watched.query('ALERTS{alertname="TorchRankCulprit", rank="1"}')
    assert not watched.query('ALERTS{alertname="RankwatchAgentDown"}')
    assert (len(watched.notifications), status(watched)) == (1, Status.FAILED)


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["exec", "epilog"])
def test_without_srun_an_agent_in_the_job_needs_a_moment(start, tmp_path, remedy):
    epilog = tmp_path / "slurm/epilog"
    cluster, watched = start(interval="5s", config=[f"TaskEpilog={epilog}"] * (remedy == "epilog"))
    epilog.write_text("#!/bin/sh\nsleep 1\n")
    epilog.chmod(0o755)
    job = submit(cluster, "--wrap", f"{'exec' * (remedy == 'exec')} rankwatch run -- {QUICK}; true")
    until(lambda: status(watched))
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    ends_silently(cluster, watched, leaves_files=remedy == "epilog")


@pytest.mark.slow
def test_a_job_behind_the_sites_prolog_is_suspended_and_cancelled_silently(start):
    prolog = subprocess.check_output(
        [*RANKWATCH, "env", "--format=prolog", "--listen=:0"], text=True
    )
    cluster, watched = start(interval="5s", task_prolog=prolog)
    job = submit(cluster, "--wrap", f"srun torchrun --nproc-per-node=2 {PUPPET} --no-init")
    train(cluster, watched, join(cluster.ranks(2)))  # here no agent starts until they join
    cluster.run("scontrol", "suspend", job.id)
    stays(watched, Status.SUSPENDED, 10)
    cluster.run("scontrol", "resume", job.id)
    becomes(lambda: status(watched), Status.FINE)
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    ends_silently(cluster, watched)


def hang(cluster, watched):
    ranks = scraped_ranks(cluster, watched)
    ranks[1].begin("def load_batch():\n  time.sleep(3600)\nload_batch()")
    ranks[0].begin("dist.barrier()")


def test_a_hang_is_one_page_that_says_whose_job_it_is_and_ends_with_scancel(start):
    cluster, watched = start(nodes=2, interval="2s")
    job = submit(cluster, "--account=vision", f"--job-name={NAME}", "--wrap", RANKS)
    hang(cluster, watched)
    (alert,) = watched.first_page()["alerts"]
    owner = {"user": "alice", "account": "vision", "job_name": NAME, "partition": "main"}
    blamed = {"alertname": "TorchRankCulprit", "run": job.id, "rank": "1", "host": "node2"}
    assert alert["labels"].items() >= (owner | blamed).items()
    assert all(text in alert["annotations"]["description"] for text in owner.values())
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    until(lambda: watched.pages("resolved"))
    becomes(lambda: (status(watched), watched.query("ALERTS")), (Status.CANCELLED, []))
    assert [sent["status"] for sent in watched.notifications] == ["firing", "resolved"]


@pytest.mark.slow
def test_a_hang_that_is_stopped_is_requeued_and_pages_once(start):
    cluster, watched = start(nodes=2, interval="2s")
    script = f'{RANKS} || scontrol requeue "$SLURM_JOB_ID"'
    job = submit(cluster, "--requeue", "--wrap", script, RANKWATCH_ON_STUCK="stop")
    hang(cluster, watched)
    job.wait_for_attempt(1)
    for rank in join(cluster.ranks(2)):
        rank.begin("while True: dist.barrier(); time.sleep(0.1)")
    becomes(lambda: status(watched), Status.FINE)
    assert watched.pages("resolved") == []
    until(lambda: watched.pages("resolved"), 240)  # once it has trained for two minutes
    assert watched.query('ALERTS{severity="critical"}') == []
    assert [sent["receiver"] for sent in watched.notifications if sent["status"] == "firing"] == [
        "rankwatch-pages"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["its own", "a service"])
def test_a_hang_that_is_suspended_and_resumed_is_one_page(start, agent):
    cluster, watched = start(interval="2s")
    if agent == "a service":
        serve(cluster)
    job = submit(cluster, "--ntasks=2", "--wrap", RANKS)
    hang(cluster, watched)
    watched.first_page()
    cluster.run("scontrol", "suspend", job.id)
    is_held = 'rankwatch_event="suspended"' if agent == "its own" else 'event="suspended"'
    until(lambda: watched.query(f"{{{is_held}}} offset {2 * THRESHOLD}s"))
    cluster.run("scontrol", "resume", job.id)
    until(lambda: watched.query('min_over_time(torch_worker_state{state="stuck"}[8s]) == 1'))
    until(lambda: not watched.query(f"last_over_time({{{is_held}}}[10s])"))
    watched.wait_until_sent()
    assert [sent["status"] for sent in watched.notifications] == ["firing"]
    assert watched.query('ALERTS{alertname="TorchRankCulprit", rank="1"}')
