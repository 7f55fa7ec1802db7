"""The chain of waits puts each rank in the operation that it called, and in no other."""

import itertools

import pytest

from rankwatch.ranks import from_ranges
from rankwatch.records import waiting
from tests.unit.snapshots import call, held, in_collective, judged, still

CALLS = [call(), call(size=8), call("broadcast"), call("all_gather")]


@pytest.mark.parametrize("has_absent_rank", [False, True])
def test_whatever_the_ranks_called_the_chain_says_just_that(has_absent_rank):
    for made in itertools.product(CALLS, repeat=3):
        ranks = [in_collective(rank, made=one) for rank, one in enumerate(made)]
        told = []
        for link in judged(*ranks, *[still(3)] * has_absent_rank).waits:
            for rank in from_ranges(link.waiters):
                told.append(rank)
                assert link.op == made[rank].op
                assert f"in {link.op} #2" in link.text
                assert f"Float{list(made[rank].inputs[0])}" in link.text
        assert sorted(told) == [0, 1, 2]


def test_it_does_not_say_that_all_have_enqueued_what_only_some_did():
    verdict = judged(in_collective(0), in_collective(1), in_collective(2, made=call("broadcast")))
    assert not any("all have enqueued" in link.text for link in verdict.waits)


def test_a_tie_gives_the_operation_and_the_line_of_each_side():
    verdict = judged(in_collective(0, made=call("gather", line=31)), in_collective(1))
    assert [(c.op, c.site, c.tie) for c in verdict.culprits] == [
        ("gather", "train.py:31", True),
        ("all_reduce", "train.py:20", True),
    ]
    assert all(part in verdict.summary for part in ("gather", ":31", "all_reduce", ":20"))


def test_unrecorded_waits_keep_their_own_calls():
    verdict = judged(held(0, "new_group"), held(1, waiting.STORE), in_collective(2), still(3))
    calls = {link.waiters: link.op for link in verdict.waits}
    assert calls == {"0": "new_group", "1": waiting.STORE, "2": "all_reduce"}
