"""Learning a job's threshold, the warning at it, and ``--stuck-after auto``.

The default threshold is 300 s here, and the jobs have learned 30 s unless a test teaches them more.
"""

import json
import signal
import time

import pytest

from rankwatch import catalogue, options, runtime
from rankwatch.catalogue import State
from rankwatch.diagnosis import engine, stalls, stuck
from rankwatch.options import AUTO
from rankwatch.records.snapshot import Cue, Snapshot, Stall
from tests.harness.client import Metrics
from tests.harness.virtual import Rank

slow = pytest.mark.slow
SAVING = [("save", "/site-packages/torch/serialization.py"), ("train", "/jobs/train.py")]


@pytest.fixture
def trained(start_job):
    def start(stuck_after=None, **more):
        job = start_job(stuck_after=stuck_after, **more)
        job.run_for(28)
        assert learned(job) == [30] * len(job.hosts)
        return job

    return start


def exported(job, metric):
    lines = (line for host in job.hosts for line in host.get("/metrics").splitlines(keepends=True))
    own = "".join(line for line in lines if line.startswith(metric.name + "{"))
    return Metrics(own).select(metric.name)


def learned(job):
    return [one.value for one in exported(job, catalogue.LEARNED_THRESHOLD)]


def thresholds(job):
    return {one.value for one in exported(job, catalogue.STUCK_AFTER)}


def warnings(job):
    return [one.labels["summary"] for one in exported(job, catalogue.NO_PROGRESS)]


def pages(job):
    """The id and the rank of each page that names a culprit, and whether it is open."""
    found = (one for one in exported(job, catalogue.PAGE) if one.labels["rank"])
    return {(one.labels["page"], int(one.labels["rank"]), one.value) for one in found}


def is_silent(job):
    return not warnings(job) and not exported(job, catalogue.PAGE)


