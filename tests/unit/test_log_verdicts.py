"""Whom ``rankwatch diagnose`` names from a log, and above all whom it does not."""

import pytest

from tests.unit.log_lines import (
    DEFAULT,
    ECC,
    LATE,
    LOST,
    OOM,
    TYPO,
    caught,
    each,
    failed,
    named,
    nccl,
    prefixed,
    raised,
    run,
    signalled,
    slurm,
    steps,
    timed_out,
    torchrun,
    uncaught,
    verdict,
    work,
)

NOBODY = ({}, "unknown", [])
TYPO_ON_2 = ({2: "dead"}, "code", [])
ABSENT_2 = ({2: "absent"}, "unknown", [])
HANG = each(timed_out, [0, 1, 3]) + signalled(2)
ABORTS = torchrun({1: -6, 0: -15, 2: -15, 3: -15})
EXIT_2 = torchrun({2: 1, 0: -15, 1: -15, 3: -15})
OTHER_HOST = torchrun({4: 1, 5: -15, 6: -15, 7: -15}, "gpu-b")
PORT = "{}:901:977 [3] net_ib.cc:130 NCCL WARN NET/IB : Got async event : port error\n"
XID = "May  2 03:04:01 {} kernel: NVRM: Xid (PCI:0000:4e:00): 79, GPU has fallen off the bus.\n"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=81.0.\n"
LAUNCH = "RuntimeError: CUDA error: unspecified launch failure"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
TP = "PG ID 1 PG GUID 2"


@pytest.fixture
def diagnose(tmp_path):
    def of(text):
        (tmp_path / "job.out").write_text(text)
        return verdict(tmp_path / "job.out")

    return of


