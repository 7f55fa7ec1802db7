"""For how long an awaited rank's work or pause turns a page into a warning."""

import pytest

from rankwatch.agent.monitor.excuses import ExcusedRanks
from rankwatch.records.pauses import RANK_0_FIRST
from rankwatch.records.snapshot import Cue
from rankwatch.records.waiting import STORE
from tests.unit.snapshots import (
    PAUSE_LIMIT,
    THRESHOLD,
    held,
    in_collective,
    judged,
    still,
    training,
)


def excuses(*snapshots):
    return {culprit.rank: culprit.phase for culprit in judged(*snapshots).culprits}


def test_a_blocked_rank_has_no_excuse():
    assert excuses(still(0), in_collective(1)) == {0: None}


def test_nor_has_a_rank_whose_work_could_not_be_measured():
    assert excuses(still(0, is_working=None), in_collective(1)) == {0: None}


@pytest.mark.parametrize(
    ("seconds", "excuse"),
    [(THRESHOLD, "working"), (PAUSE_LIMIT - 1, "working"), (PAUSE_LIMIT, None)],
)
def test_work_is_excused_until_the_pause_limit(seconds, excuse):
    assert excuses(still(0, seconds, is_working=True), in_collective(1, seconds)) == {0: excuse}


def test_the_limit_is_on_the_wait_and_not_on_work_that_nobody_waited_for():
    assert excuses(still(0, 5000, is_working=True), in_collective(1)) == {0: "working"}


def test_one_ranks_work_does_not_excuse_another():
    found = excuses(still(0, is_working=True), still(1), in_collective(2))
    assert found == {0: "working", 1: None}


@pytest.mark.parametrize(
    ("seconds", "is_working", "excuse"),
    [
        (3 * THRESHOLD - 1, False, RANK_0_FIRST),
        (3 * THRESHOLD, False, None),
        (3 * THRESHOLD, True, RANK_0_FIRST),
        (PAUSE_LIMIT, True, None),
    ],
)
def test_a_rank_0_first_block_is_known_from_the_ranks_that_wait(seconds, is_working, excuse):
    waiter = in_collective(1, seconds, pause=RANK_0_FIRST)
    assert excuses(still(0, seconds, is_working=is_working), waiter) == {0: excuse}


def test_a_checkpoint_of_the_waiting_ranks_does_not_excuse_one_that_is_elsewhere():
    waiter = in_collective(1, pause="checkpoint", phase="checkpoint")
    assert excuses(still(0), waiter) == {0: None}


def test_a_pause_that_has_lasted_too_long_is_still_named_but_is_no_excuse():
    verdict = judged(still(0, 400, pause="checkpoint"), in_collective(1, 400))
    assert verdict.culprits[0].phase is None
    assert "checkpoint" in verdict.summary


def test_a_declared_phase_is_not_bound_by_the_pause_limit():
    assert excuses(still(0, 5000, phase="eval"), in_collective(1, 5000)) == {0: "eval"}


def test_a_wait_for_a_lock_file_is_excused_only_while_another_rank_works():
    locked, waiter = still(0, waits_for=Cue.LOCK.value), in_collective(2)
    assert excuses(locked, still(1, is_working=True), waiter) == {0: "working", 1: "working"}
    assert excuses(locked, still(1), waiter) == {0: None, 1: None}
    assert excuses(locked, still(1, waits_for=Cue.LOCK.value), waiter) == {0: None, 1: None}


def exported_after(*rounds):
    exported = ExcusedRanks()
    for now, snapshots in enumerate([[still(0, is_working=True), in_collective(1)], *rounds]):
        exported.update(judged(*snapshots), snapshots, now)
    return exported


def test_an_excuse_outlasts_the_wait_until_other_hosts_have_been_scraped():
    exported = exported_after([training(0), training(1)])
    assert (exported.at(60), exported.at(THRESHOLD)) == ({0: "working"}, {})


def test_it_ends_at_once_when_the_work_turns_into_a_hang():
    assert exported_after([still(0), in_collective(1)]).at(1) == {}


def test_a_pause_of_the_whole_job_is_excused_until_the_verdict_says_that_it_is_too_long():
    paused = [still(rank, pause="checkpoint", phase="checkpoint") for rank in range(2)]
    over = [still(rank, 400, pause="checkpoint") for rank in range(2)]
    assert exported_after(paused).at(2) == {0: "checkpoint"}
    assert exported_after(paused, over).at(2) == {}


def test_an_old_wait_in_the_store_does_not_use_up_the_excuse():
    working, evaluator = still(0, is_working=True), held(1, STORE, 7200)
    assert excuses(working, evaluator) == {0: "working"}
    assert excuses(working, evaluator, in_collective(2)) == {0: "working"}
    assert "working for 2 minutes" in judged(working, evaluator).summary
