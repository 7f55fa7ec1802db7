"""When ``--on-stuck stop`` ends a job, and what is exported then. The threshold is 6 s."""

import asyncio
import contextlib
import json
import os
import signal
import time

import msgspec
import pytest

from rankwatch import runtime
from rankwatch.agent.cluster.stopping import Order
from rankwatch.agent.monitor.attempts import hang_identity
from rankwatch.agent.sinks.stopping import decision, history
from rankwatch.agent.workers.journal_reader import Stop
from rankwatch.catalogue import State
from rankwatch.diagnosis.verdict import Cause, Culprit, Status, Verdict
from rankwatch.records.incident import STOPS, PastStop
from rankwatch.records.snapshot import Snapshot, Stall
from tests.harness.client import PROMETHEUS, blame
from tests.harness.virtual import VirtualJob

VERDICT = "torch_job_verdict_info"
SAVING = [("save", "torch/serialization.py"), ("train", "/jobs/train.py")]


class NeverCompletes(str):
    """A virtual job completes an operation only once the ranks' calls are equal."""

    __eq__, __hash__ = object.__eq__, object.__hash__


@pytest.fixture
def stoppable(start_job, monkeypatch):
    """Starts a job with the option, whose ``signals`` lists what the agents have sent."""

    def start(size=2, **options):
        monkeypatch.setattr(VirtualJob, "size", size)
        return watched(start_job(**{"on_stuck": "stop", "stuck_after": 6, **options}), monkeypatch)

    return start


def watched(job, patch):
    """A real process takes real time to die, so the virtual clock must wait for that."""

    def send(pidfd, number):
        with open(f"/proc/self/fdinfo/{pidfd}") as info:
            pid = int(info.read().partition("Pid:")[2].split()[0])
        (rank,) = [rank for rank in job.ranks if rank.process.pid == pid]
        job.signals += [(rank.rank, number)] * bool(number)
        if number == signal.SIGKILL:
            rank.kill(number)

    job.signals = []
    patch.setattr(signal, "pidfd_send_signal", send)
    return job


def is_gone(job):
    return not any(rank.is_alive for rank in job.ranks)


def said(job, words):
    return [line for host in job.hosts for line in host.notices() if words in line]


def hang_and_stop(job, rank=1):
    job.ranks[rank].trains = False
    return job.seconds_until(lambda: is_gone(job))


def scrape(job, host):
    async def ask():
        reader, writer = await asyncio.open_connection(host.address.host, host.address.port)
        with contextlib.closing(writer):
            headers = "".join(f"{name}: {value}\r\n" for name, value in PROMETHEUS.items())
            writer.write(f"GET /metrics HTTP/1.0\r\n{headers}\r\n".encode())
            return (await reader.read()).decode()

    return job.loop.run_until_complete(ask())


def order_for(job, host):
    workers = tuple(worker.journal.name for worker in host.agent.runs["llm"].values())
    return Order(Stop(Verdict(status=Status.FAILED, summary="so I say"), 30), "stop", workers, 0)


def send(job, order):
    """From the first host's agent to the second's, with the job's key."""
    client = job.hosts[0].agent.jobs["llm"].job
    return job.loop.run_until_complete(client.call(client.roster.others[0], "stop", order, str))


def test_without_the_option_a_hang_is_only_reported(stoppable):
    job = stoppable(on_stuck=None)
    job.ranks[1].trains = False
    job.run_for(14)
    assert (job.hosts[0].named(), job.signals, said(job, "stopping")) == ({1: "absent"}, [], [])


def test_a_hang_ends_the_job_on_all_hosts_and_each_names_the_real_culprit(stoppable):
    job = stoppable(hosts=2)
    for host in job.hosts:
        scrape(job, host)
    assert 6 <= hang_and_stop(job) <= 12
    assert [number for _, number in job.signals] == [signal.SIGSTOP] * 2 + [signal.SIGKILL] * 2
    job.run_for(4)
    (incident,) = job.incidents()
    assert json.loads((incident / "incident.json").read_text())["complete"]
    for host in job.hosts:
        assert host.named() == {1: "absent"}
        assert set(host.metrics().reasons().values()) == {"aborted"}
        (line,) = [line for line in host.notices() if " error: stopping the job" in line]
        assert "rank 1 on host1 has not entered all_reduce" in line
        assert line.endswith(f"rankwatch diagnose {incident}")
    verdict = json.loads(job.hosts[1].get("/diagnosis"))
    saved = json.loads((incident / "verdict.json").read_text())
    assert (verdict["status"], blame(verdict)) == ("failed", {1: "absent"})
    assert verdict["summary"].endswith("; rankwatch stopped the job")
    for field in ("origin", "hosts", "advice", "evidence"):
        assert verdict[field] == saved[field]


