"""The diagnosis on small jobs that are written out by hand."""

import pickle

import msgspec
import pytest

from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis.engine import diagnose
from rankwatch.diagnosis.stuck import Debouncer
from rankwatch.records.dump import read_dump
from rankwatch.records.snapshot import End, Site, Snapshot
from rankwatch.records.tracks import reduce

GROUPS = {"0": [0, 1, 2, 3], "1": [1, 3], "2": [0, 2]}


def op(name, seq, state="completed", group="0", p2p=0, size=4, out=None, **more):
    return {
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else "pp"),
        "profiling_name": name if ":" in name else f"nccl:{name}",
        "collective_seq_id": seq,
        "p2p_seq_id": p2p,
        "is_p2p": name.rpartition(":")[2][:4] in ("send", "recv"),
        "state": state,
        "retired": state == "completed",
        "input_sizes": [[size]],
        "output_sizes": out or [[size]],
        "input_dtypes": ["Float"],
        **more,
    }


def waiting(name="all_reduce", seq=2, **more):
    return op(name, seq, "scheduled", **more)


def rank(number, *entries, **live):
    entries = [{"record_id": i, "time_created_ns": i + 1, **e} for i, e in enumerate(entries)]
    config = {name: {"ranks": str(ranks)} for name, ranks in GROUPS.items() if number in ranks}
    found = reduce(read_dump(pickle.dumps({"pg_config": config, "entries": entries})))
    return Snapshot(number, found.tracks, found.last_call, **live)


def blame(*snapshots):
    return {culprit.rank: culprit.cause.value for culprit in diagnose(snapshots).culprits}


FIRST = op("all_reduce", 1)
STUCK = [rank(n, FIRST, waiting()) for n in range(4)]
IDLE = [rank(n, FIRST) for n in range(4)]


def but(snapshots, *changed):
    return list(({s.rank: s for s in snapshots} | {s.rank: s for s in changed}).values())


def live(snapshots, **fields):
    return [msgspec.structs.replace(s, **{"state": State.RUNNING, **fields}) for s in snapshots]


def test_when_all_have_arrived_it_is_the_network():
    verdict = diagnose(STUCK)
    assert (verdict.status, verdict.cause, verdict.culprits) == ("stuck", "network", ())


def test_a_tie_is_reported_as_a_tie():
    verdict = diagnose(but(STUCK, *(rank(n, FIRST, waiting(size=8)) for n in (2, 3))))
    assert "is a tie" in verdict.summary
    assert [culprit.tie for culprit in verdict.culprits] == [True] * 4


def test_a_mismatch_and_an_absent_rank_at_once():
    found = blame(*but(STUCK, rank(0, FIRST, waiting("broadcast")), IDLE[3]))
    assert found == {0: "mismatch", 3: "absent"}


def test_a_deadlock_and_an_absent_rank_at_once():
    found = blame(*but(STUCK, rank(1, FIRST, waiting(seq=1, group="1")), IDLE[0]))
    assert found == {0: "absent", 1: "deadlock", 3: "deadlock"}


def test_a_rank_without_data_is_blamed_only_when_nothing_else_explains_the_wait():
    assert blame(STUCK[0], STUCK[1], IDLE[2]) == {2: "absent"}
    assert blame(*STUCK[:3]) == {3: "unreachable"}


def test_when_most_ranks_are_silent_the_verdict_is_unknown():
    verdict = diagnose(STUCK[:1])
    assert (verdict.status, verdict.culprits, verdict.no_data) == ("unknown", (), (1, 2, 3))


def test_a_dump_that_was_taken_earlier_than_the_others_is_no_hang():
    later = [rank(n, FIRST, op("all_reduce", 2), op("all_reduce", 3)) for n in range(4)]
    assert diagnose(but(later, STUCK[0])).status == "healthy"
    assert (
        diagnose(but([rank(n, FIRST, op("all_reduce", 2)) for n in range(4)], STUCK[0])).status
        == "healthy"
    )
    going_on = [rank(n, FIRST, op("all_reduce", 2), waiting(seq=3)) for n in range(4)]
    assert diagnose(but(going_on, IDLE[0])).status == "unknown"


