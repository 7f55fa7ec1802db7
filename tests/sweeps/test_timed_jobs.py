"""Stragglers from durations, in jobs on the model of NCCL whose true loss is known."""

import os
import random

import pytest

from tests.harness.timed_jobs import MESH, SCALAR, bucket, named, slowed, tensor_parallel

WIDE = {"tp": [[0, 1, 2], [3, 4, 5]], "dp": [[0, 3], [1, 4], [2, 5]]}
FLAT = {"dp": [[0, 1, 2]]}
PIPELINE = {"pp": [[0, 2, 4], [1, 3, 5]], "dp": [[0, 1], [2, 3], [4, 5]]}
HYBRID = {"shard": [[0, 1], [2, 3]], "dp": [[0, 2], [1, 3]]}


def ddp(rank, factor, buckets=2):
    yield from rank.compute(0.1 * factor)
    for number in range(buckets):
        yield from rank.compute(0.2 / buckets * factor)
        work = yield from rank.start("dp", bucket(min(number, 1)))
    yield from rank.wait(work)


def ddp_of_many_buckets(rank, factor):
    return ddp(rank, factor, buckets=12)


def pipeline(rank, factor):
    """Its stages are uneven, which is no rank's fault."""
    stage = rank.rank // 2
    for direction in (2, -2):
        if 0 <= rank.rank - direction < 6:
            yield from rank.message("recv", rank.rank - direction)
        yield from rank.compute((0.1, 0.05, 0.15)[stage] * factor)
        if 0 <= rank.rank + direction < 6:
            yield from rank.message("send", rank.rank + direction)
    yield from rank.all_reduce("dp", bucket(0))
    yield from rank.all_reduce("world", SCALAR)


def hybrid_sharding(rank, factor, layers=8):
    """Each layer's parameters are gathered while the one before it computes."""
    gathered = yield from rank.start("shard", bucket(0), "_all_gather_base")
    for _ in range(layers):
        yield from rank.wait(gathered)
        gathered = yield from rank.start("shard", bucket(1), "_all_gather_base")
        yield from rank.compute(0.03 * factor)
    yield from rank.all_reduce("dp", bucket(0))


def loss_and_named(groups, program, factors, **more):
    healthy, slow = (slowed(groups, program, lambda _, f=f: f, **more) for f in ({}, factors))
    assert named(healthy.dumps()) == {}
    return 1 - healthy.seconds / slow.seconds, named(slow.dumps())


@pytest.mark.parametrize(
    ("groups", "program", "rank", "factor", "release"),
    [
        (MESH, tensor_parallel, 2, 1.25, (2, 13)),
        (WIDE, tensor_parallel, 4, 2, (2, 16)),
        (FLAT, ddp, 1, 1.25, (2, 16)),
        (PIPELINE, pipeline, 5, 1.5, (2, 13)),
        (PIPELINE, pipeline, 2, 2, (2, 16)),
    ],
)
def test_a_slow_gpu_is_named_alone_with_its_loss(groups, program, rank, factor, release):
    loss, found = loss_and_named(groups, program, {rank: factor}, release=release, steps=20)
    assert found == {rank: pytest.approx(loss, rel=0.1)}


@pytest.mark.parametrize(
    ("groups", "program"), [(FLAT, ddp_of_many_buckets), (HYBRID, hybrid_sharding)]
)
def test_waits_that_overlap_with_computing_do_not_overstate_the_loss(groups, program):
    loss, found = loss_and_named(groups, program, {2: 1.5}, steps=20)
    assert found.keys() == {2}
    assert found[2] <= 1.1 * loss
    assert named(slowed(groups, program, lambda _: {2: 1.04}, steps=20).dumps()) == {}


def test_two_slow_gpus_are_both_named():
    loss, found = loss_and_named(WIDE, tensor_parallel, {1: 1.3, 5: 1.3}, steps=20)
    assert found == dict.fromkeys([1, 5], pytest.approx(loss, rel=0.1))


@pytest.mark.parametrize("steps_in_a_row", [1, 4, 15])
def test_loss_that_moves_from_rank_to_rank_names_nobody(steps_in_a_row):
    job = slowed(MESH, tensor_parallel, lambda n: {n // steps_in_a_row % 4: 1.5})
    assert named(job.dumps()) == {}


def test_work_that_is_uneven_by_chance_names_nobody():
    for seed in range(4 * int(os.environ.get("FUZZ", "1"))):
        rng = random.Random(seed)
        job = slowed(FLAT, ddp, lambda _, rng=rng: {r: rng.uniform(1, 2) for r in range(3)})
        assert named(job.dumps()) == {}, seed


def test_a_pause_of_one_rank_neither_names_it_nor_hides_another():
    job = slowed(MESH, tensor_parallel, lambda n: {0: 100 if n == 9 else 1, 2: 1.25})
    assert named(job.dumps()) == {2: pytest.approx(0.19, rel=0.1)}
