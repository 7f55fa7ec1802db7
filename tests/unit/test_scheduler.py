"""A scheduler's doings, as an agent that outlives them sees them."""

import contextlib
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankwatch import proc
from rankwatch.agent.workers.scheduler import Scheduler
from rankwatch.catalogue import PAGE_LIMIT, Event
from tests.harness.waiting import until
from tests.unit.test_pages import Watcher


@pytest.fixture
def held(monkeypatch):
    """Call it with ranks of a virtual job, to freeze those and thaw the others."""
    ranks = []

    def hold(*new):
        for rank in (*ranks, *new):
            rank.holds_gil = rank in new
        ranks[:] = new

    def holds_worker(scheduler):
        return any(rank.process.pid == scheduler._pid for rank in ranks)

    monkeypatch.setattr(Scheduler, "holds_worker", holds_worker)
    return hold


def events(host):
    return set(host.metrics().by("event", "torch_job_event_info"))


def test_a_wait_does_not_age_while_its_job_is_suspended(start_job, held):
    job = start_job(hosts=2)
    job.ranks[3].trains = False
    job.run_for(15)
    held(*job.ranks)
    job.run_for(90)
    for host in job.hosts:
        assert (events(host), host.metrics().reasons(), host.named()) == ({"suspended"}, {}, {})
    assert job.incidents() == []
    held()
    job.run_for(2)
    assert (events(job.hosts[0]), job.hosts[0].named()) == (set(), {})
    assert job.seconds_until(lambda: job.hosts[0].named() == {3: "absent"}) < 6


@pytest.mark.slow
def test_an_agent_outside_a_suspended_job_keeps_its_page_open(start_job, held, monkeypatch):
    job = start_job()
    watcher = Watcher(job, monkeypatch, 5)
    job.ranks[3].trains = False
    watcher.until_paged()
    held(*job.ranks)
    job.run_for(2 * PAGE_LIMIT)
    assert job.hosts[0].metrics().value("torch_job_page", alert="TorchRankCulprit") == 1
    held()
    job.run_for(10)
    assert watcher.history == [frozenset(), {("TorchRankCulprit", "3", "absent")}]


@pytest.mark.parametrize("ranks", [[3], [2, 3]], ids=["one rank", "one host"])
def test_freezing_only_a_part_of_a_job_is_a_hang(start_job, held, ranks):
    job = start_job(hosts=2)
    held(*(job.ranks[rank] for rank in ranks))
    assert job.seconds_until(lambda: list(job.hosts[0].named()) == ranks) < 25


def test_a_job_that_survives_a_stop_signal_is_watched_again(start_job):
    job = start_job()
    (host,) = job.hosts
    host.launcher.write("stop_requested", at=time.monotonic())
    job.run_for(1)
    assert (events(host), host.metrics().value("rankwatch_run_stopping")) == ({"cancelled"}, 1)
    job.run_for(60)
    assert (events(host), host.metrics().value("rankwatch_run_stopping")) == (set(), 0)


@pytest.fixture
def step():
    """A real task with a worker below it, and what an agent makes of them."""
    command = ["sh", "-c", "sleep 3600 & echo $!; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as task:
        pid = int(task.stdout.readline())
        process, hello = proc.Process(pid), SimpleNamespace(pid=pid, slurm_task=task.pid)

        def watch():
            journal = SimpleNamespace(process=process, hello=hello)
            return contextlib.closing(Scheduler(journal, time.monotonic))

        yield SimpleNamespace(task=task, worker=pid, watch=watch)
        os.kill(pid, signal.SIGKILL)
        task.kill()
        process.close()


def test_a_stopped_worker_is_suspended_only_with_its_task(step):
    with step.watch() as scheduler:
        os.kill(step.worker, signal.SIGSTOP)
        until(lambda: proc.is_stopped(step.worker))
        assert (scheduler.holds_worker(), scheduler.announced) == (False, None)
        step.task.send_signal(signal.SIGSTOP)
        until(scheduler.holds_worker)
        assert (scheduler.announced, scheduler.has_lost_task()) == (Event.SUSPENDED, False)
        step.task.kill()
        assert scheduler.has_lost_task()


def test_a_frozen_cgroup_of_version_2_above_the_workers_own(step):
    tops = [mount.point for mount in proc.mounts(os.getpid()) if mount.kind == "cgroup2"]
    own = dict(proc.cgroups(os.getpid(), "freezer")).get(2, "/")
    try:
        home = Path(tops[0] + own)
        (inner := home / f"rankwatch-test-{uuid.uuid4().hex[:8]}/task").mkdir(parents=True)
    except (IndexError, OSError) as error:
        pytest.skip(f"cannot make a cgroup of version 2: {error}")
    try:
        (inner / "cgroup.procs").write_text(str(step.worker))
        with step.watch() as scheduler:
            assert not scheduler.holds_worker()
            (inner.parent / "cgroup.freeze").write_text("1")
            until(scheduler.holds_worker)
    finally:
        (home / "cgroup.procs").write_text(str(step.worker))
        inner.rmdir()
        inner.parent.rmdir()


def test_a_crash_still_pages_when_slurm_then_terminates_the_other_hosts(start_job, monkeypatch):
    job = start_job(hosts=2)
    watcher, (rest, crashed) = Watcher(job, monkeypatch, 5), job.hosts
    for rank in job.ranks[2:]:
        rank.kill(signal.SIGKILL)
    crashed.launcher.write("finished", pid=1, status=1)
    watcher.until_paged()
    job.seconds_until(lambda: not crashed.agent.jobs)
    rest.launcher.write("stop_requested", at=time.monotonic())
    for rank in job.ranks[:2]:
        rank.kill(signal.SIGTERM)
    rest.launcher.write("finished", pid=1, status=-signal.SIGTERM)
    job.seconds_until(lambda: not rest.agent.jobs)
    assert watcher.firing
    assert len(watcher.pages) == 1
