"""Gloo aborts the rank that is sent more than it expects, whoever made the mistake."""

import pytest

from tests.unit.snapshots import aborted_by_gloo, blame, call, in_collective, judged


def verdict_of(*sizes):
    """Each rank called an all-reduce of its size. None stands for a rank that Gloo aborted."""
    return judged(
        *(
            aborted_by_gloo(rank) if size is None else in_collective(rank, 1, call(size=size))
            for rank, size in enumerate(sizes)
        )
    )


@pytest.mark.parametrize(
    ("sizes", "odd"),
    [
        ((None, 4, 8), [2]),
        ((8, 4, None), [0]),
        ((None, 4, 4, 8), [3]),
        ((None, None, 4, 8), [3]),
        ((None, 4, 8, 8, 4), [2, 3]),
    ],
)
def test_the_ranks_that_sent_too_much_are_the_culprits_and_not_the_aborted(sizes, odd):
    verdict = verdict_of(*sizes)
    assert (verdict.status, verdict.cause) == ("failed", "mismatch")
    assert list(blame(verdict)) == odd
    assert not any(culprit.tie for culprit in verdict.culprits)


def test_the_aborted_rank_is_the_culprit_where_all_others_agree():
    verdict = verdict_of(8, None, 8)
    assert blame(verdict) == {1: "mismatch"}
    assert "all called all_reduce #2" in verdict.summary
    assert "train.py:20" in verdict.summary


@pytest.mark.parametrize("sizes", [(None, 8), (None, None, 8), (None, 4, 8, 8)])
def test_where_the_traces_do_not_show_whose_mistake_it_was_nobody_is_blamed(sizes):
    verdict = verdict_of(*sizes)
    assert (verdict.status, verdict.cause, verdict.culprits) == ("failed", "mismatch", ())
    assert "Gloo aborted rank 0" in verdict.summary


def test_the_aborted_rank_is_not_blamed_while_a_member_has_no_data():
    verdict = judged(aborted_by_gloo(0), in_collective(1, 1), in_collective(2, 1), size=4)
    assert (verdict.cause, verdict.culprits) == ("mismatch", ())


def test_a_job_of_one_rank_has_no_mismatch():
    assert blame(verdict_of(None)) == {0: "dead"}


def test_an_abort_while_all_others_are_in_a_barrier_is_no_mismatch():
    others = [in_collective(rank, 1, call("barrier")) for rank in (1, 2)]
    verdict = judged(aborted_by_gloo(0), *others)
    assert (verdict.status, verdict.cause) == ("failed", None)
    assert verdict.summary.startswith("rank 0 went first, killed by SIGABRT")
