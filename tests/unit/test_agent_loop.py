"""What keeps the agent's loop cheap must not make it late, or leave anything behind."""

import asyncio
import contextlib
import gc
import subprocess

import pytest

from rankwatch import proc
from rankwatch.agent.scheduling import next_tick
from rankwatch.agent.sources.wait_counters import WaitCounters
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


def test_wait_counters_are_read_more_often_once_a_rank_stands_still(start_job):
    job = start_job()

    def reads_in(seconds):
        job.ranks[0].requests.clear()
        job.run_for(seconds)
        return job.ranks[0].requests.count("wait_counter_values")

    assert 4 <= reads_in(40) <= 5
    job.ranks[1].trains = False
    assert reads_in(4) >= 1
    assert 4 <= reads_in(10) <= 5


def test_the_end_of_a_compile_shows_as_soon_as_in_a_rank_that_stands_still(start_job):
    job = start_job()

    def becomes_paused(active):
        counter = {"active_count": active, "total_calls": 1, "total_time_us": 1, "max_time_us": 1}
        job.ranks[0].replies["wait_counter_values"] = {"pytorch.dynamo_compile": counter}
        worker = job.hosts[0].agent.runs["llm"][0]
        return job.seconds_until(lambda: bool(worker.source(WaitCounters).pause()) == bool(active))

    assert becomes_paused(1) <= 9
    assert becomes_paused(0) <= 3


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
