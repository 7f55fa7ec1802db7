"""Seeded properties: in any layout the planted culprit is found, and nobody else."""

import pickle
import random

import pytest

from rankwatch.diagnosis.engine import diagnose
from rankwatch.records.dump import read_dump
from rankwatch.records.snapshot import Snapshot
from rankwatch.records.tracks import reduce
from tests.harness.simulation import RECORDERS, Simulation

SEEDS = range(150)


class Case:
    def __init__(self, seed, recorders=RECORDERS):
        self.random = rng = random.Random(seed)
        self.recorder = rng.choice(recorders)
        # Older Gloo records no sends, so a dump cannot show a pipeline's waits.
        stages = 1 if self.recorder == "older-gloo" else rng.choice([1, 2, 3, 4])
        self.job = Simulation(rng.choice([1, 2, 4]), rng.choice([3, 4]), stages)
        self.note = f"seed {seed}: {self.recorder}, {self.job.tp}x{self.job.dp}x{self.job.pp}"

    def pick(self, fits=lambda op, following: True):
        """Pick a rank and a position in its program, after the first step."""
        positions = [
            (rank, index)
            for rank, ops in self.job.programs.items()
            for index in range(len(ops) // 4 + 1, len(ops) - 2)
            if fits(ops[index], ops[index + 1])
        ]
        return self.random.choice(positions)

    def verdict(self, without=(), unreported=None):
        rng, snapshots = self.random, []
        step = len(self.job.programs[0]) // 2 + 12
        for rank in set(self.job.programs) - set(without):
            ring, lag = rng.choice([2000, step, step + 7]), (unreported or {}).get(rank, 0)
            dump = self.job.dump(rank, self.recorder, ring, rng.randrange(8), lag)
            # One dump is read as the agent reads it, and the rest as `rankwatch diagnose` does.
            found = reduce(read_dump(pickle.dumps(dump), is_confined=bool(snapshots)))
            snapshots.append(Snapshot(rank, found.tracks, found.last_call))
        return diagnose(snapshots)


def blame(verdict):
    return {culprit.rank: culprit.cause.value for culprit in verdict.culprits}


def test_a_job_that_ran_to_its_end_is_healthy():
    for case in map(Case, SEEDS):
        case.job.run()
        assert case.verdict().status == "healthy", case.note


def test_one_absent_rank():
    for case in map(Case, SEEDS):
        rank, case.job.stops[rank] = case.pick()
        case.job.run()
        verdict = case.verdict()
        assert blame(verdict) == {rank: "absent"}, case.note
        assert set(verdict.victims) == set(case.job.programs) - {rank}, case.note


def test_several_absent_ranks():
    for case in map(Case, SEEDS):
        job = case.job
        rank, index = case.pick()
        peers = case.random.sample(list(job.programs), 2)
        job.stops = dict.fromkeys({rank, *peers[: job.size - 2]}, index)
        job.run()
        awaited = {other for waiter in job.programs for other in job.waits_for(waiter)}
        planted = {r: "absent" for r in job.stops if job.head(r) is None and r in awaited}
        assert blame(case.verdict()) == planted, case.note


def test_missing_dumps_of_victims_do_not_hide_the_culprit():
    for case in map(Case, SEEDS):
        job = case.job
        rank, job.stops[rank] = case.pick()
        job.run()
        witness = next(other for other in job.programs if rank in job.waits_for(other))
        victims = sorted(set(job.programs) - {rank, witness})
        lost = case.random.sample(victims, max(job.size // 4, 1))
        assert blame(case.verdict(without=lost)) == {rank: "absent"}, case.note


def test_a_culprit_without_a_dump_is_unreachable():
    for seed in SEEDS:
        case = Case(seed, RECORDERS[1:])
        rank, case.job.stops[rank] = case.pick()
        case.job.run()
        assert blame(case.verdict(without=[rank])) == {rank: "unreachable"}, case.note


@pytest.mark.parametrize("change", [{"name": "broadcast"}, {"size": 7}, {"dtype": "Half"}])
def test_a_mismatch(change):
    for case in map(Case, SEEDS):
        rank, index = case.pick(lambda op, _: len(op.ranks) > 2)
        case.job.change(rank, index, **change)
        case.job.run()
        assert blame(case.verdict()) == {rank: "mismatch"}, case.note


def test_a_mismatch_that_finished():
    for seed in SEEDS:
        case = Case(seed, RECORDERS[:3])
        case.job.run()
        rank = case.random.randrange(case.job.size)
        case.job.change(rank, -2, dtype="Int")
        verdict = case.verdict()
        assert (verdict.status, blame(verdict)) == ("failed", {rank: "mismatch"}), case.note


def test_a_deadlock_names_the_ranks_on_its_cycle():
    def share_a_peer(op, following):
        return op.group != following.group and len(set(op.ranks) & set(following.ranks)) > 1

    for case in map(Case, SEEDS):
        job = case.job
        rank, index = case.pick(share_a_peer)
        job.programs[rank][index : index + 2] = job.programs[rank][index : index + 2][::-1]
        job.run()

        def reach(start, job=job):
            found = list(job.waits_for(start))
            for other in found:
                found += job.waits_for(other) - set(found)
            return found

        cycle = {other: "deadlock" for other in job.programs if other in reach(other)}
        assert rank in cycle
        assert blame(case.verdict()) == cycle, case.note


def test_a_device_that_stops_reporting():
    for seed in SEEDS:
        case = Case(seed, ["nccl", "nccl-unfinished"])
        job = case.job
        rank, index = case.pick()
        job.stops[rank] = index
        job.run()
        # The rank took part in the unreported operations, and at least one is a collective.
        collectives = [i for i in range(index) if job.programs[rank][i].name != "p2p"]
        lag = index - case.random.choice(collectives[-2:])
        assert blame(case.verdict(unreported={rank: lag})) == {rank: "device"}, case.note