def stays_silent(job, seconds):
    for _ in range(seconds // 5):
        job.run_for(5)
        assert is_silent(job)


def comes_between(job, read, earliest, latest):
    job.run_for(earliest)
    assert is_silent(job)
    job.run_for(latest - earliest)
    found = read(job)
    assert found
    return found


def resume(job):
    for rank in job.ranks:
        rank.trains, rank.stack, rank.bytes_per_second = True, None, 0
    job.run_for(3)


def test_a_hang_warns_at_the_learned_threshold_and_then_teaches_every_host(trained):
    job = trained(hosts=2)
    job.ranks[2].trains = False
    (summary,) = comes_between(job, warnings, 28, 33)
    assert summary.startswith("rank 2 on host1 has not entered all_reduce")
    assert "train.py:7" in summary
    assert (pages(job), job.incidents(), thresholds(job)) == (set(), [], {300})
    page = job.hosts[1].get("/live")
    assert all(text in page for text in ('data-title="stalled: llm', "learned threshold"))
    resume(job)
    assert is_silent(job)
    assert learned(job) == [pytest.approx(5 * 33, abs=10)] * 2


def test_auto_pages_at_the_learned_threshold_with_no_warning(trained):
    job = trained(AUTO)
    job.ranks[2].trains = False
    ((page, *said),) = comes_between(job, pages, 28, 34)
    assert (said, warnings(job), thresholds(job)) == ([2, 1], [], {30})
    resume(job)
    assert thresholds(job) == {300}
    assert job.seconds_until(lambda: pages(job) == {(page, 2, 0)}) < 5


@pytest.mark.parametrize("kind", ["recognised", pytest.param("declared", marks=slow)])
def test_a_pause_on_another_host_neither_warns_nor_pages_nor_teaches(trained, kind):
    job = trained(AUTO, hosts=2)
    job.ranks[3].trains = False
    if kind == "declared":
        job.ranks[3].declare_phase("evaluation")
    else:
        job.ranks[3].stack = SAVING
    job.run_for(40)
    assert is_silent(job)
    resume(job)
    assert learned(job) == [30, 30]


@slow
def test_under_auto_a_checkpoint_keeps_the_limit_that_it_has_by_default(trained):
    job = trained(AUTO)
    job.ranks[0].trains, job.ranks[0].stack = False, SAVING
    stays_silent(job, 400)


@slow
def test_a_short_checkpoint_teaches_nothing(trained):
    job = trained()
    for rank in job.ranks:
        rank.trains, rank.stack = False, SAVING
    job.run_for(12)
    resume(job)
    assert learned(job) == [30]


@slow
def test_a_first_evaluation_is_silent_and_teaches_up_to_half_of_torchs_timeout(trained):
    job = trained(AUTO, hosts=2)
    for rank in job.ranks:
        rank.make_group(1, backends=[{"name": "gloo", "timeout": 120}])
        rank.make_group(2, backends=[{"name": "gloo", "timeout": 7200}])
    job.ranks[3].trains, job.ranks[3].bytes_per_second = False, 1e6
    stays_silent(job, 280)
    resume(job)
    assert learned(job) == [pytest.approx(1400, abs=15)] * 2
    by_group = {
        one.labels["group"]: one.value for one in exported(job, catalogue.GROUP_STUCK_AFTER)
    }
    assert (thresholds(job), by_group) == ({300}, {"1": 60, "2": learned(job)[0]})


@slow
def test_work_that_ends_in_a_hang_warns_a_learned_threshold_after_the_work(trained):
    job = trained()
    job.ranks[1].trains, job.ranks[1].bytes_per_second = False, 1e6
    job.run_for(40)
    job.ranks[1].bytes_per_second = 0
    comes_between(job, warnings, 25, 50)


@slow
def test_work_in_an_earlier_gap_does_not_excuse_a_hang(trained):
    job = trained()
    job.ranks[1].trains, job.ranks[1].bytes_per_second = False, 1e6
    job.run_for(10)
    resume(job)
    (threshold,) = learned(job)
    job.ranks[1].trains = False
    comes_between(job, warnings, threshold - 2, threshold + 3)


def test_nothing_is_learned_or_warned_of_during_the_warm_up(start_job):
    job = start_job(stuck_after=AUTO)
    job.ranks[0].trains = False
    job.run_for(35)
    assert (is_silent(job), learned(job), thresholds(job)) == (True, [], {300})
    resume(job)
    job.run_for(25)
    assert learned(job) == [30]


@pytest.fixture
def counting_steps(monkeypatch):
    """From the call on, the ranks say that they call ``rankwatch.step()`` after each operation."""
    reply = Rank._probe_reply

    def with_steps(rank, *words):
        header, parts = reply(rank, *words)
        stepped_at = time.monotonic() - header.get("unchanged_for", 0)
        return {**header, "steps": rank._job.done, "stepped_at": stepped_at}, parts

    return lambda: monkeypatch.setattr(Rank, "_probe_reply", with_steps)


@slow
def test_what_came_before_the_first_step_was_start_up(trained, counting_steps):
    job = trained()
    job.ranks[0].trains = False
    job.run_for(20)
    resume(job)
    assert learned(job) > [90]
    counting_steps()
    job.run_for(5)
    assert learned(job) == []
    job.run_for(30)
    assert learned(job) == [30]


@slow
def test_the_warning_lasts_into_the_page(trained):
    job = trained()
    job.ranks[2].trains = False
    job.run_for(310)
    assert warnings(job)
    assert pages(job)


@slow
def test_a_job_in_which_nobody_waits_warns_with_its_line_until_it_counts_as_idle(trained):
    job = trained()
    for rank in job.ranks:
        rank.trains = False
    (summary,) = comes_between(job, warnings, 28, 33)
    assert "ranks 0-3" in summary
    assert "train.py:7" in summary
    job.run_for(262)
    assert warnings(job)
    job.run_for(8)
    assert (is_silent(job), set(job.hosts[0].metrics().states().values())) == (True, {"idle"})


@slow
def test_the_warning_ends_when_a_pause_begins(trained):
    job = trained()
    job.ranks[2].trains = False
    comes_between(job, warnings, 28, 33)
    job.ranks[2].stack = SAVING
    job.run_for(10)
    stays_silent(job, 290)


@slow
def test_a_page_that_comes_first_is_followed_by_no_warning(trained):
    job = trained(20)
    job.ranks[2].trains = False
    job.run_for(40)
    assert (len(pages(job)), warnings(job)) == (1, [])


@slow
def test_under_auto_a_wait_in_a_barrier_only_warns(trained):
    job = trained(AUTO)
    for rank in job.ranks:
        rank.next_op = "barrier"
    job.ranks[0].trains = False
    comes_between(job, warnings, 28, 33)
    job.run_for(30)
    assert not pages(job)


@slow
def test_under_auto_a_rank_whose_agent_is_away_only_warns(trained):
    job = trained(AUTO, hosts=2)
    job.hosts[1].stop_agent()
    away = job.hosts.pop()
    job.ranks[3].trains, job.ranks[3].bytes_per_second = False, 1e6
    job.run_for(50)
    assert (len(warnings(job)), pages(job)) == (1, set())
    away.start_agent()
    job.hosts.append(away)
    job.run_for(30)
    assert not exported(job, catalogue.PAGE)


@slow
@pytest.mark.parametrize("host", [0, 1])
@pytest.mark.parametrize(("stuck_after", "read"), [(None, warnings), (AUTO, pages)])
def test_an_agent_that_starts_again_in_mid_hang_changes_nothing(
    start_job, counting_steps, host, stuck_after, read
):
    counting_steps()
    job = start_job(stuck_after=stuck_after, hosts=2)
    job.run_for(30)
    job.ranks[2].trains = False
    before = comes_between(job, read, 28, 36)
    job.hosts[host].stop_agent()
    job.hosts[host].start_agent()
    for _ in range(20):
        job.run_for(2)
        assert len(found := read(job)) >= 1
        assert read is warnings or found == before
    assert (len(read(job)), learned(job)) == (1, [30, 30])


@slow
def test_the_next_leader_knows_what_the_first_has_learned(trained):
    job = trained(hosts=2)
    job.ranks[0].trains = False
    job.run_for(12)
    resume(job)
    job.hosts[0].stop_agent()
    lost = job.hosts.pop(0)
    job.ranks[0].trains = False
    (threshold,) = learned(job)
    assert 50 < threshold < 65
    comes_between(job, warnings, threshold - 2, threshold + 8)
    job.hosts.append(lost)


@slow
def test_a_restarted_job_warms_up_again_and_keeps_its_longest_gap_but_not_its_hang(trained):
    job = trained(AUTO)
    job.ranks[0].trains = False
    job.run_for(10)
    resume(job)
    before = learned(job)
    job.ranks[0].trains = False
    job.run_for(40)
    for rank in job.ranks:
        rank.kill(signal.SIGKILL)
    job.run_for(3)
    job.restart(job.hosts[0])
    job.run_for(15)
    assert (learned(job), thresholds(job)) == ([], {300})
    job.run_for(30)
    assert learned(job) == before > [30]


@slow
@pytest.mark.parametrize("ending", ["exits", "destroys its group"])
def test_the_last_minutes_of_a_job_are_no_stall(trained, ending):
    job = trained(AUTO)
    for rank in job.ranks:
        rank.trains = False
    for rank in job.ranks[1:]:
        if ending == "exits":
            rank.write("farewell", at=time.monotonic(), status=0)
        else:
            rank.write("destroyed", serial=0)
    stays_silent(job, 60)


@slow
def test_a_damaged_file_of_gaps_is_learned_anew(trained):
    job = trained()
    job.hosts[0].stop_agent()
    damaged = {"ticks_with_progress": 30, "longest": -1}
    (job.ranks[0].directory / runtime.GAPS).write_text(json.dumps(damaged))
    job.hosts[0].start_agent()
    job.run_for(5)
    assert learned(job) == []
    job.run_for(30)
    assert learned(job) == [30]


@pytest.mark.parametrize(
    ("seen", "state", "may_page"),
    [
        ({"is_working": False}, State.RUNNING, True),
        ({"is_working": None}, State.RUNNING, False),
        ({"is_working": None}, State.FROZEN, True),
        ({"is_working": False, "uses_cpu": True}, State.RUNNING, False),
        ({"is_working": False, "uses_cpu": True, "waits_for": Cue.GPU}, State.RUNNING, True),
    ],
)
def test_auto_pages_only_for_a_rank_that_is_seen_to_be_blocked(seen, state, may_page):
    ranks = [
        Snapshot(0, state=state, stall=Stall(40, 300, 3600, **seen), blocked=False),
        Snapshot(1, state=State.RUNNING, stall=Stall(40, 300, 3600, held_in="recv"), blocked=True),
    ]
    found = engine.diagnose(ranks := stalls.at_threshold(ranks, 30))
    assert [one.rank for one in found.culprits] == [0]
    assert stalls.is_stalled(found, ranks)
    assert stalls.may_page(found, ranks) == may_page


@pytest.mark.parametrize(
    ("chosen", "timeout", "expected"),
    [(AUTO, None, 900), (AUTO, 600, 300), (AUTO, 7200, 900), (None, 7200, 300), (20, 30, 20)],
)
def test_a_learned_threshold_counts_only_under_auto_and_within_the_timeout(
    chosen, timeout, expected
):
    assert stuck.threshold(chosen, timeout, 900) == expected


def test_auto_stays_a_word_in_variables_and_is_a_number_in_the_journal():
    given, problems = options.resolve({}, {"RANKWATCH_STUCK_AFTER": " Auto"})
    assert (problems, given.as_environment()["RANKWATCH_STUCK_AFTER"]) == ([], "auto")
    assert json.dumps(given.of_job()["stuck_after"]) == "0.0"


@pytest.mark.parametrize("value", ["automatic", "0", 0.0])
def test_a_bad_threshold_is_refused_with_both_kinds_of_value(value):
    _, (problem,) = options.resolve({"stuck_after": value}, {})
    assert problem.message.startswith(f"--stuck-after: cannot use '{value}': expected a duration")
    assert problem.message.endswith(", or auto")