def test_a_rank_that_holds_its_gil_goes_too(stoppable):
    job = stoppable()
    job.ranks[1].holds_gil = True
    assert 6 <= job.seconds_until(lambda: is_gone(job)) <= 30
    job.ranks[1].holds_gil = False
    assert job.hosts[0].named() == {1: "gil"}


def test_a_mismatch_pages_at_once_but_is_stopped_only_at_the_threshold(stoppable):
    job = stoppable(size=3, stuck_after=8)
    job.ranks[2].next_op = "broadcast"
    assert 8 <= job.seconds_until(lambda: is_gone(job)) <= 12
    assert job.hosts[0].named() == {2: "mismatch"}


def test_ranks_that_hang_after_a_death_are_ended_also_in_their_teardown(stoppable):
    job = stoppable(size=4, hosts=2)
    job.ranks[3].raise_error("ValueError")
    job.ranks[2].trains = False
    job.ranks[2].write("farewell", at=time.monotonic() + 0.1, error="RuntimeError", lost_peer=True)
    assert 6 <= job.seconds_until(lambda: is_gone(job)) <= 14
    assert job.hosts[0].named() == {3: "dead"}


def test_a_hang_without_a_culprit_stays_a_stuck_job_and_no_rank_is_called_unhealthy(stoppable):
    job = stoppable()
    scrape(job, host := job.hosts[0])
    for rank in job.ranks:
        rank.next_op = NeverCompletes("all_reduce")
    job.seconds_until(lambda: is_gone(job))
    job.run_for(4)
    metrics = host.metrics()
    assert metrics.value(VERDICT, status="failed", cause="network") == 1
    assert metrics.value("torch_job_stalled_seconds") > 6
    assert (metrics.reasons(), set(metrics.states().values())) == ({}, {"failed"})


def test_a_stop_signal_after_the_kill_does_not_make_it_a_cancellation(stoppable):
    job = stoppable()
    scrape(job, host := job.hosts[0])
    hang_and_stop(job)
    host.launcher.write("stop_requested", at=time.monotonic())
    job.run_for(5)
    assert (host.named(), host.metrics().reasons()[0]) == ({1: "absent"}, "aborted")


def test_an_agent_that_starts_again_finishes_the_stop_and_keeps_the_culprit(stoppable):
    job = stoppable(hosts=2)
    job.ranks[0].trains = False
    job.seconds_until(lambda: len(job.signals) == 2)
    job.hosts[1].stop_agent()
    assert job.ranks[1].is_alive
    job.hosts[1].start_agent()
    job.seconds_until(lambda: is_gone(job), at_most=3)
    assert job.hosts[1].named() == {0: "absent"}


def work(job):
    job.ranks[1].bytes_per_second = 50 << 20


def save_checkpoint(job):
    job.ranks[1].stack = SAVING


def overstay_phase(job):
    job.ranks[1].declare_phase("evaluation", timeout=7)


@pytest.mark.parametrize(
    ("begin", "why"),
    [
        (work, "rank 1 is working"),
        (save_checkpoint, "rank 1 is in the phase checkpoint"),
        (overstay_phase, "rank 1 is in the phase evaluation"),
    ],
)
def test_work_and_pauses_are_left_alone_even_once_they_page(stoppable, begin, why):
    job = stoppable(pause_limit=8)
    job.ranks[1].trains = False
    begin(job)
    job.run_for(20)
    assert job.hosts[0].metrics().select("torch_job_excused_info") == []
    assert (job.hosts[0].named(), job.signals) == ({1: "absent"}, [])
    assert len(said(job, f"warning: not stopping the job: {why}")) == 1


def test_a_rank_that_stops_working_after_the_page_is_stopped_then(stoppable):
    job = stoppable(pause_limit=8)
    job.ranks[1].trains = False
    work(job)
    job.seconds_until(lambda: said(job, "is working"))
    job.ranks[1].bytes_per_second = 0
    assert 3 <= job.seconds_until(lambda: is_gone(job)) <= 12


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_rank_that_leaves_a_long_pause_gets_a_threshold_to_reach_the_others(
    stoppable, is_declared
):
    job = stoppable(stuck_after=10, pause_limit=11)
    rank = job.ranks[1]
    rank.trains = False
    rank.declare_phase("evaluation") if is_declared else save_checkpoint(job)
    job.run_for(16)
    rank.stack = None
    (rank.directory / runtime.PHASES).write_text(json.dumps({"ended": int(is_declared)}))
    assert 8 <= job.seconds_until(lambda: is_gone(job)) <= 16


