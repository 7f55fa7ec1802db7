"""The learned threshold on a real job, and what a real Alertmanager makes of the warnings."""

import json
import time
from urllib.request import Request, urlopen

import pytest

from tests.harness.monitoring import monitoring
from tests.harness.site import torchrun
from tests.harness.waiting import becomes, until

JOB = """
import os, time
import torch, torch.distributed as dist

def save_checkpoint():
    time.sleep(40)
    os.remove("save")

def load_batch():
    if dist.get_rank() == 1 and os.path.exists("hang"):
        time.sleep(3600)
    time.sleep(0.1)
    return torch.ones(2, 4)

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
while True:
    model(load_batch()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and os.path.exists("save"):
        save_checkpoint()
"""
LEARNED = "rankwatch_learned_threshold_seconds"


def train(site, watched, *options):
    site.run([*torchrun(2), site.script(JOB, "train.py")], *options)
    until(lambda: watched.query(LEARNED), 240)


def first_alert_of_a_hang(site, watched):
    """With the time from the hang until Alertmanager has sent it."""
    ((_, learned),) = until(lambda: watched.query(LEARNED))
    (site.directory / "hang").touch()
    began = time.monotonic()
    (alert,) = until(lambda: watched.notifications, learned + 90)[0]["alerts"]
    took = time.monotonic() - began
    print(f"{alert['labels']['alertname']} after {took:.1f} s, with {learned:.0f} s learned")
    print(alert["annotations"]["description"])
    assert "rank 1 on " in alert["annotations"]["description"]
    assert "load_batch (train.py:11)" in alert["annotations"]["description"]
    assert took > learned - 1
    return alert, took


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_with_default_options_a_hang_warns_with_its_line_in_under_a_minute(site):
    with monitoring(site, interval="10s") as watched:
        train(site, watched)
        alert, took = first_alert_of_a_hang(site, watched)
        assert (alert["labels"]["alertname"], watched.pages()) == ("TorchJobStalled", [])
        assert took < 60


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_auto_lets_a_checkpoint_pass_and_then_pages_for_a_hang(site):
    with monitoring(site) as watched:
        train(site, watched, "--stuck-after=auto")
        (site.directory / "save").touch()
        until(lambda: not (site.directory / "save").exists())
        until(lambda: watched.query("max(torch_worker_last_progress_seconds) < 2"))
        assert (watched.alerts_so_far(), watched.query(LEARNED)[0][1]) == ([], 30)
        # A pause goes on holding a page back for 90 s.
        until(lambda: not watched.query("torch_worker_paused or torch_job_excused_info"), 150)
        alert, took = first_alert_of_a_hang(site, watched)
        assert alert["labels"]["alertname"] == "TorchRankCulprit"
        assert took < 50
        assert len(watched.notifications) == 1


def test_of_two_alerts_for_one_problem_only_the_one_that_says_more_is_sent(site):
    pairs = [
        ("TorchRankCulprit", "TorchJobStalled"),
        ("TorchJobPaused", "TorchJobStalled"),
        ("TorchJobIdle", "TorchJobStalled"),
        ("TorchCollectiveStuck", "TorchJobSlow"),
        ("TorchStraggler", "TorchJobSlow"),
        ("TorchJobStalled", "TorchJobSlow"),
        ("TorchJobSlow",),
    ]
    severities = dict.fromkeys(["TorchRankCulprit", "TorchCollectiveStuck"], "critical")
    alerts = [
        {
            "labels": {
                "alertname": name,
                "run": str(run),
                "severity": severities.get(name, "warning"),
            }
        }
        for run, names in enumerate(pairs)
        for name in names
    ]
    with monitoring(site) as watched:
        url, body = f"{watched.alertmanager.url}/api/v2/alerts", json.dumps(alerts).encode()
        urlopen(Request(url, body, {"Content-Type": "application/json"})).close()

        def sent():
            found = (one["labels"] for told in watched.notifications for one in told["alerts"])
            return sorted({(int(labels["run"]), labels["alertname"]) for labels in found})

        becomes(sent, [(run, names[0]) for run, names in enumerate(pairs)])
