"""In-flight counts from status and entries, with the clock in the test's hands."""

import pickle

import pytest

from rankwatch.agent.recorders.in_flight import InFlightTracker
from rankwatch.agent.recorders.read_schedule import Read, ReadSchedule
from rankwatch.agent.scheduling import Clock
from rankwatch.records import RecordError
from rankwatch.records.dump import Dump, Entry, Status, read_dump
from rankwatch.records.journal import Backend, Group

SECOND = 10**9


def ledger_of(kind, pg_id=None):
    ledger = InFlightTracker("b", kind, 0)
    group = Group(0, "0", ((0, 2, 1),), (Backend("b", 600, pg_id),))
    ledger.observe_groups({"0": group}, frozenset())
    return ledger


def entry(record, seq, at=0, **more):
    return Entry(record, 0, ("0", "default_pg"), at * SECOND, seq, **more)


def read(ledger, status, entries, now):
    dump = Dump({0: Status(*status)}, tuple(entries))
    ledger.observe_entries(dump, now, now * SECOND, complete=True)
    return ledger.activity("0", now, ledger.progress_at)


def test_older_gloo_counts_sends_in_its_status_but_they_are_not_in_flight():
    entries = [entry(0, 1, op_id=1, retired=True), entry(1, 2, at=7, op_id=7)]
    found = read(ledger_of("gloo"), (7, 1), entries, now=10)
    assert (found.in_flight, found.oldest) == (1, 3)


def test_nor_are_they_when_other_groups_pushed_its_finished_entries_out():
    other = Entry(5000, 1, ("1", "tp"), 0, 4999, retired=True)
    assert read(ledger_of("gloo"), (902, 1), [other, entry(5001, 2, op_id=902)], 10).in_flight == 1


def test_operations_that_the_ring_dropped_are_still_in_flight():
    assert read(ledger_of("gloo"), (30, 10), [entry(29, 30, op_id=30)], 10).in_flight == 20
    assert read(ledger_of("gloo"), (35, 15), [entry(29, 30, op_id=35)], 10).in_flight == 20
    assert read(ledger_of("hook"), (29, 9), [entry(29, 30)], 10).in_flight == 20


def test_a_receive_posted_early_is_in_flight_although_status_is_level():
    entries = [
        entry(0, 0, at=1, p2p_seq_id=1, is_p2p=True),
        entry(1, 1, p2p_seq_id=1, retired=True),
    ]
    assert read(ledger_of("hook"), (1, 1), entries, now=9).oldest == 8


def test_a_coalesced_batch_is_one_operation_that_its_last_entry_closes():
    members = [entry(n, 3, p2p_seq_id=4, is_p2p=True) for n in (0, 1)]
    closing = entry(2, 3, p2p_seq_id=4, is_p2p=True, state="completed")
    assert read(ledger_of("device", 0), (4, 4), [*members, closing], 9).in_flight == 0


def test_a_step_of_the_wall_clock_changes_no_age():
    ledger = ledger_of("hook")
    read(ledger, (0, -1), [entry(0, 1, at=8)], now=10)
    dump = Dump({0: Status(0, -1)}, (entry(0, 1, at=8),))
    ledger.observe_entries(dump, 11, 4000 * SECOND, complete=True)
    assert ledger.activity("0", 11, 0).oldest == 3


def test_an_operation_stops_ageing_when_nothing_can_confirm_it():
    ledger = ledger_of("gloo")
    read(ledger, (1, -1), [entry(0, 1, at=10, op_id=1)], now=10)
    assert ledger.activity("0", 500, 0).oldest == 4


def test_the_time_in_which_the_agent_was_suspended_does_not_count():
    clock = Clock(iter([0, 1, 3601, 3602]).__next__)
    assert [clock(), clock(), clock()] == [1, 1, 2]


@pytest.mark.parametrize(("status", "reads"), [((9, 8), [5]), ((9, 9), [])])
def test_a_devices_entries_are_read_once_after_five_seconds_of_unfinished_work(status, reads):
    ledger = ledger_of("device", 0)
    pacing, made = ReadSchedule(ledger, 0), []
    for now in range(60):
        ledger.observe_status({0: Status(*status)}, now)
        if pacing.due(now, threshold=300, probe_is_late=False, device_reads=True):
            made.append(now)
            pacing.charge(Read.UNFINISHED, 2000, now)
    assert made == reads


