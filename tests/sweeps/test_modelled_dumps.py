"""Seeded properties of the dump files that jobs on the model of NCCL leave."""

import os
import pickle

from rankwatch.diagnosis.engine import diagnose
from rankwatch.diagnosis.young_jobs import CAVEAT
from rankwatch.records.dump import read_dump
from rankwatch.records.snapshot import Snapshot
from rankwatch.records.tracks import reduce
from tests.harness.layouts import Layout

SEEDS = range(12 * int(os.environ.get("FUZZ", "1")))


def verdicts(job, without=()):
    """From whole dumps, and from dumps of the unfinished entries alone."""
    job.run_for(4)
    for only_active in (False, True):
        dumps = {p.rank: p.dump(only_active=only_active) for p in job.processes}
        found = {
            r: reduce(read_dump(pickle.dumps(d))) for r, d in dumps.items() if r not in without
        }
        yield diagnose(Snapshot(rank, one.tracks, one.last_call) for rank, one in found.items())


def blame(verdict):
    return {culprit.rank: culprit.cause.value for culprit in verdict.culprits}


def test_a_job_that_ran_to_its_end_is_healthy():
    for job in map(Layout, SEEDS):
        assert {verdict.status.value for verdict in verdicts(job)} == {"healthy"}, str(job)
        assert {step.kind for step in job.at} == {"finished"}, str(job)


def test_a_rank_that_stops_is_named_alone():
    for job in map(Layout, SEEDS):
        rank, job.stops[rank] = job.pick()
        assert list(map(blame, verdicts(job))) == [{rank: "absent"}] * 2, str(job)


def test_in_the_first_step_only_a_communicator_that_is_being_made_can_hide_a_wait():
    for job in map(Layout, SEEDS):
        rank, job.stops[rank] = job.pick(in_steps=[0])
        whole, _ = verdicts(job)
        if job.is_eager:
            assert blame(whole) == {rank: "absent"}, str(job)
        elif blame(whole) != {rank: "absent"}:
            assert CAVEAT in whole.notes or whole.status == "unknown", str(job)


def test_a_hung_kernel_is_a_hang_and_names_no_other_rank():
    for job in map(Layout, SEEDS):
        rank, job.hung_kernels[rank] = job.pick()
        for verdict in verdicts(job):
            assert blame(verdict) in ({}, {rank: "device"}), str(job)
            assert verdict.status == "stuck", str(job)


def test_a_wrong_size_is_named():
    for job in map(Layout, SEEDS):
        rank, job.wrong_sizes[rank] = job.pick(lambda s: s.kind != "all_to_all" and s.peers[2:])
        assert list(map(blame, verdicts(job))) == [{rank: "mismatch"}] * 2, str(job)


def test_missing_dumps_never_turn_the_blame_on_a_rank_that_left_one():
    for job in map(Layout, SEEDS):
        rank, job.stops[rank] = job.pick()
        lost = job.random.sample(range(job.size), job.size // 3)
        for verdict in verdicts(job, lost):
            assert blame(verdict).keys() <= {rank, *lost}, str(job)