@pytest.mark.parametrize("stack", [None, SAVING])
def test_a_job_in_which_nobody_waits_is_left_alone(stoppable, stack):
    job = stoppable(pause_limit=8)
    for rank in job.ranks:
        rank.trains, rank.stack = False, stack
    job.run_for(16)
    assert job.hosts[0].metrics().value(VERDICT, status="stuck") == 1
    assert job.signals == []


def test_a_host_whose_agent_is_silent_may_be_working(stoppable):
    job = stoppable(hosts=2)
    job.hosts[1].stop_agent()
    job.ranks[1].trains = False
    job.seconds_until(lambda: said(job, "not stopping the job: there is no data from rank 1"))
    job.run_for(5)
    assert job.signals == []


def test_one_host_without_the_option_keeps_the_whole_job_running(stoppable):
    job = stoppable(hosts=2)
    for rank in job.ranks[1:]:
        rank.write("settings", **job.settings | {"on_stuck": "report"})
    job.ranks[0].trains = False
    job.run_for(14)
    assert len(said(job, "rank 1 cannot be ended: it was not started with --on-stuck stop")) == 1
    assert "not started with --on-stuck stop" in send(job, order_for(job, job.hosts[1]))
    job.run_for(2)
    assert job.signals == []


def test_a_peer_or_a_client_cannot_stop_a_job_that_trains(stoppable):
    job = stoppable(hosts=2)
    order = order_for(job, job.hosts[1])
    assert send(job, order) == "rank 1 has made progress lately"
    earlier = msgspec.structs.replace(order, workers=("worker-1-old",))
    assert send(job, earlier) == "the order is not for the ranks that run here now"
    assert "for the agents of a job" in job.hosts[1].get("/peer/stop", "POST")
    job.run_for(2)
    assert job.signals == []


def test_a_hang_that_ends_just_before_the_kill_is_neither_stopped_nor_counted(
    stoppable, monkeypatch
):
    job, write = stoppable(), history.write

    def recover_meanwhile(incident, stops):
        write(incident, stops)
        if stops:
            job.ranks[1].declare_phase("evaluation")
            job.hosts[0].agent.runs["llm"][1].poll()

    monkeypatch.setattr(history, "write", recover_meanwhile)
    job.ranks[1].trains = False
    job.run_for(12)
    (incident,) = job.incidents()
    assert (job.signals, json.loads((incident / STOPS).read_text())) == ([], [])


def test_a_job_that_is_being_cancelled_is_left_to_its_launcher(stoppable):
    job = stoppable()
    job.ranks[1].trains = False
    job.run_for(4)
    job.hosts[0].launcher.write("stop_requested", at=time.monotonic())
    job.seconds_until(lambda: said(job, "its launcher has been told to stop it already"))
    assert job.signals == []


def test_without_a_saved_incident_there_is_no_stop(stoppable, tmp_path):
    (tmp_path / "a-file").touch()
    job = stoppable(incident_dir=str(tmp_path / "a-file" / "incidents"))
    job.ranks[1].trains = False
    job.seconds_until(lambda: said(job, "not stopping the job: its incident could not be saved"))
    job.run_for(5)
    assert job.signals == []


def test_there_is_no_stop_while_the_earlier_ones_cannot_be_counted(stoppable, monkeypatch):
    job = stoppable()
    job.hang_disk(monkeypatch)
    job.ranks[1].trains = False
    job.seconds_until(lambda: said(job, f"not stopping the job: cannot read {job.incident_dir}"))
    assert job.signals == []


def test_an_agent_that_may_not_signal_a_rank_says_so(stoppable, monkeypatch):
    def refuse(pidfd, number):
        raise PermissionError

    job = stoppable()
    monkeypatch.setattr(signal, "pidfd_send_signal", refuse)
    job.ranks[1].trains = False
    job.seconds_until(lambda: said(job, "cannot be ended: the agent may not signal its process"))
    assert said(job, "error:") == []


def test_an_agent_in_another_pid_namespace_says_so_when_the_job_starts(stoppable, monkeypatch):
    monkeypatch.setattr(VirtualJob, "_lock_holder", lambda job, directory: 0)
    job = stoppable()
    (line,) = said(job, "--on-stuck stop will not be able to end rank 0")
    assert line.endswith("share the pod's process namespace")
    job.ranks[1].trains = False
    job.seconds_until(lambda: said(job, "rank 1 may be working, which could not be measured"))
    assert job.signals == []


