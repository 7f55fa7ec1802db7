"""Jobs on real Slurm, and what its scheduler does to them."""

from tests.harness import slurm


def test_the_cluster_runs_each_users_tasks_behind_its_prolog(tmp_path):
    with slurm.cluster(tmp_path, nodes=1, task_prolog="echo export SITE=ours") as cluster:
        task = "srun sh -c 'echo $SITE $(hostname) $(whoami) $(rankwatch --version)'"
        jobs = {user: cluster.submit("--wrap", task, user=user) for user in slurm.USERS}
        for user, job in jobs.items():
            assert job.wait() == "COMPLETED"
            assert job.output.startswith(f"ours node1 {user} rankwatch ")
