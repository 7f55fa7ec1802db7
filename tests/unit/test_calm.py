"""The verdict of a job in which no wait was found claims no more than was seen."""

import msgspec
import pytest

from rankwatch.diagnosis.engine import diagnose
from rankwatch.records import waiting
from rankwatch.records.snapshot import LastCall
from tests.unit.snapshots import PAUSE_LIMIT, call, ended, held, judged, still, training

REASSURANCE = "no rank is waiting for another"


def changed(snapshot, **fields):
    return msgspec.structs.replace(snapshot, **fields)


@pytest.mark.parametrize(
    "other", [training(1), still(1, 80), ended(training(1), "exited with status 0")]
)
def test_it_reassures_when_each_rank_moves_or_is_seen_somewhere_else(other):
    verdict = judged(training(0), other)
    assert (verdict.status, verdict.summary) == ("healthy", REASSURANCE)


UNSEEN = {
    "its stack was not read": changed(training(1), waited=0.8),
    "its stack does not tell": still(1, 80, blocked=None),
    "it is blocked inside torch": still(1, 80, blocked=True),
    "it has been blocked for a small part of the threshold": still(1, 10, blocked=True),
    "it has been quiet, with no stack": changed(training(1), last_call=LastCall("0", 1, call())),
    "it waits for the store": held(1, waiting.STORE, 5),
    "its recorder cannot be read": changed(training(1), blind=True),
}


@pytest.mark.parametrize("other", UNSEEN.values(), ids=UNSEEN)
def test_otherwise_it_names_the_rank_and_does_not_reassure(other):
    summary = judged(training(0), other).summary
    assert REASSURANCE not in summary
    assert "rank 1" in summary


def test_a_rank_without_data_makes_the_verdict_unknown():
    verdict = judged(training(0), size=2)
    assert (verdict.status, verdict.no_data) == ("unknown", (1,))
    assert REASSURANCE not in verdict.summary


def test_dumps_speak_only_for_what_is_recorded():
    verdict = diagnose(changed(training(rank), state=None) for rank in range(2))
    assert verdict.summary == "no rank is waiting in a recorded operation"


def test_a_job_in_which_nothing_moves_is_idle_and_says_where():
    verdict = judged(still(0), still(1))
    assert (verdict.status, verdict.cause, verdict.culprits) == ("stuck", "idle", ())
    assert "in load (train.py:7), and have not moved" in verdict.summary


def test_a_job_in_which_all_work_is_not_stuck():
    verdict = judged(*(still(rank, 400, is_working=True) for rank in range(2)))
    assert verdict.status == "healthy"
    assert "have been working for 6 minutes" in verdict.summary


def test_past_the_pause_limit_it_is_idle_all_the_same():
    verdict = judged(*(still(rank, PAUSE_LIMIT, is_working=True) for rank in range(2)))
    assert (verdict.status, verdict.cause) == ("stuck", "idle")
    assert "have been working for 20 minutes" in verdict.summary


def test_one_rank_that_works_does_not_speak_for_one_that_does_not():
    verdict = judged(still(0, is_working=True), still(1, function="upload"))
    assert "rank 1 is in upload" in verdict.summary
    assert "nothing moves" not in verdict.summary


@pytest.mark.parametrize(
    ("is_working", "phase", "status"),
    [(True, "checkpoint", "healthy"), (False, "checkpoint", "stuck"), (True, None, "stuck")],
)
def test_a_pause_of_all_ranks_is_healthy_only_while_they_work_and_it_is_within_its_limit(
    is_working, phase, status
):
    pause = {"pause": "checkpoint", "phase": phase, "is_working": is_working}
    verdict = judged(still(0, **pause), still(1, **pause))
    assert (verdict.status, verdict.cause) == (status, "pause")
    assert ("lasted too long" in verdict.summary) == (phase is None)
