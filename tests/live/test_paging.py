"""From a real job to what a real Alertmanager delivers."""

import json
import socket
import subprocess

import pytest

from tests.harness import needs
from tests.harness.monitoring import monitoring
from tests.harness.site import Site, together
from tests.harness.waiting import becomes, until

ODD_NAME = 'it\'s "llm" & <co> ü'


@pytest.fixture
def watched(site):
    with monitoring(site) as running:
        yield running


def scraped_job(site, watched, count, *options, start=Site.puppets, **more):
    ranks = start(site, count, *options, **more)
    together(ranks, "dist.barrier()")
    # The ranks are already idle if the first scrape takes longer than their threshold.
    until(lambda: len(watched.query('torch_worker_state{state=~"running|idle"} == 1')) == count)
    return ranks


def test_a_hang_is_one_page_that_resolves(site, watched):
    needs.torch_at_least(2, 10)
    ranks = scraped_job(
        site, watched, 3, f"--run={ODD_NAME}", "--stuck-after=5s", start=Site.joined_puppets
    )
    for rank in ranks[:2]:
        rank.begin("dist.barrier()")
    (alert,) = watched.first_page()["alerts"]
    labels = {"alertname": "TorchRankCulprit", "run": ODD_NAME, "rank": "2", "cause": "absent"}
    labels["origin"] = "unknown"
    assert alert["labels"] == {**labels, "host": socket.gethostname(), "severity": "critical"}
    notes = alert["annotations"]
    assert f"rank 2 on {socket.gethostname()} has not entered barrier #2" in notes["description"]
    assert "torch times out in 29m" in notes["description"]
    assert site.get(notes["runbook_url"].removeprefix(site.url)).text.startswith(
        "# TorchRankCulprit"
    )
    (symptom,) = until(  # a missed scrape takes it away for a moment
        lambda: [a for a in watched.api("alerts")["alerts"] if "Stuck" in a["labels"]["alertname"]]
    )
    assert "In no collective: rank 2." in symptom["annotations"]["description"]
    assert ODD_NAME in alert["annotations"]["description"]
    needs.program("curl")
    # Saving an incident reads native stacks, which pauses a rank so that it gives no trace.
    until(site.saved)

    def traced():
        trace = subprocess.check_output(alert["annotations"]["trace"], shell=True, env={})
        return sorted(json.loads(trace)["ranks"])

    becomes(traced, ["0", "1", "2"])

    ranks[2].do("dist.barrier()")
    for rank in ranks:
        rank.begin("while True: dist.barrier(); time.sleep(0.1)")
    until(lambda: watched.pages("resolved"))
    assert len(watched.pages()) == 1


def test_a_death_pages_although_the_job_is_gone(site, watched):
    ranks = scraped_job(site, watched, 2, "--run=llm")
    ranks[0].begin("dist.barrier()")
    ranks[1].begin("os.kill(os.getpid(), signal.SIGKILL)")
    assert site.job.wait() == 1
    (alert,) = watched.first_page()["alerts"]
    assert (alert["labels"]["rank"], alert["labels"]["cause"]) == ("1", "dead")
    until(lambda: watched.query("max_over_time(up[3s]) == 0"))
    annotations = {
        a["labels"]["alertname"]: a["annotations"] for a in watched.api("alerts")["alerts"]
    }
    assert "is dead: killed by SIGKILL" in annotations["TorchRankCulprit"]["description"]
    assert (
        f"Rank 1 of llm on {site.address} is dead."
        in annotations["TorchWorkerUnhealthy"]["description"]
    )
    assert len(watched.notifications) == 1


def test_an_elastic_restart_only_warns(site, watched):
    (rank,) = scraped_job(site, watched, 1, launcher=["--max-restarts=1"])
    rank.begin("raise ValueError('bad batch')")
    until(lambda: watched.query('min_over_time(torch_worker_info{attempt="1"}[5s] offset 5s)'))
    assert watched.query('last_over_time(ALERTS{severity="critical"}[1h])') == []


def test_a_clean_end_leaves_nothing_pending_once_the_target_is_gone(site, watched):
    for rank in scraped_job(site, watched, 2, "--stuck-after=30s"):
        rank.close()
    assert site.job.wait() == 0
    until(lambda: watched.query("max_over_time(up[6s]) == 0"))
    assert watched.alerts_so_far() == []
    assert watched.notifications == []


def test_a_lost_host_sets_off_the_warning_about_its_agent(site, watched):
    scraped_job(site, watched, 1, "--run=llm")
    site.kill_all()
    ((labels, _),) = until(lambda: watched.query("ALERTS"))
    assert (labels["alertname"], labels["run"]) == ("RankwatchAgentDown", "llm")
