"""Which stops are evictions. tests/cluster has the same on real pods."""

import asyncio
import os
import signal
import time

import pytest

from rankwatch import runtime
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.metrics.scrapers import Scraper


@pytest.fixture
def pods(start_job, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")

    def start(count):
        job = start_job(hosts=count)
        for host in job.hosts:  # so that it keeps an ending until the test has seen it
            host.agent.scrapers.record(Scraper("prometheus", "", True), host.agent.clock())
        return job

    return start


def tell_to_stop(job, times):
    """``times`` has the seconds from now at which each of those pods is told."""
    began = time.monotonic()
    for pod, after in sorted(times.items(), key=lambda item: item[1]):
        job.run_for(began + after - time.monotonic())
        job.hosts[pod].launcher.write("stop_requested", at=time.monotonic())
    job.run_for(5)


def evicted(job):
    found = (host.metrics().select("torch_job_evicted_info") for host in job.hosts)
    return {int(sample.labels["host"][-1]) for samples in found for sample in samples}


STOPS = {
    "one pod": (4, {3: 0}, {3}),
    "the first pod": (2, {0: 0}, {0}),
    "one pod, and the other by its controller": (2, {1: 0, 0: 1}, {1}),
    "one pod, and the rest by their controller": (4, {2: 0, 0: 1, 1: 1, 3: 1.1}, {2}),
    "two pods of one node": (4, {0: 0, 1: 0.1, 2: 1.1, 3: 1.1}, {0, 1}),
    "two pods, one after the other": (4, {3: 0, 2: 30}, {2, 3}),
    "a deletion": (2, {1: 0, 0: 0.3}, set()),
    "a deletion at a limited rate": (4, {3: 0, 2: 0.4, 1: 0.8, 0: 1.2}, set()),
    "a deletion that one slow node hears of late": (4, {1: 0, 2: 0, 3: 0, 0: 3}, set()),
}


@pytest.mark.parametrize(("count", "times", "expected"), STOPS.values(), ids=STOPS)
def test_pods_that_are_told_ahead_of_the_rest_are_evicted(pods, count, times, expected):
    job = pods(count)
    tell_to_stop(job, times)
    assert evicted(job) == expected


def test_a_report_that_is_slow_to_arrive_does_not_hide_an_eviction(pods, monkeypatch):
    job, delays, call = pods(2), [0.9], JobClient.call

    async def slow_at_first(self, peer, verb, *arguments):
        if verb == "stopping" and delays:
            await asyncio.sleep(delays.pop())
        return await call(self, peer, verb, *arguments)

    monkeypatch.setattr(JobClient, "call", slow_at_first)
    tell_to_stop(job, {1: 0, 0: 1})
    assert (evicted(job), delays) == ({1}, [])


def test_outside_kubernetes_nothing_is_evicted(start_job, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    job = start_job(hosts=2)
    tell_to_stop(job, {1: 0})
    assert evicted(job) == set()


def test_a_pod_that_is_stopped_after_another_has_failed_is_not_evicted(pods):
    job = pods(2)
    job.ranks[0].raise_error("ValueError: bad batch")
    job.ranks[1].kill(signal.SIGTERM)
    tell_to_stop(job, {1: 1.5})
    assert (evicted(job), job.hosts[0].named()) == (set(), {0: "dead"})


def test_a_pod_that_is_killed_before_it_reports_its_end_still_explains_the_others(pods):
    job = pods(2)
    tell_to_stop(job, {1: 0})
    job.hosts[1].stop_agent()
    for rank in job.ranks[:2]:
        rank.raise_error("RuntimeError: Connection closed by peer", lost_peer=True)
    job.run_for(20)
    assert job.hosts[0].metrics().states() == {0: "exited", 1: "exited"}
    assert "the pod of host1 was evicted or deleted" in job.hosts[0].notices()[0]


@pytest.mark.parametrize(("has_hook", "state"), [(True, "exited"), (False, "failed")])
def test_a_pre_stop_hook_explains_ranks_that_are_killed_with_their_container(pods, has_hook, state):
    job = pods(2)
    for rank in job.ranks[2:]:
        if has_hook:
            (rank.directory / runtime.STOPPING).touch()
            os.utime(rank.directory / runtime.STOPPING, (time.time(), time.time()))
        rank.kill(signal.SIGKILL)
    job.run_for(5)
    assert job.hosts[1].metrics().states() == {2: state, 3: state}
    assert evicted(job) == ({1} if has_hook else set())
