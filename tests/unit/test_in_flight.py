"""In-flight counts from status and entries, on a clock that the test controls."""

import pickle

import pytest

from rankwatch.agent.recorders.requests import Read
from rankwatch.agent.scheduling import Clock
from rankwatch.records import RecordError
from rankwatch.records.dump import Dump, Entry, Status, read_dump
from tests.harness.recorders import activity, entry, observe, recorder_of, status_of


def read(recorder, status, entries, now, wall=None):
    observe(recorder, status, entries, now, wall)
    return activity(recorder, now)


def test_older_gloo_counts_sends_in_its_status_but_they_are_not_in_flight():
    entries = [entry(0, 1, op_id=1, retired=True), entry(1, 2, at=7, op_id=7)]
    found = read(recorder_of("gloo"), (7, 1), entries, now=10)
    assert (found.in_flight, found.oldest) == (1, 3)


def test_nor_are_they_when_other_groups_pushed_its_finished_entries_out():
    other = Entry(5000, 1, ("1", "tp"), 0, 4999, retired=True)
    assert (
        read(recorder_of("gloo"), (902, 1), [other, entry(5001, 2, op_id=902)], 10).in_flight == 1
    )


def test_operations_that_the_ring_dropped_are_still_in_flight():
    assert read(recorder_of("gloo"), (30, 10), [entry(29, 30, op_id=30)], 10).in_flight == 20
    assert read(recorder_of("gloo"), (35, 15), [entry(29, 30, op_id=35)], 10).in_flight == 20
    assert read(recorder_of("hook"), (29, 9), [entry(29, 30)], 10).in_flight == 20


def test_a_receive_posted_early_is_in_flight_although_status_is_level():
    entries = [
        entry(0, 0, at=1, p2p_seq_id=1, is_p2p=True),
        entry(1, 1, p2p_seq_id=1, retired=True, state="completed"),
    ]
    assert read(recorder_of("hook"), (1, 1), entries, now=9).oldest == 8


@pytest.mark.parametrize(("state", "in_flight"), [("completed", 0), ("scheduled", 1)])
def test_a_coalesced_batch_is_one_operation_that_its_last_entry_closes(state, in_flight):
    batch = {"p2p_seq_id": 4, "is_p2p": True}
    operations = [entry(n, 3, profiling_name="nccl:send 0->1", **batch) for n in (0, 1)]
    closing = entry(2, 3, profiling_name="nccl:coalesced", state=state, **batch)
    assert read(recorder_of("device", 0), (4, 4), [*operations, closing], 9).in_flight == in_flight


@pytest.mark.parametrize(
    ("kind", "last", "status", "pending"),
    [
        ("gloo", {"retired": True}, (2, 2), []),
        ("gloo", {}, (2, 1), [2]),
        ("device", {"state": "completed"}, (2, 1), []),  # its watchdog has not retired it yet
        ("device", {"retired": True}, (2, 1), [2]),  # retired without having completed
        ("hook", {}, (1, 0), [2]),
    ],
)
def test_the_metrics_and_the_snapshot_agree_on_what_has_finished(kind, last, status, pending):
    done = {"retired": True, "state": "scheduled" if kind == "gloo" else "completed"}
    recorder = recorder_of(kind)
    found = read(recorder, status, [entry(0, 1, **done), entry(1, 2, at=5, **last)], now=9)
    track = recorder.in_flight.track("0", recorder.in_flight.progress_at)
    assert (found.in_flight, [op.seq for op in track.pending]) == (len(pending), pending)


def test_and_on_a_collective_that_timed_out_while_the_script_carried_on():
    recorder, timed_out = recorder_of("hook"), entry(0, 1, at=1, timeout_ms=2000)
    observe(recorder, (0, -1), [timed_out], now=2)
    entries = [timed_out, entry(1, 2, at=8, state="completed"), entry(2, 3, at=9, timeout_ms=2000)]
    assert read(recorder, (2, 1), entries, now=10).in_flight == 1
    assert [op.seq for op in recorder.in_flight.track("0", 10).pending] == [3]


def test_a_step_of_the_wall_clock_changes_no_age():
    recorder = recorder_of("hook")
    observe(recorder, (0, -1), [entry(0, 1, at=8)], now=10)
    assert read(recorder, (0, -1), [entry(0, 1, at=8)], now=11, wall=4000).oldest == 3


def test_an_operation_stops_ageing_when_nothing_can_confirm_it():
    recorder = recorder_of("gloo")
    observe(recorder, (1, -1), [entry(0, 1, at=10, op_id=1)], now=10)
    assert activity(recorder, 500).oldest == 4


