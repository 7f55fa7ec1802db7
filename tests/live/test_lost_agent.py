"""The warning about a lost agent, as each engine delivers it."""

import contextlib
import socket

import pytest

from rankwatch.demo.processes import fetch
from tests.harness.monitoring import monitoring
from tests.harness.victoria import victoria
from tests.harness.waiting import until
from tests.live.test_discovery import quick_job


@pytest.mark.slow
def test_it_names_the_host_and_owner_and_its_runbook_opens(site, other_site):
    sites = site, other_site
    site.env |= {"SLURM_JOB_USER": "ada", "SLURM_JOB_NAME": "gpt"}
    for one in sites:
        quick_job(one, "llm")
    with monitoring(*sites) as watched, contextlib.ExitStack() as engines:
        for age in ("old", "new"):
            url = engines.enter_context(victoria(age, watched, sites, {"cluster": age}))
            until(lambda url=url: '"ada"' in fetch(f"{url}/api/v1/query?query=torch_job_info"))
        site.kill_all()
        until(lambda: len(watched.notifications) >= 3, 200)
        alerts = [alert for sent in watched.notifications for alert in sent["alerts"]]
    assert sorted(alert["labels"].get("cluster", "") for alert in alerts) == ["", "new", "old"]
    host = socket.gethostname()
    for alert in alerts:
        labels, said = alert["labels"], alert["annotations"]
        assert (labels["alertname"], labels["host"]) == ("RankwatchAgentDown", host)
        assert f"on {host} at {site.address} no longer answers" in said["description"]
        assert "ranks of llm (job gpt of ada) were" in said["description"]
        assert "RankwatchAgentDown" in fetch(said["runbook_url"])
