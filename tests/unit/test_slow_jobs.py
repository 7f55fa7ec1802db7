"""Stragglers, uneven work and slow steps, as real agents tell them from scripted samples."""

import json

import pytest

from tests.harness.paced import pace


def scores(job):
    found = {}
    for host in job.hosts:
        found |= host.metrics().by("rank", "torch_worker_straggler_score")
    return found


def verdict(job):
    return json.loads(job.hosts[0].get("/diagnosis"))


def test_a_straggler_on_another_host_is_named_with_its_reason_and_saved(start_job):
    job = start_job(hosts=2)
    is_slow = True
    pace(job, lambda rank, _: {"input": 0.1 * (rank == 3 and is_slow), "compute": 0.4})
    leader, other = job.hosts
    job.run_for(10)
    assert (
        other.metrics().value("rankwatch_collector_supported", rank=3, collector="straggler") == 0
    )
    assert "not trained for long enough" in other.get("/metrics")
    assert "not trained for long enough" in other.get("/live")
    assert not scores(job)
    job.run_for(30)
    assert scores(job) == {0: 0, 1: 0, 2: 0, 3: pytest.approx(0.2, rel=0.2)}
    assert (
        other.metrics().value("rankwatch_collector_supported", rank=3, collector="straggler") == 1
    )
    (info,) = leader.metrics().select("torch_job_straggler_info")
    expected = {
        "rank": "3",
        "host": "host1",
        "activity": "input",
        "site": "next_batch (train.py:7)",
    }
    assert expected.items() <= info.labels.items()
    assert not other.metrics().select("torch_job_straggler_info")
    assert "in its DataLoader" in verdict(job)["summary"]
    assert all(text in other.get("/live") for text in ("outlined: straggler", "TorchStraggler"))
    assert 'class="banner warning"' in other.get("/live")
    (incident,) = job.incidents()
    (saved,) = json.loads((incident / "verdict.json").read_text())["stragglers"]
    assert (saved["activity"], saved["site"]) == (expected["activity"], expected["site"])
    assert not list(incident.glob("rank_*"))
    is_slow = False
    job.run_for(27)
    assert scores(job) == dict.fromkeys(range(4), 0)
    assert job.triggers() == ["straggler"]


def test_loss_that_moves_from_rank_to_rank_is_uneven_work_and_blames_nobody(start_job):
    job = start_job(hosts=2)
    pace(job, lambda rank, step: {"compute": 0.3, "extra": 0.2 * (step % 4 == rank)})
    job.run_for(45)
    assert scores(job) == dict.fromkeys(range(4), 0)
    found = verdict(job)
    assert (found["uneven_work"], found["stragglers"]) == (pytest.approx(0.3, rel=0.2), [])
    assert "uneven work costs the job" in found["summary"]
    assert job.hosts[0].metrics().value("torch_job_uneven_work_ratio") == found["uneven_work"]


@pytest.mark.parametrize("seconds", [0.9, 1.2, 2])
def test_uneven_work_is_measured_where_twenty_seconds_hold_too_few_steps(start_job, seconds):
    job = start_job()
    pace(job, lambda rank, n: {"compute": 0.6 * seconds, "extra": 0.4 * seconds * (n % 4 == rank)})
    job.run_for(20 + 30 * seconds)
    assert verdict(job)["uneven_work"] == pytest.approx(0.3, rel=0.2)


def test_a_job_that_slows_down_as_a_whole_says_which_share_grew(start_job):
    job = start_job()
    pace(job, lambda _, step: {"input": 0.1 * (step > 50), "compute": 0.5})
    job.run_for(100)
    (slow,) = job.hosts[0].metrics().select("torch_job_slowdown_ratio")
    assert (slow.labels["activity"], slow.value) == ("input", pytest.approx(0.2, abs=0.01))
    assert "steps take 20% longer than usual" in verdict(job)["summary"]
    assert "TorchJobSlow" in job.hosts[0].get("/live")


def test_a_rank_without_a_score_says_why_everywhere(start_job):
    job = start_job()
    (host,) = job.hosts
    job.run_for(7)
    assert not scores(job)
    assert all("sends no samples" in host.get(path) for path in ("/metrics", "/live", "/doctor"))
    pace(job, lambda _, step: {"compute": 0.5 if step < 4 else 999})
    job.run_for(13)
    assert "it makes no steps at present" in host.get("/metrics")
