"""How a job's end is reported, and how long the agent stays to report it."""

import signal

import psutil
import pytest

from tests.harness import needs
from tests.harness.client import PROMETHEUS
from tests.harness.site import together
from tests.harness.waiting import becomes, until


def scraped_job(site, *options, **more):
    ranks = site.puppets(2, *options, **more)
    together(ranks, "dist.barrier()")
    site.metrics(PROMETHEUS)
    return ranks


def reasons(site):
    return {w["rank"]: w["reason"] for w in site.get("/health").json()["workers"] if w["reason"]}


@pytest.mark.parametrize(
    ("code", "detail"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
        pytest.param(
            "os.kill(os.getpid(), signal.SIGTERM)", "killed by SIGTERM", marks=pytest.mark.slow
        ),
        ("raise ValueError('bad batch')", "raised ValueError"),
    ],
)
def test_a_dead_rank_is_shown_for_two_scrapes(site, code, detail):
    ranks = scraped_job(site)
    ranks[0].begin("dist.barrier()")
    ranks[1].begin(code)
    until(lambda: reasons(site).get(1) == "dead" and site.states()[0] in ("failed", "exited"))
    assert site.get("/health").json()["workers"][1]["detail"] == detail
    until(lambda: "waiting up to 60 s for a last scrape" in site.job.output)
    for _ in range(2):
        assert site.job.process.poll() is None
        metrics = site.metrics(PROMETHEUS)
        assert metrics.states()[1] == "failed"
        assert metrics.reasons()[1] == "dead"
        assert metrics.reasons().get(0) != "dead"
    assert site.job.wait() == 1
    until(lambda: not site.is_up())


def test_a_rank_that_exits_with_0_while_awaited_is_dead(site):
    ranks = scraped_job(site)
    ranks[0].begin("dist.barrier()")
    ranks[1].close()
    becomes(lambda: reasons(site), {0: "aborted", 1: "dead"})


def test_a_rank_that_exits_while_another_saves_the_model_is_not(site):
    ranks = scraped_job(site)
    ranks[1].close()
    becomes(site.states, {0: "running", 1: "exited"})
    assert site.get("/health").status == 200
    ranks[0].close()
    until(lambda: "last scrape" in site.job.output)
    metrics = site.metrics(PROMETHEUS)
    assert (metrics.states(), metrics.reasons()) == ({0: "exited", 1: "exited"}, {})
    assert site.job.wait() == 0


def test_a_timeout_blames_nobody(site):
    ranks = scraped_job(site)
    together(ranks, "quick = dist.new_group(timeout=timedelta(seconds=3))")
    ranks[0].begin("dist.barrier(quick)")
    becomes(lambda: reasons(site), {0: "aborted"})


def test_a_cancelled_job_ends_cleanly_and_at_once(site):
    ranks = scraped_job(site, "--linger=1h")
    ranks[0].begin("dist.barrier()")
    site.job.process.send_signal(signal.SIGTERM)
    site.job.wait()
    becomes(site.states, {0: "exited", 1: "exited"})
    assert site.metrics(PROMETHEUS).reasons() == {}
    until(lambda: not site.is_up())


def test_a_signal_to_torchrun_itself_is_a_cancellation_too(site):
    ranks = scraped_job(site)
    ranks[0].begin("dist.barrier()")
    launcher, agent = psutil.Process(ranks[0].pid).parent(), psutil.Process(site.agent_pid())
    agent.suspend()  # as on a busy host, it then comes too late to learn the workers' statuses
    launcher.terminate()
    until(lambda: not any(psutil.pid_exists(rank.pid) for rank in ranks))
    agent.resume()
    until(lambda: "last scrape" in site.job.output)
    assert (site.states(), reasons(site)) == ({0: "exited", 1: "exited"}, {})


@pytest.mark.slow
def test_lingering_ends_at_its_limit(site):
    ranks = scraped_job(site, "--linger=2s")
    for rank in ranks:
        rank.close()
    assert site.job.wait() == 0
    until(lambda: not site.is_up())


def test_an_elastic_restart_is_no_death(site):
    needs.torch_at_least(2, 8)
    (rank,) = site.puppets(1, "--run=llm", launcher=["--max-restarts=1"])
    site.metrics(PROMETHEUS)
    rank.begin("os._exit(3)")
    seen = set()

    def restarted():
        metrics = site.metrics()
        seen.update(metrics.reasons().values())
        return metrics.value("torch_worker_info", attempt=1) and metrics.states() == {0: "running"}

    until(restarted)
    assert seen <= {"restarting"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.slow
def test_an_agent_that_comes_late_learns_from_torchrun_who_died_first(site, number):
    agent = psutil.Process(site.agent("--linger=1h").process.pid)
    ranks = scraped_job(site)
    becomes(site.states, {0: "running", 1: "running"})
    launcher = psutil.Process(ranks[0].pid).parent()
    agent.suspend()
    until(lambda: agent.status() == psutil.STATUS_STOPPED)
    ranks[0].begin("dist.barrier()")
    ranks[1].signal(number)
    until(lambda: not launcher.is_running())
    agent.resume()
    becomes(lambda: [rank for rank, why in reasons(site).items() if why == "dead"], [1])