CRASHES = {
    "a typo": (raised(2, TYPO) + raised(0, LOST) + EXIT_2, TYPO_ON_2),
    "a victim that writes first": (raised(0, LOST) + raised(2, TYPO), TYPO_ON_2),
    "a typo, and timeouts long after": (raised(2, TYPO) + each(timed_out, [0, 1]), TYPO_ON_2),
    "one line that was pasted": (f"[rank2]: {OOM}\n", TYPO_ON_2),
    "an exception of any name": (raised(2, "store.NoSuchKey: a"), ({2: "dead"}, "unknown", [])),
    "bad memory": (raised(2, ECC) + EXIT_2 + OTHER_HOST, ({2: "dead"}, "machine", ["gpu-a"])),
    "bad memory on a host of no known name": (raised(2, ECC), ({2: "dead"}, "machine", [])),
    "bad memory that the watchdog meets": (
        nccl(2, f"[{DEFAULT} Rank 2] watchdog thread terminated with exception: {ECC[14:]}")
        + torchrun({2: -6, 0: -15}),
        ({2: "dead"}, "machine", ["gpu-a"]),
    ),
    "the same on all ranks": (
        each(raised, range(4), ECC) + f"  what():  {ECC[14:]}\n" + EXIT_2,
        (dict.fromkeys(range(4), "dead"), "unknown", []),
    ),
    "the same on all hosts": (
        each(raised, [2, 4], ECC) + EXIT_2 + OTHER_HOST,
        ({2: "dead", 4: "dead"}, "unknown", []),
    ),
    "an NVLink error after a peer's typo": (
        raised(2, TYPO)
        + raised(1, "RuntimeError: CUDA error: uncorrectable NVLink error")
        + EXIT_2,
        TYPO_ON_2,
    ),
    "a vague GPU error before a clear one": (
        raised(1, LAUNCH) + raised(2, ECC) + EXIT_2,
        ({2: "dead"}, "machine", ["gpu-a"]),
    ),
    "a vague GPU error with an Xid": (
        XID.format("gpu-a") + raised(2, LAUNCH) + EXIT_2,
        ({2: "dead"}, "machine", ["gpu-a"]),
    ),
    "a vague GPU error with another host's Xid": (
        XID.format("gpu-b") + raised(2, LAUNCH) + EXIT_2,
        ({2: "dead"}, "unknown", []),
    ),
    "a typo on a host with an Xid": (XID.format("gpu-a") + raised(2, TYPO) + EXIT_2, TYPO_ON_2),
    "a GPU hang under ROCm": (
        "HW Exception by GPU node-4 reason :GPU Hang\n" + torchrun({2: -6, 0: -15}),
        ({2: "dead"}, "machine", ["gpu-a"]),
    ),
    "a full disk": (
        raised(2, "OSError: [Errno 28] No space left on device"),
        ({2: "dead"}, "storage", []),
    ),
    "a clean-up that loses its peer": (
        prefixed("[rank2]: ", caught(TYPO) + DURING + uncaught(LOST)),
        TYPO_ON_2,
    ),
    "a victim whose clean-up fails": (
        prefixed("[rank2]: ", caught(LOST) + DURING + uncaught(TYPO)),
        NOBODY,
    ),
    "tracebacks that mix": (
        "".join(map(str.__add__, *(raised(*r).splitlines(True) for r in [(0, LOST), (2, TYPO)]))),
        TYPO_ON_2,
    ),
    "no prefix, and one rank exits with 1": (uncaught(TYPO) + EXIT_2, TYPO_ON_2),
    "no prefix, and a victim may have exited first": (
        uncaught(TYPO) + uncaught(LOST) + EXIT_2,
        ({}, "code", []),
    ),
    "no prefix and no launcher": (uncaught(ECC), ({}, "machine", [])),
    "a traceback in torchrun's table": (
        EXIT_2 + "  traceback : " + prefixed("  ", caught(TYPO)).lstrip(),
        TYPO_ON_2,
    ),
    "a kill": (raised(0, LOST) + torchrun({0: 1, 2: -9}), ({2: "dead"}, "unknown", [])),
    "a kill for memory": (torchrun({2: -9, 0: -15}) + OOM_KILL, TYPO_ON_2),
    "a kill by torchrun": (
        "Sending process 9002 closing signal SIGTERM\n" + torchrun({0: 1, 2: -9}),
        NOBODY,
    ),
    "a kill after a timeout": (raised(0, LATE) + torchrun({0: 1, 2: -9}), NOBODY),
    "an error after a timeout": (timed_out(0) + raised(2, LAUNCH), NOBODY),
    "an abort with no word": (ABORTS, NOBODY),
    "a task of srun's runs out of memory": (
        "srun: error: gpu-b: task 2: Out Of Memory\nsrun: error: gpu-a: tasks 0-1: Terminated\n",
        ({}, "code", []),
    ),
    "a task of srun's crashes": (
        "srun: error: gpu-b: task 2: Bus error\nsrun: error: gpu-a: tasks 0-1: Terminated\n",
        ({2: "dead"}, "unknown", []),
    ),
    "the reason is on a later line of the message": (
        raised(
            2, "DistBackendError: NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'"
        ),
        TYPO_ON_2,
    ),
    "two ranks share a GPU": (
        raised(2, "DistBackendError: NCCL error: invalid usage\nDuplicate GPU detected : rank 2"),
        ({}, "code", []),
    ),
    "a task that may be a launcher": (
        "srun: error: gpu-b: task 1: Killed\n",
        NOBODY,
    ),
    "srun kills the rest": (
        raised(0, LOST) + "srun: error: gpu-b: tasks 2-3: Killed\n",
        NOBODY,
    ),
    "mpirun reports a crash": (
        prefixed("[1,0]<stderr>:", raised(0, LOST))
        + "mpirun noticed that process rank 2 with PID 0 on node gpu-a exited on signal 11 (x).\n",
        ({2: "dead"}, "unknown", []),
    ),
    "all ranks report a mismatch": (
        each(raised, range(3), "RuntimeError: Detected mismatch between collectives on ranks."),
        ({}, "code", []),
    ),
}

