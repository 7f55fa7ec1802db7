"""When an incident is saved. One hang is one incident, whatever it ends in."""

import json
import signal
import subprocess

import pytest

from tests.harness.client import blame
from tests.harness.site import RANKWATCH
from tests.harness.virtual import KINDS


def read(incident, name):
    return json.loads((incident / name).read_text())


def hang(job, rank=2):
    """Make the job hang, and return the seconds until its incident is saved."""
    job.ranks[rank].trains, before = False, len(job.incidents())
    return job.seconds_until(lambda: len(job.incidents()) > before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hang_is_saved_once_at_the_threshold(start_job, kind):
    job = start_job(kind=kind)
    assert 20 <= hang(job) <= 23
    job.run_for(60)
    (incident,) = job.incidents()
    assert read(incident, "incident.json")["complete"]
    assert blame(read(incident, "verdict.json")) == {2: "absent"}
    assert {"rank_0", "rank_1", "rank_3", "stacks.txt"} <= {p.name for p in incident.iterdir()}
    assert job.hosts[0].metrics().by("trigger", "rankwatch_incidents_total") == {"stuck": 1}
    (notice,) = job.hosts[0].notices()
    assert notice.endswith(f"rankwatch diagnose {incident}")


def test_a_full_ring_gets_more_time_and_its_reader_is_not_blamed(start_job):
    job = start_job()
    for rank in job.ranks:
        rank.calls, rank.frames_take = rank.calls[:1] * 2000, 2.9
    job.done = 2000
    job.run_for(3)
    hang(job)
    states = set()
    for _ in range(60):
        job.run_for(0.25)
        states |= set(job.hosts[0].metrics().states().values())
    manifest = read(job.incidents()[0], "incident.json")
    assert (manifest["complete"], manifest["missing"].get("trace-with-frames")) == (True, None)
    assert states == {"stuck", "idle"}


def test_an_incident_is_not_complete_if_a_trace_came_too_late(start_job):
    job = start_job()
    job.ranks[2].trains = False
    job.run_for(15)
    job.ranks[3].entries_take = job.ranks[3].frames_take = 600
    job.run_for(60)
    manifest = read(job.incidents()[0], "incident.json")
    assert (manifest["complete"], list(manifest["missing"]["trace"])) == (False, ["3"])
    said = subprocess.run([*RANKWATCH, "diagnose", *job.incidents()], capture_output=True).stderr
    assert b"no trace of rank 3: no answer within" in said


def test_a_second_hang_has_an_incident_of_its_own(start_job):
    job = start_job()
    hang(job)
    job.ranks[2].trains = True
    job.run_for(10)
    hang(job, rank=0)
    job.run_for(1)
    culprits = [blame(read(incident, "verdict.json")) for incident in job.incidents()]
    assert sorted(culprits, key=min) == [{0: "absent"}, {2: "absent"}]


def test_a_hang_that_ends_in_a_timeout_stays_one_incident(start_job):
    job = start_job()
    hang(job)
    job.run_for(10)
    job.ranks[0].raise_error("RuntimeError", lost_peer=True)
    job.run_for(10)
    (incident,) = job.incidents()
    assert read(incident, "final-verdict.json")["status"] == "failed"
    assert list(read(incident, "endings.json")) == ["0"]


def test_an_agent_that_starts_again_does_not_save_the_same_hang_twice(start_job):
    job = start_job()
    hang(job)
    job.run_for(10)
    job.hosts[0].stop_agent()
    job.hosts[0].start_agent()
    job.run_for(40)
    assert job.hosts[0].named() == {2: "absent"}
    assert job.triggers() == ["stuck"]


def test_nor_does_an_agent_that_takes_over(start_job):
    job = start_job(hosts=4)
    hang(job)
    job.run_for(10)
    job.hosts[0].stop_agent()
    job.run_for(40)
    assert job.hosts[1].named() == {2: "absent"}
    assert job.triggers() == ["stuck"]


def test_a_phase_excuses_a_wait_until_its_deadline(start_job):
    job = start_job()
    job.ranks[2].declare_phase("checkpoint", timeout=50)
    assert 50 <= hang(job) <= 52
    assert job.triggers() == ["overdue"]


def test_an_idle_job_has_none(start_job):
    job = start_job()
    for rank in job.ranks:
        rank.trains = False
    job.run_for(60)
    assert set(job.hosts[0].metrics().states().values()) == {"idle"}
    assert job.triggers() == []


def test_a_death_is_saved_without_waiting_for_the_threshold(start_job):
    job = start_job()
    job.ranks[1].raise_error("ValueError")
    assert job.seconds_until(job.incidents) <= 4
    job.run_for(30)
    assert job.triggers() == ["death"]


def test_so_is_an_error_that_a_backend_reports(start_job):
    job = start_job()
    job.ranks[1].replies["c10d_health_check"] = {"healthy": False, "unhealthy_backends": ["nccl2"]}
    assert job.seconds_until(job.incidents) <= 6
    job.run_for(30)
    assert job.triggers() == ["backend"]


def test_a_timers_kill_is_held_back_until_the_traces_are_saved(start_job):
    job = start_job()
    request = job.ranks[1].expire_timer()
    assert job.seconds_until(lambda: not request.exists()) <= 2
    (incident,) = job.incidents()
    assert (incident / "rank_1").exists()
    assert list(read(incident, "incident.json")["expired"]) == ["1"]


def test_a_timer_that_expires_in_a_hang_joins_its_incident(start_job):
    job = start_job()
    hang(job)
    job.run_for(10)
    request = job.ranks[0].expire_timer()
    assert job.seconds_until(lambda: not request.exists()) <= 2
    (incident,) = job.incidents()
    assert list(read(incident, "incident.json")["expired"]) == ["0"]


def test_periodic_incidents_come_from_one_host_and_stay_out_of_the_jobs_log(start_job):
    job = start_job(hosts=2, incident_every=10)
    job.run_for(30)
    assert job.triggers() == ["periodic"] * 3
    assert [host.notices() for host in job.hosts] == [[], []]


def test_one_that_is_asked_for_does_not_stand_in_for_the_hangs(start_job):
    job = start_job()
    job.ranks[2].trains = False
    job.run_for(10)
    assert json.loads(job.hosts[0].get("/incidents", "POST"))["trigger"] == "request"
    job.run_for(20)
    assert job.triggers() == ["request", "stuck"]


def test_a_directory_that_cannot_be_written_costs_one_warning_and_not_the_verdict(start_job):
    job = start_job()
    job.incident_dir.write_text("a file is in the way")
    job.ranks[2].trains = False
    job.run_for(60)
    assert job.hosts[0].named() == {2: "absent"}
    (notice,) = job.hosts[0].notices()
    assert f"cannot write an incident to {job.incident_dir}" in notice


@pytest.mark.parametrize("is_begun", [False, True])
def test_a_directory_that_hangs_does_not_hide_the_restarted_jobs_hang(
    start_job, monkeypatch, is_begun
):
    job = start_job()
    if not is_begun:
        job.hang_disk(monkeypatch)
    job.ranks[2].trains = False
    job.seconds_until(job.incidents if is_begun else job.hosts[0].named)
    job.hang_disk(monkeypatch)
    for rank in job.ranks:
        rank.kill(signal.SIGKILL)
    job.run_for(2)
    job.restart(job.hosts[0])
    job.run_for(5)
    job.ranks[1].trains = False
    job.seconds_until(lambda: job.hosts[0].named() == {1: "absent"})
    said = f"an incident to {job.incident_dir} (its file system does not answer)"
    assert any(said in notice for notice in job.hosts[0].notices())


@pytest.mark.parametrize("linger", [6.25, 6.5, 6.75, 7])
def test_a_leader_whose_ranks_have_left_stays_until_a_follower_knows_of_the_incident(
    start_job, monkeypatch, linger
):
    job = start_job(hosts=2, linger=linger)
    job.hosts[0].metrics()  # an agent lingers only for a scraper
    job.run_for(1)
    slow_follower = job.hosts[1].agent.jobs["llm"].verdicts
    monkeypatch.setattr(slow_follower, "_interval", lambda: 3.5)
    for rank in job.ranks[:2]:
        rank.write("farewell", at=job.loop.now, status=0)
        rank.kill(signal.SIGKILL)
    job.run_for(40)
    assert len(job.incidents()) == 1
