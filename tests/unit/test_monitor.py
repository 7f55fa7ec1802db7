"""When the agent exports a verdict, and which agent does. The threshold is 20 s."""

import collections
import json
import signal
import time

import pytest

from tests.harness.client import blame
from tests.harness.virtual import KINDS

VERDICT = "torch_job_verdict_info"


def test_a_healthy_job_has_no_verdict_and_its_stacks_are_never_read(start_job):
    job = start_job()
    job.run_for(60)
    metrics = job.hosts[0].metrics()
    assert metrics.states() == dict.fromkeys(range(4), "running")
    assert metrics.select(VERDICT) == []
    assert all("stacks" not in rank.requests for rank in job.ranks)


@pytest.mark.parametrize("kind", KINDS)
def test_an_absent_rank_is_a_suspect_at_half_the_threshold_and_then_the_culprit(start_job, kind):
    job = start_job(kind=kind)
    (host,), began = job.hosts, job.loop.now
    job.ranks[2].trains = False
    job.seconds_until(lambda: host.named("suspect"))
    assert 10 <= job.loop.now - began <= 13
    assert (host.named("suspect"), host.named()) == ({2: "absent"}, {})
    job.seconds_until(host.named)
    assert 20 <= job.loop.now - began <= 23
    metrics = host.metrics()
    (culprit,) = metrics.select("torch_job_culprit_info")
    assert culprit.labels == {"run": "llm", "rank": "2", "host": "host0", "cause": "absent"} | {
        "group": "0",
        "op": "all_reduce",
        "site": "train.py:7",
        "origin": "unknown",
    }
    assert metrics.states() == {0: "stuck", 1: "stuck", 2: "idle", 3: "stuck"}
    assert [metrics.in_flight(rank) for rank in range(4)] == [{"0": 1}, {"0": 1}, {}, {"0": 1}]

    job.ranks[2].trains = True
    assert job.seconds_until(lambda: not host.metrics().select(VERDICT)) <= 2