HANGS = {
    "a rank is one behind": (HANG + ABORTS, ABSENT_2),
    "a rank has not timed out yet": (timed_out(0) + signalled(1, 812) + signalled(2), ABSENT_2),
    "a rank waits elsewhere for the culprit": (
        each(timed_out, [0, 1]) + timed_out(3, 40, group=TP, member=1) + each(signalled, [2, 3]),
        ABSENT_2,
    ),
    "a rank has timed out in a receive": (
        each(timed_out, [0, 1])
        + timed_out(3, 40, "RECV", group=TP, member=1)
        + each(signalled, [2, 3]),
        ABSENT_2,
    ),
    "only the lines of the timeouts are left": (
        "".join(nccl(rank, work(rank)) for rank in (0, 1, 3)) + signalled(2),
        ABSENT_2,
    ),
    "the counts are of another group": (
        each(timed_out, [0, 1], group=TP) + each(signalled, range(4), 5, 5),
        NOBODY,
    ),
    "a count is far behind": (each(timed_out, [0, 1, 3]) + signalled(2, 40, 40), NOBODY),
    "one rank makes a call too many": (timed_out(0) + each(signalled, [1, 2, 3]), NOBODY),
    "a rank is silent": (each(timed_out, [0, 1, 3]) + ABORTS, NOBODY),
    "another op": (
        each(timed_out, [0, 1, 3]) + timed_out(2, op="BROADCAST"),
        ({2: "mismatch"}, "code", []),
    ),
    "another size": (
        each(timed_out, [0, 1, 3]) + timed_out(2, size=32),
        ({2: "mismatch"}, "code", []),
    ),
    "sizes that may differ": (
        each(timed_out, [0, 1, 3], op="ALLTOALL_BASE") + timed_out(2, op="ALLTOALL_BASE", size=3),
        NOBODY,
    ),
    "sibling groups with one name": (
        each(timed_out, [0, 1], group="PG 1") + timed_out(2, size=32, group="PG 1", member=0),
        NOBODY,
    ),
    "sends and receives": (
        each(timed_out, [0, 1], op="RECV") + timed_out(2, op="SEND") + signalled(3),
        NOBODY,
    ),
    "different numbers": (each(timed_out, [0, 1, 3]) + timed_out(2, 811), NOBODY),
    "ranks within a group only": (work(0) + "\n" + work(1) + "\n" + work(2, size=3), NOBODY),
    "Ray has folded the majority": (
        timed_out(0, size=3) + timed_out(1).replace("out.", "out. [repeated 6x across cluster]"),
        NOBODY,
    ),
    "nccl2": (nccl(2, "[TC] Aborting process on rank 2 due to timeout - timed out"), NOBODY),
    "a port fails": (
        PORT.format("gpu-b") + each(timed_out, range(8)) + ABORTS,
        ({}, "network", ["gpu-b"]),
    ),
    "ports fail on all hosts": (
        PORT.format("gpu-a") + PORT.format("gpu-b") + each(timed_out, range(8)) + ABORTS,
        ({}, "network", []),
    ),
    "a port fails far from the culprit": (PORT.format("gpu-b") + HANG + ABORTS, ABSENT_2),
    "retries run out": (
        "gpu-a:1:2 [3] NCCL WARN NET/IB : Got completion from peer 10.1.0.4<41> with error 12\n"
        + timed_out(0),
        NOBODY,
    ),
}

SURVIVED = {
    "a caught error": (caught(OOM) + steps() + HANG + ABORTS, ABSENT_2),
    "a caught error just before a hang": (prefixed("[rank1]:", caught(OOM)) + HANG, ABSENT_2),
    "an error with a rank's prefix": (raised(1, OOM) + steps() + HANG, ABSENT_2),
    "an error before another's": (raised(1, ECC) + steps() + raised(2, TYPO) + EXIT_2, TYPO_ON_2),
    "a caught error and a fatal one": (caught(ECC) + uncaught(TYPO) + EXIT_2, TYPO_ON_2),
    "a warning": (f"[rank2]:WARNING: skipping after {OOM}\n" + HANG, ABSENT_2),
    "a port that recovered": (PORT.format("gpu-b") + steps() + timed_out(0), NOBODY),
    "a health check": ("gpu-a: uncorrectable ECC errors: 0\n" + timed_out(0), NOBODY),
    "buffered lines after the failure": (raised(2, TYPO) + steps() + EXIT_2 + steps(), TYPO_ON_2),
    "a restart by torchrun": (
        raised(1, ECC) + failed(1, 1, pids=8000) + raised(2, TYPO) + EXIT_2,
        TYPO_ON_2,
    ),
    "a second run in the same file": (
        raised(1, ECC) + torchrun({1: 1, 2: -15}, pids=8000) + HANG + ABORTS,
        ABSENT_2,
    ),
    "a requeue": (raised(1, ECC) + slurm(" DUE TO JOB REQUEUE") + steps() + HANG, ABSENT_2),
}

ENDINGS = {
    "a time limit": (steps() + slurm(" DUE TO TIME LIMIT") + torchrun({2: -9}), NOBODY),
    "errors after a preemption": (slurm(" DUE TO PREEMPTION") + raised(2, TYPO), NOBODY),
    "a caught error before a time limit": (caught(ECC) + slurm(" DUE TO TIME LIMIT"), NOBODY),
    "a hang before a time limit": (HANG + slurm(" DUE TO TIME LIMIT"), ABSENT_2),
    "a typo before a cancel": (raised(2, TYPO) + slurm(), TYPO_ON_2),
    "a node failure": (slurm(" DUE TO NODE FAILURE"), ({}, "machine", [])),
    "a node failure after timeouts": (
        timed_out(0) + slurm(" DUE TO NODE FAILURE"),
        ({}, "machine", []),
    ),
    "a node that srun names": (
        "srun: error: Node failure on gpu-c\n" + slurm(" DUE TO NODE FAILURE"),
        ({}, "machine", ["gpu-c"]),
    ),
    "only a kill for memory": (OOM_KILL, ({}, "code", [])),
    "only the kernel's log": (XID.format("gpu-b"), ({}, "machine", ["gpu-b"])),
}

