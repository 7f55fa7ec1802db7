"""Seeded properties of what an agent says, from moment to moment, of jobs on the model of NCCL."""

import contextlib
import json
import os

import pytest

from tests.harness.client import blame
from tests.harness.layouts import Layout
from tests.harness.virtual_nccl import VirtualNcclJob

SEEDS = range(4 * int(os.environ.get("FUZZ", "1")))
THRESHOLD = 20
LATER_STEPS = [8, 9]


@pytest.fixture(params=[pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in SEEDS])
def layout(request):
    return Layout(request.param, most_ranks=8, steps=200, may_block=True)


@pytest.fixture
def watch(layout, tmp_path, monkeypatch):
    """Runs the job. Gives each culprit that the metrics ever named, and the last verdict."""

    def run():
        print(layout)
        job, ever = VirtualNcclJob(tmp_path, monkeypatch, layout, stuck_after=THRESHOLD), set()
        with contextlib.closing(job):
            for _ in range(THRESHOLD):
                job.run_for(2)
                ever |= job.hosts[0].named().items()
            verdict = json.loads(job.hosts[0].get("/diagnosis"))
        print(verdict["summary"])
        return ever, verdict

    return run


def test_a_job_that_trains_is_healthy(watch):
    ever, verdict = watch()
    assert (ever, verdict["status"]) == (set(), "healthy")


@pytest.mark.parametrize("steps", [[0], LATER_STEPS], ids=["first step", "later"])
def test_a_rank_that_stops_is_named_alone(layout, watch, steps):
    rank, layout.stops[rank] = layout.pick(in_steps=steps)
    ever, verdict = watch()
    assert (ever, blame(verdict)) == ({(rank, "absent")}, {rank: "absent"})


def test_a_rank_that_misses_a_first_collective_which_no_frame_shows_is_named(tmp_path, monkeypatch):
    layout = Layout(4, most_ranks=8)
    layout.stops[1], layout.calls_from_cpp = 0, True
    assert layout.release < (2, 15)
    with contextlib.closing(VirtualNcclJob(tmp_path, monkeypatch, layout, stuck_after=60)) as job:
        job.run_for(75)
        assert job.hosts[0].named() == {1: "absent"}


def test_a_hung_kernel_is_a_hang_and_names_no_other_rank(layout, watch):
    rank, layout.hung_kernels[rank] = layout.pick(in_steps=LATER_STEPS)
    ever, verdict = watch()
    assert {named for named, _ in ever} <= {rank}
    assert verdict["status"] == "stuck"


def test_a_wrong_size_is_named_unless_blocking_wait_hides_it(layout, watch):
    rank, layout.wrong_sizes[rank] = layout.pick(
        lambda step: step.kind != "all_to_all" and step.peers[2:], in_steps=LATER_STEPS
    )
    ever, verdict = watch()
    assert ever == (set() if layout.is_blocking else {(rank, "mismatch")})
    assert verdict["status"] == "stuck"
