"""What keeps the agent's loop cheap must not make it late, or leave anything behind."""

import asyncio
import contextlib
import gc
import subprocess

import pytest

from rankwatch import proc
from rankwatch.agent.scheduling import next_tick
from tests.harness.virtual import VirtualJob


def test_loops_share_a_tick_and_one_that_is_cancelled_holds_up_no_other(start_job):
    loop = start_job().loop

    async def sleep():
        await next_tick(1.0)
        gone, half, whole = next_tick(1.0), next_tick(0.5), next_tick(1.0)
        gone.cancel()
        await half
        woken = [loop.time()]
        await asyncio.gather(whole, next_tick(0.25), next_tick(0.5))
        return *woken, loop.time()

    half, whole = loop.run_until_complete(sleep())
    assert (half % 1, whole - half) == pytest.approx((0.5, 0.5), abs=0.01)


def test_wait_counters_are_read_twice_as_often_once_a_rank_stands_still(start_job):
    job = start_job()

    def reads_in(seconds):
        job.ranks[0].requests.clear()
        job.run_for(seconds)
        return job.ranks[0].requests.count("wait_counter_values")

    assert 4 <= reads_in(20) <= 5
    job.ranks[1].trains = False
    assert reads_in(4) >= 1
    assert 4 <= reads_in(10) <= 5


def test_a_process_that_was_collected_has_no_state():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        watched = proc.Process(child.pid)
        watched.refresh()
        assert watched.state in ("R", "S", "D")
    with contextlib.closing(watched):
        watched.refresh()
        assert watched.state is None


def test_an_agent_that_stops_closes_its_descriptors(tmp_path, monkeypatch):
    gc.collect()
    before = len(proc.own_descriptors())
    with contextlib.closing(VirtualJob(tmp_path, monkeypatch)) as job:
        job.run_for(3)
    assert len(proc.own_descriptors()) <= before
