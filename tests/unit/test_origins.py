"""Whose fault a verdict says it is, and which hosts it names."""

import msgspec
import pytest

from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis.engine import diagnose
from rankwatch.diagnosis.network import Reach
from rankwatch.records.snapshot import Connections, End
from tests.unit.test_engine import FIRST, IDLE, STUCK, but, live, op, rank, waiting

ECC = "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered"
XID = "NVRM: Xid (PCI:0000:3b:00): {}, pid=9003, name=python3"


def on_hosts(snapshots, hosts="aabb"):
    return [changed(s, host=hosts[s.rank]) for s in live(snapshots, waited=1.0)]


def changed(snapshot, **fields):
    return msgspec.structs.replace(snapshot, **fields)


def died(snapshot, error=None, how="killed by SIGKILL", **fields):
    end = End(how, reason=Reason.DEAD, is_first=True, error=error)
    return changed(snapshot, state=State.FAILED, end=end, **fields)


def answer(snapshots, reach=None):
    verdict = diagnose(snapshots, dict(enumerate("abcd")) if reach else None, reach)
    assert verdict.advice
    assert "{" not in verdict.advice
    assert all(host in verdict.advice for host in verdict.hosts)
    return verdict.origin.value, verdict.hosts


JOB = on_hosts(but(STUCK, IDLE[2]))


def test_a_healthy_job_has_no_origin():
    verdict = diagnose(IDLE)
    assert (verdict.origin, verdict.hosts, verdict.advice) == (None, (), None)


@pytest.mark.parametrize(
    ("error", "origin", "hosts"),
    [
        ("NameError: name 'modle' is not defined", "code", ()),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x8 and 9x2)", "code", ()),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "code", ()),
        (ECC, "machine", ("b",)),
        ("RuntimeError: CUDA error: unspecified launch failure", "unknown", ()),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "unknown", ()),
        ("OSError: [Errno 28] No space left on device", "storage", ()),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'a.bin'", "unknown", ()),
        ("requests.exceptions.ConnectionError: refused", "unknown", ()),
        ("ValueError: the loss is NaN", "unknown", ()),
        ("RuntimeError: Found no NVIDIA driver on your system.", "unknown", ()),
        ("AssertionError: CUDA is not available", "unknown", ()),
        ("RuntimeError: PytorchStreamReader failed reading file data/3", "unknown", ()),
        ("RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier", "unknown", ()),
        (None, "unknown", ()),
    ],
)
def test_the_origin_of_one_ranks_death(error, origin, hosts):
    assert answer(but(JOB, died(JOB[2], error))) == (origin, hosts)


@pytest.mark.parametrize("hosts", ["aabb", "aaaa"])
def test_the_same_error_on_all_ranks_is_no_machines_fault(hosts):
    assert answer([died(s, ECC) for s in on_hosts(IDLE, hosts)]) == ("unknown", ())
    missing = "ModuleNotFoundError: No module named 'apex'"
    assert answer([died(s, missing) for s in on_hosts(IDLE, hosts)]) == ("code", ())


@pytest.mark.parametrize(
    ("xid", "expected"), [(79, ("machine", ("b",))), (31, ("code", ())), (45, ("unknown", ()))]
)
def test_an_xid_explains_an_error_that_could_be_either(xid, expected):
    error = "RuntimeError: CUDA error: unspecified launch failure"
    assert answer(but(JOB, died(JOB[2], error, signs=(XID.format(xid),)))) == expected


def test_a_hosts_trouble_does_not_take_the_blame_for_a_typo_or_for_another_hosts_rank():
    signs = (XID.format(79),)
    assert answer(but(JOB, died(JOB[2], "NameError: x", signs=signs))) == ("code", ())
    assert answer(but(JOB, changed(JOB[0], signs=signs))) == ("unknown", ())


def test_an_xid_names_the_host_where_no_rank_can_be_named():
    job = on_hosts(STUCK)
    assert answer(job) == ("unknown", ())
    assert answer(but(job, changed(job[3], signs=(XID.format(79),)))) == ("machine", ("b",))


def test_a_port_that_went_down_explains_an_abort_at_the_links_other_end():
    job = on_hosts(STUCK)
    end = End("killed by SIGABRT", reason=Reason.DEAD, is_abort=True, is_first=True)
    down = changed(job[3], signs=("InfiniBand port mlx5_0:1 went down",))
    assert answer(but(job, changed(job[0], end=end), down)) == ("network", ("b",))


def test_a_ports_errors_do_not_explain_a_rank_that_failed_or_stopped_by_itself():
    signs = ("InfiniBand port mlx5_0:1 counts errors",)
    assert answer(but(JOB, changed(JOB[2], signs=signs))) == ("unknown", ())
    full = died(JOB[2], "OutOfMemoryError: CUDA out of memory.", signs=signs)
    assert answer(but(JOB, full)) == ("code", ())


def test_a_sign_that_is_against_no_host_does_not_make_a_shared_error_the_hosts():
    job = [died(s, ECC, signs=(XID.format(45),)) for s in on_hosts(IDLE, "aaaa")]
    assert answer(job) == ("unknown", ())


def test_a_mismatch_is_the_codes_fault():
    verdict = diagnose(on_hosts(but(STUCK, rank(1, FIRST, waiting("broadcast")))))
    assert (verdict.origin, verdict.culprits[0].origin, verdict.hosts) == ("code", "code", ())


# The network


def wired(snapshots, **silent):
    """One rank on each of the hosts a to d, whose addresses are their names in capitals."""
    return [
        changed(s, connections=Connections((s.host.upper(),), tuple(silent.get(s.host, ""))))
        for s in on_hosts(snapshots, "abcd")
    ]


@pytest.mark.parametrize(
    ("silent", "expected"),
    [
        ({"a": "B", "c": "B"}, ("network", ("b",))),
        ({"b": "AC"}, ("network", ("b",))),
        ({"a": "B", "b": "A"}, ("network", ())),
        ({"a": "B", "c": "D"}, ("network", ())),
        ({"a": "X", "c": "X"}, ("unknown", ())),
    ],
    ids=["by its peers", "by itself", "one link", "a switch", "a tracker"],
)
def test_a_host_is_named_only_if_it_has_lost_two_others(silent, expected):
    assert answer(wired(STUCK, **silent)) == expected


def test_a_rank_that_a_cut_has_left_behind_is_not_blamed_for_its_gpu():
    done = [rank(n, FIRST, op("all_reduce", 2), waiting(seq=3)) for n in range(4)]
    job = but(done, STUCK[1])
    assert diagnose(wired(job)).cause == "device"
    verdict = diagnose(wired(job, a="B", c="B"))
    assert (verdict.cause, verdict.culprits, verdict.hosts) == ("network", (), ("b",))


def test_a_host_that_has_survived_two_others_is_not_named():
    job = wired(STUCK, a="BC")
    assert answer([job[0], job[3]], Reach({"B": "b", "C": "c"})) == ("network", ())


def test_both_ends_of_a_link_say_the_same():
    job, reach = wired(STUCK[:2], a="B", b="A"), Reach({"A": "a", "B": "b"})
    first, second = (diagnose([own], reach=reach) for own in job)
    assert (first.summary, first.advice) == (second.summary, second.advice)
    assert "link between a and b" in first.advice


def test_a_host_that_no_agent_reaches_is_named_but_not_one_whose_agent_has_ended():
    job = on_hosts(STUCK[:3], "abcd")
    assert answer(job, Reach()) == ("unknown", ())
    assert answer(job, Reach(silent={("a", "d"), ("b", "d")})) == ("network", ("d",))