def test_the_time_in_which_the_agent_was_suspended_does_not_count():
    clock = Clock(iter([0, 1, 3601, 3602]).__next__)
    assert [clock(), clock(), clock()] == [1, 1, 2]


@pytest.mark.parametrize(("status", "reads"), [((9, 8), [5]), ((9, 9), [])])
def test_a_devices_entries_are_read_once_after_five_seconds_of_unfinished_work(status, reads):
    recorder, made = recorder_of("device", 0), []
    for now in range(60):
        recorder.observe_status(status_of(*status), now)
        if recorder.next_read(now, probe_is_late=False):
            made.append(now)
            recorder.budget.charge(Read.UNFINISHED, 2000, now)
    assert made == reads


def test_a_busy_job_has_its_entries_read_only_to_name_its_group():
    recorder, made = recorder_of("gloo"), []
    for now in range(1, 600):
        recorder.observe_status(status_of(now + 1, now), now)
        if due := recorder.next_read(now, probe_is_late=False):
            made.append(due)
            observe(recorder, (now + 1, now), [entry(now, now + 1, at=now)], now)
            recorder.budget.charge(due, 2000, now)
    assert made == [Read.EVERYTHING]


def test_a_pickle_that_names_a_global_is_refused():
    with pytest.raises(RecordError, match=r"refers to builtins\.print"):
        read_dump(pickle.dumps({"pg_status": {}, "entries": print}))


@pytest.mark.parametrize("jump", [86400, -86400])
@pytest.mark.parametrize("enqueued_after_it", [False, True])
def test_a_jump_of_the_wall_clock_changes_no_age(jump, enqueued_after_it):
    recorder, epoch = recorder_of("gloo"), 10**6
    done = entry(0, 1, at=epoch, op_id=1, retired=True)
    observe(recorder, (1, 1), [done], now=1, wall=epoch + 1)
    waiting = entry(1, 2, at=epoch + 7 + jump * enqueued_after_it, op_id=2)
    found = read(recorder, (2, 1), [done, waiting], now=10, wall=epoch + 10 + jump)
    assert found.oldest == pytest.approx(3)


@pytest.mark.parametrize("second_jump", [0, -4 * 86400])
def test_an_operation_stamped_before_a_jump_that_was_already_seen_stays_in_flight(second_jump):
    """By its timestamp the operation timed out days ago, but the previous read did not have it."""
    recorder, epoch = recorder_of("gloo"), 10**6
    wall = epoch + 2 * 86400
    done = entry(0, 1, at=epoch, op_id=1, retired=True)
    observe(recorder, (1, 1), [done], now=1, wall=wall + 1)
    recorder.observe_status(status_of(2, 1), 7)
    entries = [done, entry(1, 2, at=epoch, op_id=2, timeout_ms=600_000)]
    found = read(recorder, (2, 1), entries, now=10, wall=wall + 10 + second_jump)
    assert (found.in_flight, found.oldest) == (1, 3)


def test_memory_does_not_grow_with_the_groups_that_have_come_and_gone():
    def size_after(groups):
        recorder = recorder_of("gloo")
        observe(recorder, (1, 1), [entry(0, 1, op_id=1, retired=True)], now=1)
        for now in (2, 3):
            status = {0: Status(2, 1)} | {n: Status(1, 1) for n in groups}
            recorder.observe_status(Dump(status, ()), now)
        assert activity(recorder, 3).in_flight == 1
        return len(pickle.dumps(recorder))

    assert size_after(range(1, 20_000)) < 1.1 * size_after(range(1, 2000))


@pytest.mark.parametrize("entries_come_first", [False, True])
def test_an_agent_that_starts_in_a_hang_learns_its_age_from_the_probe(entries_come_first):
    recorder = recorder_of("gloo")
    if entries_come_first:
        observe(recorder, (2, 1), [entry(1, 2, at=10, op_id=2)], now=100)
    recorder.observe_status(status_of(2, 1), 101, age=91)
    assert recorder.in_flight.without_progress(101) == 91
    # The probe's clock, unlike the agent's, runs on while the job is suspended.
    recorder.observe_status(status_of(2, 1), 102, age=500)
    assert recorder.in_flight.without_progress(102) == 92


def test_a_read_without_frames_keeps_the_line_of_an_operation_that_is_still_pending():
    recorder, frames = (
        recorder_of("hook", 0),
        [{"name": "train", "filename": "/jobs/train.py", "line": 20}],
    )
    observe(recorder, (0, -1), [entry(0, 1, at=1, frames=frames)], 5)
    observe(recorder, (1, -1), [entry(0, 1, at=1), entry(1, 2, at=6)], 9)
    assert recorder.in_flight.track("0", 0).pending[0].call.site.short == "train.py:20"