@pytest.mark.parametrize(
    "ops",
    [
        [op("all_to_all", 2, size=n) for n in range(4)],
        [op("scatter", 2, size=16 if n == 0 else 4) for n in range(4)],
        [op("all_gather", 2, size=n, out=[[0], [1], [2], [3]]) for n in range(4)],
        [op("all_reduce", 2, input_sizes=[[2, 2]] if n else [[4]]) for n in range(4)],
        [op("_allgather_base" if n else "all_gather_into_tensor", 2) for n in range(4)],
    ],
)
def test_differences_that_are_allowed(ops):
    assert diagnose(rank(n, FIRST, ops[n]) for n in range(4)).status == "healthy"


def test_p2p_names_hold_group_local_ranks():
    receiver = rank(1, FIRST, waiting("recv 0<-1", 0, group="1", p2p=1))
    assert blame(*but(STUCK, receiver, IDLE[3])) == {3: "absent"}


def batch(state, closing=True, apart=0):
    operations = [waiting(name, 0, group="1", p2p=1) for name in ("send 1->0", "recv 1<-0")]
    return operations + [op("coalesced", apart, state, "1", p2p=1)] * closing


@pytest.mark.parametrize(
    "entries", [batch("completed"), batch("completed", apart=1), batch("", False)]
)
def test_the_operations_of_a_finished_batch_stay_scheduled_but_wait_for_nobody(entries):
    assert blame(*but(STUCK, rank(3, *entries))) == {3: "absent"}
    assert diagnose(but(IDLE, rank(3, *entries))).status == "healthy"


def test_an_unfinished_batch_does_wait():
    assert blame(*but(STUCK, rank(3, FIRST, *batch("scheduled")), IDLE[1])) == {1: "absent"}


def test_a_receive_posted_early_is_no_hang_and_makes_no_deadlock():
    early = rank(2, waiting("recv 2<-3", 0, p2p=1), op("all_reduce", 1, p2p=1))
    assert diagnose(but(IDLE, early)).status == "healthy"
    assert blame(*but(STUCK, early)) == {2: "absent"}


def test_a_receive_posted_before_a_checkpoint_makes_no_deadlock_either():
    saving = rank(2, FIRST, waiting("recv 2<-3", 1, p2p=1))
    assert blame(*but(live(STUCK), *live([saving], phase="checkpoint"))) == {2: "absent"}
    assert blame(*but(live(STUCK), *live([saving], blocked=True))) == {2: "deadlock", 3: "deadlock"}


def test_a_rank_that_waits_on_its_early_receive_at_last_is_a_victim():
    early = rank(2, waiting("recv 2<-3", 0, p2p=1), op("all_reduce", 1, p2p=1))
    assert blame(*but(STUCK, early, IDLE[3])) == {3: "absent"}


def test_a_rank_that_has_not_used_the_new_group_of_a_name_is_absent_from_it():
    old = [op("all_reduce", seq) for seq in (1, 2, 3)]
    renewed = [rank(n, *old, waiting(seq=1, size=99, pg_id=7)) for n in range(4)]
    assert blame(*but(renewed, rank(2, *old))) == {2: "absent"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"state": State.GIL}, "gil"),
        ({"state": State.GIL, "blind": True}, "gil"),
        ({"state": State.FROZEN, "blind": True}, "frozen"),
        ({"state": State.INITIALIZING, "joined": False}, "init"),
        ({"state": State.EXITED, "end": End("exited with status 0")}, "dead"),
    ],
)
def test_a_live_ranks_state_gives_the_cause(fields, cause):
    assert blame(*but(live(STUCK), rank(2, FIRST, **fields))) == {2: cause}


