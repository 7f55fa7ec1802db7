"""Waits that only stacks show, and the rank that they are for."""

import pytest

from rankwatch.records.snapshot import Raised
from rankwatch.records.waiting import PIPELINE, STORE
from tests.unit.snapshots import blame, ended, held, in_collective, judged, still, training


@pytest.mark.parametrize("call", [STORE, PIPELINE, "new_group", "monitored_barrier"])
def test_the_rank_that_is_somewhere_else_is_the_culprit(call):
    verdict = judged(held(0, call), still(1, function="tokenise"), held(2, call))
    assert (verdict.status, blame(verdict), verdict.victims) == ("stuck", {1: "absent"}, (0, 2))
    assert all(part in verdict.summary for part in (call, "tokenise", "has not moved"))


def test_below_the_threshold_it_is_only_a_suspect():
    verdict = judged(held(0, STORE, 60), still(1, 500))
    assert (verdict.status, [suspect.rank for suspect in verdict.suspects]) == ("healthy", [1])


def test_a_rank_may_wait_for_hours_while_the_others_train():
    verdict = judged(held(0, STORE, 7200), training(1), training(2))
    assert (verdict.status, verdict.culprits, verdict.suspects) == ("healthy", (), ())


@pytest.mark.parametrize(("seconds", "status"), [(60, "healthy"), (100, "stuck")])
def test_such_a_wait_is_a_hang_once_the_others_have_stood_still_for_the_threshold(seconds, status):
    assert judged(held(0, STORE, 7200), still(1, seconds)).status == status


def test_a_call_that_names_its_peer_blames_no_bystander():
    assert blame(judged(held(0, "recv", awaited=[2]), still(1), still(2))) == {2: "absent"}


def test_waits_are_followed_through_recorded_and_unrecorded_ones():
    verdict = judged(in_collective(0), held(1, "recv", awaited=[2]), still(2))
    assert (blame(verdict), verdict.victims) == ({2: "absent"}, (0, 1))


def test_a_rank_that_waits_alone_for_the_store_while_all_others_wait_for_it_is_the_culprit():
    assert list(blame(judged(in_collective(0), held(1, STORE), in_collective(2)))) == [1]


def test_ranks_that_both_send_first_are_in_a_deadlock():
    verdict = judged(held(0, "send", awaited=[1]), held(1, "send", awaited=[0]))
    assert blame(verdict) == {0: "deadlock", 1: "deadlock"}


def test_when_all_wait_for_the_store_the_job_is_stuck_and_not_idle():
    verdict = judged(held(0, STORE), held(1, STORE))
    assert (verdict.status, verdict.cause, verdict.victims) == ("stuck", None, (0, 1))


def test_a_rank_that_has_left_is_the_culprit_only_if_no_living_one_can_be():
    left = ended(training(1), "exited with status 0", has_finished=True)
    assert blame(judged(held(0, STORE), left)) == {1: "dead"}
    assert blame(judged(held(0, STORE), left, still(2))) == {2: "absent"}


def test_a_rank_without_data_is_the_culprit_unless_most_give_none():
    assert blame(judged(held(0, STORE), held(1, STORE), size=3)) == {2: "unreachable"}
    verdict = judged(held(0, STORE), size=4)
    assert (verdict.status, verdict.culprits) == ("unknown", ())


def making(rank, members):
    return held(rank, "new_group", awaited=members, new_group="1")


def test_a_group_that_is_made_with_different_members_is_a_mismatch():
    verdict = judged(making(0, [0, 1, 2]), making(1, [0, 1, 2]), making(2, [1, 2]))
    assert blame(verdict) == {2: "mismatch"}
    assert "different members" in verdict.summary


def test_a_group_that_one_member_has_not_reached_is_no_mismatch():
    assert blame(judged(making(0, [0, 1, 2]), making(1, [0, 1, 2]), still(2))) == {2: "absent"}


def test_an_idle_helper_is_not_blamed_for_a_wait_in_the_store_while_others_train():
    verdict = judged(held(0, STORE, 7200), training(1), still(2, 7200))
    assert (verdict.status, verdict.culprits) == ("healthy", ())


def test_a_rank_that_waits_while_it_handles_an_exception_is_a_victim():
    handling = held(1, "recv", awaited=[2], raised=Raised("OSError: retry", is_final=False))
    assert blame(judged(in_collective(0), handling, still(2))) == {2: "absent"}


def test_an_absent_rank_is_shown_with_the_exception_that_it_handles():
    handling = still(1, raised=Raised("OSError: retry", is_final=False))
    assert judged(in_collective(0), handling).culprits[0].error == "OSError: retry"
