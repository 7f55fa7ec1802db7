"""What NCCL does differently from Gloo, on small jobs that are written out by hand."""

import json
import re
import signal

import msgspec
import pytest

from rankwatch import proc
from rankwatch.agent.recorders.activity import Activity
from rankwatch.agent.workers.view import GroupView, Progress
from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis.engine import diagnose
from rankwatch.diagnosis.tables import tables
from rankwatch.records.journal import Group
from rankwatch.records.snapshot import End
from tests.harness.client import blame as named
from tests.unit import test_engine
from tests.unit.test_engine import FIRST, IDLE, STUCK, blame, but, live, op, rank, waiting

# Groups that share a name


@pytest.fixture
def mesh(monkeypatch):
    """Makes ranks of a 2 x 2 mesh, both of whose pairs are called "1"."""

    def member(number, *entries):
        monkeypatch.setitem(test_engine.GROUPS, "1", [0, 1] if number < 2 else [2, 3])
        return rank(number, FIRST, *entries)

    return member


def test_sibling_groups_are_told_apart_by_their_members(mesh):
    ahead = [mesh(n, op("all_reduce", 1, group="1"), waiting()) for n in (0, 1)]
    job = [*ahead, mesh(2, waiting(seq=1, group="1")), mesh(3)]
    assert blame(*job) == {3: "absent"}
    assert "all_reduce #1 of pp (group 1 of ranks 2 and 3)" in str(diagnose(job).waits)
    memberships = next(table for table in tables(job) if table.name == "memberships")
    assert {("1 of ranks 0 and 1", "0-1"), ("1 of ranks 2 and 3", "2-3")} < set(memberships.rows)


def test_siblings_may_call_different_things(mesh):
    job = [mesh(n, op("all_reduce", 1, group="1", size=4 if n < 2 else 9)) for n in range(4)]
    assert diagnose(job).status == "healthy"
    assert diagnose(live(job)).status == "healthy"


def test_a_sibling_is_found_for_a_rank_whose_dump_lists_no_members(mesh, monkeypatch):
    job = [mesh(n, op("all_reduce", 1, group="1"), waiting()) for n in (0, 1)] + [mesh(3)]
    monkeypatch.delitem(test_engine.GROUPS, "1")
    assert blame(*job, rank(2, FIRST, waiting(seq=1, group="1"))) == {3: "absent"}


def test_each_sibling_has_its_own_wait(mesh):
    job = [mesh(n, *[waiting(seq=1, group="1")] * (n in (0, 2))) for n in range(4)]
    assert blame(*job) == {1: "absent", 3: "absent"}


# Enqueued is not arrived

TIMED = op("all_reduce", 1, time_discovered_started_ns=5)
STARTED = [rank(n, TIMED, op("all_reduce", 2, "started")) for n in range(4)]


def test_with_timing_the_gpu_that_has_not_started_is_named():
    job = but(STARTED, rank(2, TIMED, waiting()))
    assert blame(*job) == {2: "device"}
    assert "its GPU has not started it" in diagnose(job).summary


def test_a_rank_without_timing_never_reads_as_started_and_is_not_blamed():
    assert blame(*but(STARTED, STUCK[2])) == {}


def test_most_gpus_do_not_hang_at_once():
    assert blame(*but(STARTED, *(rank(n, TIMED, waiting()) for n in (1, 2, 3)))) == {}


def test_a_gpu_that_waits_for_a_message_first_is_not_blamed():
    receive, send = (waiting(n, 0, group="1", p2p=1) for n in ("recv 0<-1", "send 1->0"))
    receiver, sender = rank(1, TIMED, receive, waiting()), rank(3, TIMED, send, waiting())
    assert blame(*but(STARTED, receiver, sender)) == {}


@pytest.mark.parametrize(
    ("job", "says"),
    [
        (STUCK, "a GPU or the network is at fault.*Xid.*TORCH_NCCL_ENABLE_TIMING=1"),
        ([rank(n, waiting("nccl2:all_reduce", 1)) for n in range(4)], "a GPU or the net.*link$"),
        (STARTED, "every member's GPU has started it.*points at the network"),
        ([rank(n, waiting("gloo:all_reduce", 1)) for n in range(4)], "all have arrived"),
    ],
)
def test_the_network_alone_is_blamed_only_when_all_have_arrived(job, says):
    verdict = diagnose(job)
    assert (verdict.cause, verdict.culprits) == ("network", ())
    assert re.search(says, verdict.summary), verdict.summary


# A receive that a later send has overtaken


def test_a_rank_whose_gpu_waits_for_the_culprit_is_a_victim_on_any_line():
    receiver = rank(1, FIRST, waiting("recv 1<-2", 1, p2p=1), op("send 1->0", 1, p2p=2))
    assert blame(*live(but(STUCK, receiver, IDLE[2]), blocked=False)) == {2: "absent"}