def test_a_busy_job_has_its_entries_read_only_to_name_its_group():
    ledger = ledger_of("gloo")
    pacing, made = ReadSchedule(ledger, 0), []
    for now in range(1, 600):
        ledger.observe_status({0: Status(now + 1, now)}, now)
        if due := pacing.due(now, threshold=300, probe_is_late=False, device_reads=True):
            made.append(due)
            read(ledger, (now + 1, now), [entry(now, now + 1, at=now)], now)
            pacing.charge(due, 2000, now)
    assert made == [Read.EVERYTHING]


def test_a_pickle_that_names_a_global_is_refused():
    with pytest.raises(RecordError, match=r"refers to builtins\.print"):
        read_dump(pickle.dumps({"pg_status": {}, "entries": print}))


@pytest.mark.parametrize("jump", [86400, -86400])
@pytest.mark.parametrize("enqueued_after_it", [False, True])
def test_a_jump_of_the_wall_clock_changes_no_age(jump, enqueued_after_it):
    ledger, epoch = ledger_of("gloo"), 10**6
    done = entry(0, 1, at=epoch, op_id=1, retired=True)
    ledger.observe_entries(Dump({0: Status(1, 1)}, (done,)), 1, (epoch + 1) * SECOND, complete=True)
    waiting = entry(1, 2, at=epoch + 7 + jump * enqueued_after_it, op_id=2)
    dump = Dump({0: Status(2, 1)}, (done, waiting))
    ledger.observe_entries(dump, 10, (epoch + 10 + jump) * SECOND, complete=True)
    assert ledger.activity("0", 10, ledger.progress_at).oldest == pytest.approx(3)


@pytest.mark.parametrize("second_jump", [0, -4 * 86400])
def test_an_operation_stamped_before_a_jump_that_was_already_seen_stays_in_flight(second_jump):
    """By its stamp it timed out days ago, but the previous read did not have it."""
    ledger, epoch = ledger_of("gloo"), 10**6
    wall = epoch + 2 * 86400
    done = entry(0, 1, at=epoch, op_id=1, retired=True)
    ledger.observe_entries(Dump({0: Status(1, 1)}, (done,)), 1, (wall + 1) * SECOND, complete=True)
    ledger.observe_status({0: Status(2, 1)}, 7)
    dump = Dump({0: Status(2, 1)}, (done, entry(1, 2, at=epoch, op_id=2, timeout_ms=600_000)))
    ledger.observe_entries(dump, 10, (wall + 10 + second_jump) * SECOND, complete=True)
    found = ledger.activity("0", 10, ledger.progress_at)
    assert (found.in_flight, found.oldest) == (1, 3)


def test_memory_does_not_grow_with_the_groups_that_have_come_and_gone():
    def size_after(groups):
        ledger = ledger_of("gloo")
        read(ledger, (1, 1), [entry(0, 1, op_id=1, retired=True)], now=1)
        for now in (2, 3):
            ledger.observe_status({0: Status(2, 1)} | {n: Status(1, 1) for n in groups}, now)
        assert ledger.activity("0", 3, ledger.progress_at).in_flight == 1
        return len(pickle.dumps(ledger))

    assert size_after(range(1, 20_000)) < 1.1 * size_after(range(1, 2000))


@pytest.mark.parametrize("entries_come_first", [False, True])
def test_an_agent_that_starts_in_a_hang_learns_its_age_from_the_probe(entries_come_first):
    ledger = ledger_of("gloo")
    if entries_come_first:
        read(ledger, (2, 1), [entry(1, 2, at=10, op_id=2)], now=100)
    ledger.observe_status({0: Status(2, 1)}, 101, age=91)
    assert ledger.without_progress(101) == 91
    # The probe's clock, unlike the agent's, runs on while the job is suspended.
    ledger.observe_status({0: Status(2, 1)}, 102, age=500)
    assert ledger.without_progress(102) == 92
