"""A long pause has its stacks saved, and one that turns out to be a hang gets its own incident.

The threshold is 20 s.
"""

import json

import pytest

SAVING = [("save", "/env/site-packages/torch/serialization.py"), ("train", "/jobs/train.py")]


def pause(*ranks, stack=None, is_working=False):
    for rank in ranks:
        rank.trains, rank.stack, rank.bytes_per_second = False, stack, is_working << 20


def resume(rank):
    rank.trains, rank.stack, rank.bytes_per_second = True, None, 0


def seconds_until_saved(job, *triggers):
    """When each incident was saved, counted from now."""
    began, times = job.loop.now, []
    for trigger in triggers:
        job.seconds_until(lambda trigger=trigger: trigger in job.triggers(), at_most=300)
        times.append(job.loop.now - began)
    return times


@pytest.mark.parametrize("count", [1, 4])
def test_a_checkpoint_that_hangs_is_a_pause_and_after_three_thresholds_stuck(start_job, count):
    job = start_job()
    pause(*job.ranks[:count], stack=SAVING)
    paused_after, stuck_after = seconds_until_saved(job, "pause", "stuck")
    assert 20 <= paused_after <= 25
    assert 60 <= stuck_after <= 65
    job.run_for(60)
    assert job.triggers() == ["pause", "stuck"]


@pytest.mark.parametrize("stack", [None, SAVING])
def test_work_is_a_pause_until_the_pause_limit(start_job, stack):
    job = start_job(pause_limit=90)
    pause(job.ranks[0], stack=stack, is_working=True)
    paused_after, stuck_after = seconds_until_saved(job, "pause", "stuck")
    assert 20 <= paused_after <= 25
    assert 90 <= stuck_after <= 95


def test_work_that_stops_is_a_hang_within_a_threshold(start_job):
    job = start_job()
    pause(job.ranks[0], is_working=True)
    job.run_for(40)
    assert job.triggers() == ["pause"]
    pause(job.ranks[0])
    assert job.seconds_until(lambda: "stuck" in job.triggers()) <= 25


def test_a_function_named_in_pause_in_is_a_pause(start_job):
    job = start_job(pause_in=["load_*"])
    pause(job.ranks[0])
    job.run_for(40)
    assert job.triggers() == ["pause"]


def test_a_pause_that_ends_well_leaves_its_stacks_and_nothing_in_the_jobs_log(start_job):
    job = start_job()
    pause(job.ranks[0], stack=SAVING)
    job.run_for(40)
    resume(job.ranks[0])
    job.run_for(60)
    (incident,) = job.incidents()
    assert json.loads((incident / "incident.json").read_text())["trigger"] == "pause"
    assert "serialization.py" in (incident / "stacks.txt").read_text()
    assert job.hosts[0].notices() == []


def test_a_hang_soon_after_a_pause_is_not_excused_by_it(start_job):
    job = start_job()
    pause(job.ranks[0], stack=SAVING)
    job.run_for(40)
    resume(job.ranks[0])
    job.run_for(3)
    pause(job.ranks[0])
    assert job.seconds_until(lambda: "stuck" in job.triggers()) <= 25