def overtaken(number, source, target):
    receive = waiting(f"recv {number}<-{source}", 1, p2p=1)
    return rank(number, FIRST, receive, op(f"send {number}->{target}", 1, p2p=2))


def test_a_chain_of_such_receives_leads_to_the_rank_that_has_nothing_pending():
    last = rank(0, FIRST, waiting("recv 0<-1", 1, p2p=2))
    job = [last, overtaken(1, 2, 0), overtaken(2, 3, 1), IDLE[3]]
    assert blame(*job) == blame(*live(job, blocked=False, waited=1.0)) == {3: "absent"}


def test_an_early_receive_does_not_excuse_a_rank_whose_sender_waits_for_it_or_trains():
    last = rank(0, FIRST, waiting("recv 0<-1", 1, p2p=2))
    sender = rank(2, FIRST, waiting("send 2->0", 1, p2p=1))
    assert blame(last, overtaken(1, 2, 0), sender) == {1: "absent"}
    still = live([last, overtaken(1, 2, 0)], blocked=False, waited=1.0)
    assert blame(*still, *live([IDLE[2]])) == {1: "absent"}


def test_an_absent_rank_of_a_job_with_messages_has_its_entries_read_once(start_job):
    job = start_job(kind="device")
    for member in job.ranks:
        member.p2p_seq_id = 1
    job.ranks[2].trains = False
    job.run_for(9)
    assert "dump_nccl_trace_json with entries" not in job.ranks[2].requests
    job.run_for(25)
    assert job.ranks[2].requests.count("dump_nccl_trace_json with entries") == 1
    assert job.hosts[0].named() == {2: "absent"}


# Aborts


def aborted(snapshot):
    end = End("killed by SIGABRT", reason=Reason.DEAD, is_abort=True, is_first=True)
    return msgspec.structs.replace(snapshot, state=State.FAILED, blind=True, end=end)


def test_the_watchdog_aborts_the_rank_whose_gpu_failed():
    peer = rank(3, FIRST, waiting(seq=1, group="1"))
    assert blame(*but(live(IDLE), *live([peer]), aborted(IDLE[1]))) == {1: "dead"}


def test_an_abort_names_nobody_if_it_may_follow_from_a_peers_end():
    assert blame(*but(live(IDLE), aborted(IDLE[1]), aborted(IDLE[3]))) == {}
    assert blame(*but(live(IDLE[:3]), aborted(IDLE[1]))) == {}


def test_an_abort_after_a_peer_has_gone_is_not_the_aborted_ranks_fault():
    def gone(**end):
        return msgspec.structs.replace(IDLE[3], state=State.EXITED, end=End("", at=-2, **end))

    waiter = msgspec.structs.replace(aborted(STUCK[1]), blind=False)
    assert blame(*but(live(STUCK), waiter, gone(has_finished=True))) == {3: "dead"}
    assert blame(*but(live(IDLE), aborted(IDLE[1]), gone(reason=Reason.VANISHED))) == {}


def test_an_abort_may_be_gloos_in_a_job_that_also_has_nccl():
    sender = rank(3, FIRST, waiting("gloo:all_reduce", 1, group="1"))
    assert blame(*but(live(IDLE), *live([sender]), aborted(IDLE[1]))) == {}


@pytest.mark.parametrize(("stalled", "may_time_out"), [(0.1, False), (560, True)])
def test_an_early_receive_of_a_rank_that_trains_does_not_time_out(stalled, may_time_out):
    group = GroupView(Group(0, "0", (), ()), Activity(1, 0, oldest=560, timeout=600), 3600)
    assert Progress(3600, [group], last_progress=stalled).may_time_out is may_time_out


def verdict_of(job):
    return json.loads(job.hosts[0].get("/diagnosis"))


@pytest.mark.parametrize(("kind", "hosts"), [("hook", 1), ("device", 4)])
def test_a_timeout_and_its_aborts_do_not_change_the_culprit(start_job, monkeypatch, kind, hosts):
    monkeypatch.setattr(proc, "_PF_DUMPCORE", 0)  # the watchdog's thread aborts
    job = start_job(kind=kind, hosts=hosts)
    job.ranks[2].trains = False
    job.seconds_until(job.hosts[0].named)
    waiters = [job.ranks[n] for n in (0, 1, 3)]
    for waiter in waiters:
        waiter.replies["c10d_health_check"] = {"healthy": False, "unhealthy_backends": ["nccl2"]}
    job.run_for(15)
    for member in [*waiters, job.ranks[2]]:
        member.kill(signal.SIGABRT)
        for _ in range(8):
            job.run_for(0.5)
            assert job.hosts[0].named() == {2: "absent"}
    assert (verdict_of(job)["status"], named(verdict_of(job))) == ("failed", {2: "absent"})
    assert len(job.incidents()) == 1


