"""``--on-stuck stop`` on real jobs, and through a real Prometheus and Alertmanager."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

from rankwatch.demo.processes import free_port
from rankwatch.records.incident import STOPS
from tests.harness import needs
from tests.harness.monitoring import monitoring
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, rank_variables, together, torchrun
from tests.harness.waiting import until
from tests.live.test_hosts import BARRIER, LOAD, launch_in_step, meet
from tests.live.test_stopping import EXAMPLE

STOP = ("--stuck-after=5s", "--on-stuck=stop")
EXIT_0_ON_SIGTERM = "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))"
EXIT_0_ON_ERROR = "try:\n  dist.barrier()\nfinally:\n  os._exit(0)"
TOKENISE = """
def tokenise():
  end = time.monotonic() + 25
  while time.monotonic() < end:
    Path(sys.executable).read_bytes()
    sorted(map(str, range(20000)))
tokenise()
"""
SAVE = "def save_checkpoint():\n  time.sleep(25)\nsave_checkpoint()"


@pytest.fixture(autouse=True)
def _recent_torch():
    needs.torch_at_least(2, 10)


def the_page(watched):
    """The labels of the one alert in the one page that was sent."""
    watched.first_page()
    until(lambda: not watched.query("up == 1"))
    watched.wait_until_sent()
    (page,) = watched.pages()
    (alert,) = page["alerts"]
    return [alert["labels"].get(name) for name in ("alertname", "rank", "cause")]


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("interval", ["1s", "15s"])
def test_a_job_that_is_restarted_and_finishes_has_paged_once_for_its_culprit(site, interval):
    with monitoring(site, interval=interval) as watched:
        threshold = "--stuck-after=20s" if interval == "15s" else "--stuck-after=5s"
        command = [*torchrun(2, "--max-restarts=1"), EXAMPLE]
        job = site.run(command, threshold, "--on-stuck=stop")
        assert job.wait() == 0
        assert the_page(watched) == ["TorchRankCulprit", "1", "absent"]
    command = [*RANKWATCH, "diagnose", site.saved()[0]]
    assert STOPS not in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_job_that_is_gone_between_two_scrapes_fails_and_pages(site):
    with monitoring(site, interval="15s") as watched:
        ranks = site.joined_puppets(2, *STOP)
        together(ranks, EXIT_0_ON_SIGTERM)
        seen = watched.query("timestamp(up)")
        until(lambda: watched.query("timestamp(up)") != seen and watched.query("up == 1"))
        ranks[0].begin(BARRIER)
        ranks[1].begin(LOAD)
        assert site.job.wait() == 1
        assert the_page(watched) == ["TorchRankCulprit", "1", "absent"]


def test_both_hosts_fail_although_the_script_exits_with_0_on_any_trouble(site, other_site):
    hosts = [site, other_site]
    with monitoring(*hosts) as watched:
        ranks = launch_in_step(hosts, *STOP)
        meet(hosts, 2)
        together(ranks, EXIT_0_ON_SIGTERM)
        ranks[0].begin(LOAD)
        ranks[1].begin(EXIT_0_ON_ERROR)
        assert [host.job.wait() for host in hosts] == [1, 1]
        assert the_page(watched) == ["TorchRankCulprit", "0", "absent"]
    assert len(site.saved() + other_site.saved()) == 1
    for host in hosts:
        (line,) = host.job.our_lines("error")
        assert "load_batch (train.py:2)" in line


def test_a_hang_without_a_culprit_is_one_page_too(site):
    with monitoring(site) as watched:
        for rank in site.joined_puppets(2, *STOP):
            rank.begin("dist.distributed_c10d._get_default_store().wait(['never set'])")
        assert site.job.wait() == 1
        assert the_page(watched) == ["TorchCollectiveStuck", None, None]
        # Like any failure's, its page outlasts the job, and has no companion that could follow it.
        ((firing, _),) = watched.query('last_over_time(ALERTS{severity="critical"}[1h]) and ALERTS')
        assert firing["alertname"] == "TorchCollectiveStuck"
        assert len(watched.pages()) == 1


def test_two_hosts_are_restarted_and_finish_with_one_page(site, other_site):
    hosts, port = [site, other_site], free_port()
    script = site.script(
        f"import os, runpy; os.chdir({str(site.directory)!r}); runpy.run_path({EXAMPLE!r})"
    )
    with monitoring(*hosts) as watched:
        for index, host in enumerate(hosts):
            flags = "--nnodes=2", f"--node-rank={index}", "--max-restarts=1"
            command = [*torchrun(1, *flags, port=port), script]
            host.job = host.run(command, "--run=llm", "--stuck-after=10s", "--on-stuck=stop")
        assert [host.job.wait() for host in hosts] == [0, 0]
        assert the_page(watched) == ["TorchRankCulprit", "1", "absent"]
    assert "finished steps 10 to 20 in attempt 2" in site.job.output
    assert len(site.saved(False) + other_site.saved(False)) == 1


@pytest.mark.parametrize("cause", ["frozen", "gil"])
def test_a_rank_that_cannot_run_goes_too_with_its_helpers_but_not_its_daemons(site, cause):
    start = (
        "import subprocess; result = subprocess.Popen(['sleep', '600'], start_new_session=%s).pid"
    )
    with monitoring(site) as watched:
        ranks = site.joined_puppets(2, *STOP)
        helper, daemon = ranks[1].do(start % False), ranks[1].do(start % True)
        ranks[0].begin(BARRIER)
        ranks[1].signal(signal.SIGSTOP) if cause == "frozen" else ranks[1].begin("hold_gil()")
        assert site.job.wait() == 1
        assert the_page(watched) == ["TorchRankCulprit", "1", cause]
    pids = ranks[0].pid, ranks[1].pid, helper, daemon
    assert list(map(is_running, pids)) == [False, False, False, True]


@pytest.mark.parametrize(
    ("code", "why"), [(TOKENISE, "is working"), (SAVE, "is in the phase checkpoint")]
)
def test_work_and_a_pause_outlast_their_page_and_the_job_finishes(site, code, why):
    ranks = site.joined_puppets(2, *STOP, "--pause-limit=8s")
    ranks[0].begin(BARRIER)
    ranks[1].do(f"{code}\ndist.barrier()")
    ranks[0].finish()
    for rank in ranks:
        rank.close()
    assert site.job.wait() == 0
    assert f"not stopping the job: rank 1 {why}" in site.job.output


def test_the_fourth_hang_is_left_alone_although_torchrun_has_restarts_left(site):
    script = site.script(
        """
        import os, time, torch.distributed as dist
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        if rank:
            time.sleep(3600)
        dist.barrier()
        """
    )
    job = site.run([*torchrun(2, "--max-restarts=9"), script], *STOP)
    until(lambda: "the same failure has come back 3 times" in job.output, timeout=200)
    assert len(job.our_lines("error")) == 3
    assert site.states() == {0: "stuck", 1: "idle"}


def test_ranks_that_call_start_are_stopped_and_one_of_them_says_why(site):
    port = free_port()
    jobs = [site.start([PYTHON, PUPPET], rank_variables(n, 2, port)) for n in range(2)]
    ranks = site.ranks(2)
    together(ranks, "import rankwatch; rankwatch.start(stuck_after=5, on_stuck='stop')")
    ranks[0].begin(LOAD)
    ranks[1].begin(BARRIER)
    assert [job.wait() for job in jobs] == [-signal.SIGKILL] * 2
    (line,) = jobs[0].our_lines("error") + jobs[1].our_lines("error")
    assert "stopping the job" in line


def test_an_agent_in_another_pid_namespace_says_so_and_stops_nothing(site):
    needs.program("unshare")
    apart = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*apart, "true"]).returncode:
        pytest.skip("this user may not make namespaces")
    site.start([*apart, *RANKWATCH, "agent"])
    until(site.is_up)
    ranks = site.joined_puppets(2, *STOP, "--no-spawn-agent")
    until(lambda: "will not be able to end rank" in site.job.output)
    ranks[0].begin(BARRIER)
    until(lambda: "not stopping the job" in site.job.output)
    ranks[1].do(BARRIER)
    assert site.job.our_lines("error") == []


def test_the_time_saved_against_torchs_timeout(site, capsys):
    def seconds_from_hang_to_finish(on_stuck):
        env = {"TIMEOUT_SECONDS": os.environ.get("TIMEOUT_SECONDS", "60")}
        command = [*torchrun(2, "--max-restarts=1"), EXAMPLE]
        job = site.run(command, "--stuck-after=10s", env=env | {"RANKWATCH_ON_STUCK": on_stuck})
        until(lambda: "rank 1 hangs" in job.output)
        began = time.monotonic()
        until(lambda: "finished steps" in job.output, float(env["TIMEOUT_SECONDS"]) + 90)
        seconds = time.monotonic() - began
        assert job.wait() == 0
        return seconds

    stopped, timed_out = map(seconds_from_hang_to_finish, ["stop", "report"])
    with capsys.disabled():
        print(
            f"\nfrom the hang to the finish: {stopped:.1f} s with stop, {timed_out:.1f} s without"
        )
    assert stopped < timed_out - 30