def test_without_pidfds_the_pid_that_holds_the_journal_is_signalled(stoppable, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open")
    job = stoppable()
    job.ranks[1].trains = False
    job.seconds_until(lambda: said(job, "error: stopping the job"))
    job.run_for(1)
    assert [rank.process.wait(10) for rank in job.ranks] == [-signal.SIGKILL] * 2
    assert job.hosts[0].launcher.process.poll() is None


def scrapes_of_the_page_before_the_stop(job):
    job.ranks[1].trains = False
    pages = 0
    while not is_gone(job) and pages < 3:
        pages += "torch_job_culprit_info{" in scrape(job, job.hosts[0])
        job.run_for(12)
    return pages


def test_a_job_that_restarts_in_place_is_scraped_first_and_its_stop_is_shown_afterwards(stoppable):
    job = stoppable(linger=20)
    (host,) = job.hosts
    for worker in host.agent.runs["llm"].values():
        worker.info.hello = msgspec.structs.replace(worker.info.hello, restarts_left=True)
    assert scrapes_of_the_page_before_the_stop(job) == 1
    assert (host.named(), host.metrics().reasons()[0]) == ({1: "absent"}, "restarting")
    assert json.loads(host.get("/diagnosis"))["will_restart"]
    job.restart(job.hosts[0])
    job.run_for(2)
    assert (host.named(), host.metrics().reasons()) == ({1: "absent"}, {})
    assert 15 <= job.seconds_until(lambda: not host.named()) <= 20


def test_where_the_agent_may_end_with_the_job_the_page_is_scraped_twice_first(stoppable):
    job = stoppable()
    for worker in job.hosts[0].agent.runs["llm"].values():
        worker.launcher = None
    assert scrapes_of_the_page_before_the_stop(job) == 2
    (told,) = [rank for rank in job.ranks if "print-notice" in rank.requests]
    assert "error: stopping the job" in (told.directory / runtime.NOTICES).read_text()


def test_the_fourth_time_is_not_stopped_even_with_new_agents_and_one_kept_incident(tmp_path):
    def attempt(name, stack=None):
        settings = {"stuck_after": 4, "incident_dir": str(tmp_path / "saved"), "incident_keep": 1}
        (tmp_path / name).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(VirtualJob, "size", 2)
            job = watched(VirtualJob(tmp_path / name, patch, on_stuck="stop", **settings), patch)
            with contextlib.closing(job):
                job.run_for(2)
                job.ranks[1].trains, job.ranks[1].stack = False, stack
                job.seconds_until(lambda: said(job, "stopping the job"))
                job.run_for(1)
                return is_gone(job), *said(job, "stopping the job")

    for count in (1, 2, 3):
        is_stopped, line = attempt(str(count))
        assert is_stopped
        assert f"stop {count} of at most 3" in line
    for name in "45":
        is_stopped, line = attempt(name)
        assert not is_stopped
        assert "not stopping the job: the same failure has come back 3 times" in line
    is_stopped, line = attempt("elsewhere", [("log_metrics", "/jobs/report.py")])
    assert is_stopped
    assert "stop 1 of" in line


def test_only_this_runs_stops_of_the_last_day_count(tmp_path):
    recent = PastStop("llm", "x", "a", time.time() - 3600)
    old = PastStop("llm", "x", "b", time.time() - 25 * 3600)
    for name in ("good", "damaged"):
        (tmp_path / name).mkdir()
    history.write(tmp_path / "good", [recent, old, msgspec.structs.replace(recent, run="other")])
    (tmp_path / "damaged" / STOPS).write_bytes(b'[{"run": \xff')
    assert history.read(tmp_path, "llm") == {recent}


def test_a_hang_is_the_same_at_the_same_line_and_a_freeze_on_the_same_rank():
    def identity(rank, cause, site):
        culprits = (Culprit(rank, cause, site=site),)
        return hang_identity(
            Verdict(status=Status.STUCK, summary="", cause=cause, culprits=culprits)
        )

    assert identity(1, Cause.ABSENT, "a.py:1") == identity(2, Cause.ABSENT, "a.py:1")
    assert identity(1, Cause.ABSENT, "a.py:1") != identity(1, Cause.ABSENT, "a.py:2")
    assert identity(1, Cause.FROZEN, "a.py:1") == identity(1, Cause.FROZEN, "a.py:2")
    assert identity(1, Cause.FROZEN, "a.py:1") != identity(2, Cause.FROZEN, "a.py:1")


@pytest.mark.parametrize(
    ("status", "state", "doubt"),
    [
        (Status.STUCK, State.STUCK, None),
        (Status.UNKNOWN, State.STUCK, "the verdict's status is unknown"),
        (Status.STUCK, State.FROZEN, "all ranks are frozen, as when a scheduler suspends a job"),
    ],
)
def test_an_unknown_verdict_and_a_suspended_job_are_in_doubt(status, state, doubt):
    stall = Stall(seconds=40, threshold=20, pause_limit=240, is_working=False)
    ranks = [Snapshot(rank, state=state, waited=2, stall=stall) for rank in range(2)]
    assert decision.doubt(Verdict(status=status, summary=""), ranks) == doubt