def test_a_rank_that_left_after_its_share_of_a_gather_is_not_dead():
    gathering = live([rank(n, FIRST, waiting("gather")) for n in (0, 3)])
    left = rank(2, state=State.EXITED, end=End("exited with status 0"), blind=True)
    job = [*gathering, left, *live([IDLE[1]])]
    assert blame(*job) == {1: "absent"}
    assert judged(Debouncer(), job, 9).status == "healthy"


def test_a_mismatch_pages_early_only_once_the_majority_is_settled():
    odd = live([rank(3, FIRST, waiting("broadcast"))])
    unread = live(IDLE[:2], blind=True)
    assert judged(Debouncer(), [*unread, *live([STUCK[2]]), *odd], 0).culprits == ()
    assert [c.rank for c in judged(Debouncer(), [*live(STUCK[:3]), *odd], 0).culprits] == [3]


def test_a_culprit_that_shows_for_a_moment_is_not_steady():
    debouncer = Debouncer()
    for culprit, now, is_steady in [(2, 0, False), (2, 2, True), (1, 3, False)]:
        judged(debouncer, but(live(STUCK, waited=1), *live([IDLE[culprit]])), now)
        assert debouncer.is_steady(now) == is_steady


def test_a_dead_rank_does_not_hurry_the_verdict_on_a_slow_one():
    left = rank(2, state=State.EXITED, end=End("exited with status 0"), blind=True)
    assert judged(Debouncer(), but(live(STUCK), left, *live([IDLE[1]])), 0).culprits == ()


def test_a_victim_that_holds_its_gil_is_still_a_victim():
    assert blame(*but(live(STUCK, state=State.GIL), *live([IDLE[1]]))) == {1: "absent"}


def test_a_rank_that_cannot_be_read_is_not_blamed():
    assert diagnose(but(live(STUCK), *live([IDLE[1]], blind=True))).status == "unknown"


def test_an_unrecorded_recv_makes_its_rank_a_victim_of_another_absent_rank():
    receiving = live([IDLE[1]], blocked=True, site=Site("f", "train.py", 1, "recv"))
    assert blame(*but(live(STUCK), *receiving)) == {1: "absent"}
    assert blame(*but(live(STUCK), *receiving, *live([IDLE[2]]))) == {2: "absent"}


def test_an_abort_blames_the_mismatch_or_nobody():
    aborted = End("killed by SIGABRT", reason=Reason.DEAD, is_abort=True, is_first=True)
    dead = rank(1, state=State.FAILED, end=aborted, blind=True)
    assert blame(*but(live(STUCK), dead, *live([rank(2, FIRST, waiting(size=8))]))) == {
        2: "mismatch"
    }
    assert blame(*but(live(STUCK), dead)) == {1: "dead"}
    assert blame(*but(live(IDLE), dead, *live([rank(2, FIRST, waiting(size=8))]))) == {}
    unknown = diagnose(but(live(STUCK), dead, *live([IDLE[2]], blind=True)))
    assert (unknown.status, unknown.culprits) == ("failed", ())
    assert "rank 1 went first, killed by SIGABRT; the cause is unknown" in unknown.summary


def judged(debouncer, snapshots, now):
    return debouncer.judge(diagnose(snapshots), snapshots, now)


def test_below_the_threshold_an_absent_rank_is_only_a_suspect():
    short = judged(Debouncer(), but(live(STUCK, waited=0.9), *live([IDLE[2]], waited=5)), 0)
    assert (short.status, short.culprits, short.suspects[0].rank) == ("healthy", (), 2)
    assert judged(Debouncer(), but(live(STUCK, waited=1), *live([IDLE[2]])), 0).status == "stuck"


@pytest.mark.parametrize(
    ("blocked", "at_last"), [(True, "stuck"), (False, "healthy"), (None, "healthy")]
)
def test_a_deadlock_needs_two_diagnoses_and_ranks_that_cannot_move(blocked, at_last):
    cycle = live(but(STUCK, rank(1, FIRST, waiting(seq=1, group="1"))), blocked=blocked)
    debouncer = Debouncer()
    assert [judged(debouncer, cycle, now).status for now in (0, 2.9, 3)] == ["healthy"] * 2 + [
        at_last
    ]