CASES = CRASHES | HANGS | SURVIVED | ENDINGS


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_who_is_named(diagnose, text, expected):
    found = diagnose(text)
    assert named(found) == expected, found["summary"]
    assert found["status"] != "healthy"
    assert "{" not in found["advice"]
    lines = text.split("\n")
    assert found["evidence"]
    for quote in found["evidence"]:
        _, number, quoted = quote.split(":", 2)
        assert quoted.strip() in lines[int(number) - 1]


def test_a_hang_names_the_operation_and_says_that_the_root_cause_is_a_victim(diagnose):
    found = diagnose(HANG + ABORTS)
    assert found["summary"] == "rank 2 on gpu-a has not entered all_reduce #812 of default_pg"
    assert (found["status"], found["victims"]) == ("failed", [0, 1, 3])
    assert "Last enqueued NCCL work: 811" in found["evidence"][0]
    assert 'rank 1 as the "Root Cause"' in found["notes"][0]


def test_a_crash_has_its_line_and_its_traceback(diagnose):
    found = diagnose(raised(2, TYPO) + EXIT_2)
    (culprit,) = found["culprits"]
    assert (culprit["host"], culprit["site"], culprit["error"]) == ("gpu-a", "train.py:40", TYPO)
    assert culprit["traceback"] == uncaught(TYPO).rstrip()
    assert found["notes"] == []


def test_a_silent_rank_is_only_a_suspect_and_the_advice_says_what_to_turn_on(diagnose):
    found = diagnose(each(timed_out, [0, 1, 3]) + ABORTS)
    assert [suspect["rank"] for suspect in found["suspects"]] == [2]
    assert "TORCH_NCCL_DUMP_ON_TIMEOUT=1" in found["advice"]


def test_the_ranks_of_a_host_whose_log_is_missing_are_no_suspects(diagnose):
    assert diagnose(each(timed_out, range(4, 8)))["suspects"] == []


def test_a_rank_whose_watchdog_is_stuck_is_a_suspect(diagnose):
    stuck = nccl(5, "ProcessGroupNCCL's watchdog got stuck for 480 seconds")
    assert [suspect["rank"] for suspect in diagnose(timed_out(0) + stuck)["suspects"]] == [5]


def test_the_network_is_a_cause_only_if_all_ranks_are_known_to_wait(diagnose):
    assert diagnose(each(timed_out, range(4)) + ABORTS)["cause"] == "network"
    assert diagnose(each(timed_out, range(3)) + ABORTS)["cause"] is None
    assert diagnose(each(timed_out, range(3)))["cause"] is None


def test_a_group_that_never_worked(diagnose):
    assert "NCCL_DEBUG=INFO" in diagnose(each(timed_out, range(4), 1))["notes"][0]


def test_the_scheduler_gives_the_advice(diagnose):
    assert "longer time limit" in diagnose(slurm() + slurm(" DUE TO TIME LIMIT"))["advice"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no known failure in"),
        (steps(), "found no known failure in"),
        (caught(OOM) + steps(), "seems to have gone on after"),
        (raised(1, TYPO) + failed(1, 1) + steps(), "after the job's last restart"),
    ],
    ids=["empty", "healthy", "caught", "restarted"],
)
def test_a_log_with_no_failure(tmp_path, capfd, text, message):
    (tmp_path / "job.out").write_text(text)
    assert run(tmp_path / "job.out").exit_code == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("order", [1, -1])
def test_the_ranks_that_rankwatch_killed_are_not_the_cause(diagnose, order):
    why = "stopping the job, as --on-stuck stop asks: rank 2 has not entered all_reduce #4."
    parts = f"rankwatch: run=llm rank=- error: {why}\n", torchrun({0: -9, 1: -9, 2: -9, 3: -9})
    found = diagnose("".join(parts[::order]))
    assert named(found) == NOBODY
    assert why in str(found)
