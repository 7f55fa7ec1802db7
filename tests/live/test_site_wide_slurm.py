"""Batch scripts that know nothing of rankwatch, on a Slurm whose task prolog switches it on."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rankwatch.catalogue import EVENT_LABEL
from rankwatch.probe.environment import BOOT_DIR
from tests.harness import site_wide, slurm
from tests.harness.site import PUPPET, ROOT, join, together
from tests.harness.waiting import becomes, until

SCRIPT = f"{PUPPET} --no-init"
TORCHRUN = (
    f"$PYTHON -m torch.distributed.run --nproc-per-node 2 --master-port $MASTER_PORT {SCRIPT}"
)
RANK = f"bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 exec $PYTHON {SCRIPT}'"
LAUNCHES = {
    "srun torchrun": f"srun {TORCHRUN}",
    "torchrun": f"{TORCHRUN}\nexit",
    "srun ranks": f"srun --overcommit --ntasks 2 {RANK}",
    "mp.spawn": "srun $PYTHON ../../ctl/spawner.py --no-init",
}


@contextlib.contextmanager
def switched_on(directory, nodes=1, interval="1s"):
    """The site's rankwatch and the users' Python are separate, and only the first has an agent."""
    shared = directory / "slurm"
    config = [f"Task{kind.title()}={shared / kind}.sh" for kind in ("prolog", "epilog")]
    config.append("SelectTypeParameters=CR_CPU")  # by default a job takes all of a node's memory
    with slurm.cluster(directory, nodes, config=config) as cluster:
        rankwatch = site_wide.with_an_older_kernel(site_wide.site_installation(shared / "site"))
        options = "--listen=:0", f"--targets-dir={cluster.targets}"
        for kind in ("prolog", "epilog"):
            printed = subprocess.check_output([*rankwatch, "env", f"--format={kind}", *options])
            (shared / f"{kind}.sh").write_bytes(printed)
            (shared / f"{kind}.sh").chmod(0o755)
        cluster.python = site_wide.users_python(shared / "user")
        cluster.script(site_wide.SPAWNER, "spawner.py")
        with cluster.monitoring(interval) as cluster.watched:
            yield cluster


def submit(cluster, launch, *flags, user="alice", **variables):
    text = f"export MASTER_ADDR=node1 MASTER_PORT=$((29500 + SLURM_JOB_ID)) PYTHON={cluster.python}"
    script = cluster.script(f"#!/bin/bash\n{text}\n{launch}\n", f"{len(cluster.jobs)}.sbatch")
    return cluster.submit(*flags, script, user=user, env={"PYTHONPATH": "", **variables})


def is_found(cluster, job):
    return len(cluster.watched.query(f'torch_worker_info{{run="{job.id}"}}')) == 2


def paged(cluster, job):
    alerts = [alert["labels"] for page in cluster.watched.pages() for alert in page["alerts"]]
    return {(one["alertname"], one.get("rank")) for one in alerts if one["run"] == job.id}


def has_left_quietly(cluster, job):
    """RankwatchAgentDown is pending from the first evaluation after its agent has gone."""
    watched, own = cluster.watched, f'run="{job.id}"'
    until(lambda: not watched.query(f"rankwatch_run_live_workers{{{own}}}"))
    watched.wait_for_evaluation()
    assert watched.query(f'ALERTS{{alertname="RankwatchAgentDown", {own}}}') == []
    assert " warning: " not in job.output


def listed(cluster):
    """Without the notes that a cancelled agent leaves, which are not its metrics."""
    return {path for path in cluster.targets.iterdir() if EVENT_LABEL not in path.read_text()}


def test_two_users_on_one_node_are_both_found_and_both_paged(tmp_path):
    with switched_on(tmp_path) as cluster:
        jobs = {}
        for user, launch in {"alice": "mp.spawn", "bob": "srun ranks"}.items():
            job = submit(cluster, LAUNCHES[launch], user=user, RANKWATCH_STUCK_AFTER="6s")
            jobs[user] = job, cluster.ranks(2)
        for culprit, (_, ranks) in enumerate(jobs.values()):
            join(ranks)[1 - culprit].begin("dist.barrier()")
        for culprit, (job, _) in enumerate(jobs.values()):
            until(lambda job=job: is_found(cluster, job))
            becomes(lambda job=job: paged(cluster, job), {("TorchRankCulprit", str(culprit))})
        pages = [page["alerts"][0]["labels"] for page in cluster.watched.pages()]
        assert {(page["user"], page["host"]) for page in pages} == {(u, "node1") for u in jobs}

        (finishing, ranks), (cancelled, _) = jobs.values()
        cluster.run("scancel", cancelled.id)
        ranks[0].do("dist.barrier()")
        ranks[1].finish()
        for rank in ranks:
            rank.close()
        assert (finishing.wait(), cancelled.wait()) == ("COMPLETED", "CANCELLED")
        assert listed(cluster) == set()
        for job in (finishing, cancelled):
            has_left_quietly(cluster, job)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with switched_on(tmp_path_factory.mktemp("site"), nodes=2, interval="3s") as started:
        yield started


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["finishes", "raises", "exits", "killed", "cancelled"])
@pytest.mark.parametrize("launch", LAUNCHES)
def test_prometheus_sees_how_a_job_ends(cluster, launch, ending):
    before = listed(cluster)
    job, ranks = submit(cluster, LAUNCHES[launch], "--nodelist=node1"), join(cluster.ranks(2))
    until(lambda: is_found(cluster, job))
    together(ranks, "dist.barrier()")
    if ending == "finishes":
        for rank in ranks:
            rank.close()
    elif ending == "cancelled":
        cluster.run("scancel", job.id)
    else:
        ranks[0].begin("dist.barrier()")
        if ending == "killed":
            ranks[1].signal(signal.SIGKILL)
        else:
            ranks[1].begin("sys.exit(1)" if ending == "exits" else "raise ValueError('nan')")
    state = job.wait()
    assert state == {"finishes": "COMPLETED", "cancelled": "CANCELLED"}.get(ending, "FAILED")
    assert listed(cluster) <= before
    has_left_quietly(cluster, job)
    expected = {("TorchRankCulprit", "1")} if state == "FAILED" else set()
    becomes(lambda: paged(cluster, job), expected, 30)


@pytest.mark.slow
def test_a_hang_on_two_nodes_pages_and_a_killed_step_leaves_no_target(cluster):
    before = listed(cluster)
    job = submit(cluster, LAUNCHES["srun ranks"], "--nodes=2", RANKWATCH_STUCK_AFTER="10s")
    ranks = join(cluster.ranks(2))
    until(lambda: is_found(cluster, job))
    assert len(listed(cluster) - before) == 2
    ranks[0].begin("dist.barrier()")
    becomes(lambda: paged(cluster, job), {("TorchRankCulprit", "1")})
    cluster.run("scancel", "--signal=KILL", f"{job.id}.0")
    job.wait()
    assert listed(cluster) <= before


@pytest.mark.slow
def test_a_prolog_can_run_the_command_itself(tmp_path):
    prolog = "rankwatch env --listen :0 --pause-in 'eval_*'"
    prolog = f"{Path(sys.executable).parent}/{prolog}"
    with slurm.cluster(tmp_path, nodes=1, task_prolog=prolog) as cluster:
        show = "srun printenv RANKWATCH_PAUSE_IN PYTHONPATH"
        path = f"{ROOT / 'exporter'}:/my code"
        job = cluster.submit("--wrap", show, env={"PYTHONPATH": path})
        assert job.wait() == "COMPLETED"
        assert job.output.splitlines() == ["eval_*", f"{BOOT_DIR}:{path}"]