def test_waits_that_stay_under_half_the_threshold_export_nothing(start_job):
    job = start_job()
    for rank in job.ranks:
        rank.trains = False
        for _ in range(8):
            job.run_for(1)
            assert job.hosts[0].metrics().select(VERDICT) == []
        rank.trains = True
        job.run_for(2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_that_holds_its_gil_is_named_for_that(start_job, kind):
    job = start_job(kind=kind)
    job.ranks[1].holds_gil = True
    assert 20 <= job.seconds_until(job.hosts[0].named) <= 23
    assert job.hosts[0].named() == {1: "gil"}


def test_a_mismatch_does_not_wait_for_the_threshold(start_job):
    job = start_job(stuck_after=300)
    job.ranks[3].next_op = "broadcast"
    assert job.seconds_until(job.hosts[0].named) <= 8
    assert job.hosts[0].named() == {3: "mismatch"}


def test_a_job_in_which_nobody_moves_is_idle_and_has_no_culprit(start_job):
    job = start_job()
    for rank in job.ranks:
        rank.trains = False
    assert 20 <= job.seconds_until(lambda: job.hosts[0].metrics().select(VERDICT)) <= 23
    assert job.hosts[0].metrics().value(VERDICT, status="stuck", cause="idle") == 1
    assert job.hosts[0].named() == {}


def test_a_death_and_its_verdict_show_in_the_same_scrape(start_job):
    job = start_job(stuck_after=300)
    (host,) = job.hosts
    job.ranks[1].raise_error("ValueError")
    job.run_for(0.1)
    for rank in (0, 2, 3):
        job.ranks[rank].raise_error("RuntimeError", lost_peer=True)
    assert job.seconds_until(lambda: host.metrics().reasons()) <= 4
    assert host.named() == {1: "dead"}
    job.run_for(1)
    assert host.metrics().reasons() == {0: "aborted", 1: "dead", 2: "aborted", 3: "aborted"}


def test_a_victim_that_is_stopped_without_a_trace_keeps_its_wait(start_job):
    job = start_job(stuck_after=300)
    job.ranks[1].trains = False
    job.run_for(8)
    job.done += 1  # older Gloo records an operation as finished when a peer dies
    job.run_for(0.1)
    job.ranks[1].kill(signal.SIGKILL)
    job.run_for(0.3)
    for rank in (0, 2, 3):
        job.ranks[rank].kill(signal.SIGTERM)
    job.seconds_until(job.hosts[0].named)
    verdict = json.loads(job.hosts[0].get("/diagnosis"))
    assert blame(verdict) == {1: "dead"}
    assert [(link["waiters"], link["op"]) for link in verdict["waits"]] == [("0,2-3", "all_reduce")]


def test_only_the_first_agent_exports_the_verdict(start_job):
    job = start_job(hosts=2)
    first, second = job.hosts
    job.ranks[3].trains = False
    assert 20 <= job.seconds_until(first.named) <= 23
    assert (first.named(), second.named()) == ({3: "absent"}, {})


def test_the_next_agent_takes_over_when_the_first_is_lost(start_job):
    job = start_job(hosts=4)
    job.ranks[2].trains = False
    job.seconds_until(job.hosts[0].named)
    job.hosts[0].stop_agent()
    assert job.seconds_until(job.hosts[1].named) <= 8
    assert [host.named() for host in job.hosts[1:]] == [{2: "absent"}, {}, {}]


def test_after_a_death_every_agent_with_a_failed_worker_exports_the_verdict(start_job):
    job = start_job(hosts=2, stuck_after=300)
    for rank in (3, 0, 1, 2):
        job.ranks[rank].raise_error("RuntimeError", lost_peer=rank != 3)
    job.run_for(4)
    assert [host.named() for host in job.hosts] == [{3: "dead"}] * 2


def test_a_stop_on_one_host_explains_the_lost_connections_on_another(start_job):
    job = start_job(hosts=2)
    job.hosts[1].launcher.write("stop_requested", at=time.monotonic())
    for rank in job.ranks:
        rank.raise_error("RuntimeError", lost_peer=True)
    for _ in range(12):
        job.run_for(0.5)
        shown = job.hosts[0].metrics()
        assert (shown.reasons(), shown.select(VERDICT)) == ({}, [])
    assert job.triggers() == []


def test_an_agent_that_starts_in_a_hang_knows_how_old_it_is(start_job):
    job = start_job()
    (host,) = job.hosts
    job.ranks[0].trains = False
    job.run_for(15)
    host.stop_agent()
    job.run_for(10)
    host.start_agent()
    assert job.seconds_until(host.named) <= 6
    assert host.named() == {0: "absent"}


@pytest.mark.parametrize("kind", KINDS)
def test_reading_a_worker_changes_nothing(start_job, kind):
    job = start_job(kind=kind)
    job.ranks[2].trains = False
    job.run_for(25)
    for number in range(1, 200):  # more new names than the limiter has credit for
        job.ranks[0].make_group(number)
    job.ranks[3].kill(signal.SIGKILL)
    job.run_for(1)
    agent = job.hosts[0].agent
    workers = list(agent.runs["llm"].values())
    before = state_of(workers)
    for worker in workers:
        assert worker.snapshot().rank == worker.view().info.rank
    assert list(agent.metrics())
    assert state_of(workers) == before


def state_of(value, seen=None):
    """Everything that can be reached through our own objects and plain containers."""
    seen = {} if seen is None else seen
    if isinstance(value, int | float | str | bytes | None):
        return value
    if id(value) in seen:
        return "again"
    seen[id(value)] = value
    if isinstance(value, dict):
        return [(state_of(key, seen), state_of(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
        return [state_of(item, seen) for item in value]
    is_ours = type(value).__module__.startswith("rankwatch") and hasattr(value, "__dict__")
    return state_of(vars(value), seen) if is_ours else id(value)