def test_a_hang_that_has_just_healed_does_not_explain_a_failure(start_job):
    job = start_job(kind="hook")
    job.ranks[2].trains = False
    job.seconds_until(job.hosts[0].named)
    job.ranks[2].trains = True
    job.run_for(1)
    job.ranks[1].raise_error("RuntimeError", lost_peer=True)
    job.run_for(8)
    assert 2 not in job.hosts[0].named()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGABRT])
def test_a_culprit_that_ends_before_any_timeout_is_dead(start_job, monkeypatch, number):
    monkeypatch.setattr(proc, "_PF_DUMPCORE", 0)
    job = start_job(kind="hook")
    job.ranks[2].trains = False
    job.seconds_until(job.hosts[0].named)
    job.ranks[2].kill(number)
    job.seconds_until(lambda: job.hosts[0].named() == {2: "dead"}, at_most=10)


# Coalesced operations and outputs


def uneven_gather(sizes, state="completed", **more):
    members = [waiting("_broadcast_oop", size=size, **more) for size in sizes]
    return [*members, op("ALLGATHER_coalesced", 2, state, input_sizes=[], output_sizes=[])]


@pytest.mark.parametrize("state", ["completed", "scheduled"])
@pytest.mark.parametrize(
    ("odd", "says"),
    [([1, 2, 3, 5], "with _broadcast_oop Float[5] as part 4"), ([1, 2, 3], "with 3 parts")],
)
def test_the_members_of_a_coalesced_collective_are_compared(state, odd, says):
    job = [rank(n, FIRST, *uneven_gather([1, 2, 3, 4], state)) for n in range(4)]
    assert blame(*job) == {}
    job = but(job, rank(1, FIRST, *uneven_gather(odd, state)))
    assert blame(*job) == {1: "mismatch"}
    assert f"rank 1 called ALLGATHER_coalesced {says}" in diagnose(job).summary


def test_a_batch_that_is_not_yet_closed_is_no_mismatch():
    job = [rank(n, FIRST, *uneven_gather([1, 2, 3, 4], "scheduled")) for n in range(4)]
    assert blame(*but(job, rank(1, FIRST, *uneven_gather([1, 2])[:-1]))) == {}


def test_a_large_batch_is_compared_but_not_kept():
    job = [rank(n, FIRST, *uneven_gather([*range(1, 500), 1 + (n == 1)])) for n in range(4)]
    assert blame(*job) == {1: "mismatch"}
    assert len(msgspec.msgpack.encode(job[0])) < 1000


def test_a_batch_that_the_ring_has_cut_is_no_mismatch():
    job = [rank(n, FIRST, *uneven_gather([1, 2, 3, 4])) for n in range(4)]
    assert blame(*but(job, rank(1, *uneven_gather([3, 4], record_id=50)))) == {}


def test_the_tensors_of_a_coalesced_all_reduce_are_compared_one_by_one():
    def reduces(number, *sizes):
        shapes = [[size] for size in sizes]
        return rank(number, waiting("allreduce_coalesced", 1, input_sizes=shapes, out=shapes))

    job = but([reduces(n, 2, 6) for n in range(4)], reduces(3, 6, 2))
    assert blame(*job) == {3: "mismatch"}
    assert "with Float[6] as part 1" in diagnose(job).summary


@pytest.mark.parametrize(
    ("odd", "says"),
    [({"out": [[12]]}, "into Float[12]"), ({"output_dtypes": ["Half"]}, "into Half[16]")],
)
def test_outputs_are_compared(odd, says):
    job = [rank(n, waiting("_all_gather_base", 1, out=[[16]])) for n in range(4)]
    job = but(job, rank(2, waiting("_all_gather_base", 1, **{"out": [[16]], **odd})))
    assert blame(*job) == {2: "mismatch"}
    assert says in diagnose(job).summary


@pytest.mark.parametrize("name", ["reduce_scatter", "all_to_all", "gather", "scatter", "reduce"])
def test_outputs_that_may_differ_are_not(name):
    assert blame(*(rank(n, op(name, 1, out=[[n + 1]])) for n in range(4))) == {}


def test_an_operation_that_the_hook_retired_without_seeing_its_end_is_no_hang():
    unseen = waiting("nccl2:all_reduce", retired=True)
    job = [rank(n, op("nccl2:all_reduce", 1), unseen) for n in range(4)]
    assert diagnose(job).status == "healthy"
