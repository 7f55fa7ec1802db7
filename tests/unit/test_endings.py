import dataclasses

import pytest

from rankwatch.agent.metrics.scrapers import Scraper, Scrapers
from rankwatch.agent.workers.endings import Ending, judge
from rankwatch.catalogue import Reason
from rankwatch.records.journal import Shutdown


def sudden_death(at, status, **more):
    return Ending(at=at, gone_at=at, status=status, **more)


def python_exit(at, status, error=None, lost_peer=False, message="", **more):
    shutdown = Shutdown(error, lost_peer, message=message, at=at)
    return Ending(at=at, gone_at=at + 0.5, status=status, shutdown=shutdown, **more)


def lost_peer(at, **more):
    return python_exit(at, 1, "RuntimeError", lost_peer=True, **more)


SEEN_FIRST = {"launcher_gave_up": True, "launcher_saw_it_first": True}
CASES = {
    "Slurm kills what is left of a step": (
        [sudden_death(10, status, ended_with_step=True) for status in (-9, None)],
        [None, None],
    ),
    "a crash that ends the step": ([sudden_death(10, -11, ended_with_step=True)], ["dead"]),
    "a lack of memory that ends the step": (
        [sudden_death(10, -9, ended_with_step=True, out_of_memory=True)],
        ["dead"],
    ),
    "a kill that its launcher saw before the step ended": (
        [sudden_death(10, -9, ended_with_step=True, launcher_status=1)],
        ["dead"],
    ),
    "a clean end": ([python_exit(10, 0), python_exit(90, 0)], [None, None]),
    "a kill that is noticed after its victim's error": (
        [lost_peer(10), sudden_death(10.2, -9), sudden_death(10.7, -15)],
        ["aborted", "dead", None],
    ),
    "a stray SIGTERM that is noticed after the launcher has stopped its victim": (
        [
            python_exit(10, -15, "RuntimeError", lost_peer=True, launcher_gave_up=True),
            sudden_death(10.6, -15, launcher_gave_up=True),
        ],
        ["aborted", "dead"],
    ),
    "a signal to torchrun, with the statuses missed": (
        [
            sudden_death(10, None, signalled_at=11, launcher_status=1),
            lost_peer(10.1, signalled_at=11),
        ],
        [None, None],
    ),
    "a kill, and a signal to torchrun while it clears up": (
        [sudden_death(10, -9, signalled_at=30), sudden_death(29, -15, signalled_at=30)],
        ["dead", None],
    ),
    "a kill that is noticed just after the launcher's stop of another rank": (
        [
            sudden_death(10, -15, launcher_gave_up=True),
            sudden_death(10.01, -9, launcher_gave_up=True),
        ],
        [None, "dead"],
    ),
    "a timeout, then the launcher clears up": (
        [lost_peer(10), sudden_death(10.6, -15)],
        ["aborted", None],
    ),
    "an exception, then the launcher clears up": (
        [python_exit(10, 1, "ValueError"), sudden_death(10.55, -15)],
        ["dead", None],
    ),
    "an exception whose `finally` lets its peers fail first": (
        [lost_peer(10), python_exit(10.02, 1, "ValueError")],
        ["aborted", "dead"],
    ),
    "an early exit": ([python_exit(10, 0), lost_peer(11)], ["dead", "aborted"]),
    "an exit long before a timeout": ([python_exit(10, 0), lost_peer(600)], [None, "aborted"]),
    "a cancellation that one rank notices first": (
        [sudden_death(10, -15), lost_peer(10.01)],
        [None, None],
    ),
    "a stray SIGTERM": (
        [
            sudden_death(10, -15, launcher_gave_up=True),
            sudden_death(10.2, -15, launcher_gave_up=True),
        ],
        ["dead", None],
    ),
    "a stray SIGTERM that is noticed after the launcher's own": (
        [sudden_death(10, -15, launcher_gave_up=True), sudden_death(10.01, -15, **SEEN_FIRST)],
        [None, "dead"],
    ),
    "a stray SIGTERM that is noticed after its victim has gone": (
        [lost_peer(10, launcher_gave_up=True), sudden_death(13, -15, **SEEN_FIRST)],
        ["aborted", "dead"],
    ),
    "a kill that is noticed seconds after its victim's error": (
        [lost_peer(10, launcher_gave_up=True), sudden_death(13, -9, **SEEN_FIRST)],
        ["aborted", "dead"],
    ),
    "a kill that is noticed after an end whose status was missed": (
        [sudden_death(10, None, launcher_status=1), sudden_death(10.01, -9, **SEEN_FIRST)],
        ["aborted", "dead"],
    ),
    "an exception whose victim is aborted, and gone, before it": (
        [
            python_exit(10, 1, "ValueError", launcher_gave_up=True),
            sudden_death(11.5, -6, **SEEN_FIRST),
        ],
        ["dead", "aborted"],
    ),
    "a kill after the grace period of a cancellation": (
        [sudden_death(40, -9, stop_requested_at=10)],
        [None],
    ),
    "a rank with a step more, whose peers have finished": (
        [python_exit(10, 0), python_exit(10.1, 0), lost_peer(10.5)],
        ["dead", "dead", "aborted"],
    ),
    "the same, where a peer takes a moment to leave": (
        [python_exit(10, 0), python_exit(11.5, 0), lost_peer(10.5)],
        ["dead", "dead", "aborted"],
    ),
    "a rank that catches a peer's crash, and exits with 0": (
        [python_exit(10, 1, "ValueError"), python_exit(10.2, 0), lost_peer(10.1)],
        ["dead", None, "aborted"],
    ),
    "the out-of-memory killer": (
        [sudden_death(10.3, -9, out_of_memory=True), lost_peer(10)],
        ["dead", "aborted"],
    ),
    "a timeout that mp.spawn caught": ([python_exit(10, 1, was_stuck=True)], ["aborted"]),
    "NCCL's watchdog": ([sudden_death(10, -6, was_stuck=True)], ["aborted"]),
    "an end that nothing explains": ([sudden_death(10, None)], ["vanished"]),
    "the same, after leaving its groups": ([sudden_death(10, None, left_groups=True)], [None]),
}


@pytest.mark.parametrize(("endings", "reasons"), CASES.values(), ids=CASES)
def test_who_failed(endings, reasons):
    assert judge(endings) == reasons
    assert judge(endings[::-1]) == reasons[::-1]


ASKED = {"stop_requested_at": 100}
CRASHES_AFTER_A_SIGNAL = {
    "an exception": python_exit(220, 1, "ValueError", message="corrupt shard 17", **ASKED),
    "an exception within seconds": python_exit(105, 1, "ZeroDivisionError", **ASKED),
    "a segmentation fault": sudden_death(220, -11, **ASKED),
    "a segmentation fault as the grace period ends": sudden_death(130, -11, **ASKED),
    "a kill, minutes of training later": sudden_death(400, -9, **ASKED),
    "the out-of-memory killer": sudden_death(130, -9, out_of_memory=True, **ASKED),
    "an error status, minutes of training later": python_exit(400, 1, **ASKED),
    "anything that torchrun calls a failure": python_exit(110, 1, launcher_gave_up=True, **ASKED),
    "an expired timer": sudden_death(130, -9, timer="step", **ASKED),
    "an exception before the signal": python_exit(90, 1, "ValueError", **ASKED),
}


@pytest.mark.parametrize("crash", CRASHES_AFTER_A_SIGNAL.values(), ids=CRASHES_AFTER_A_SIGNAL)
def test_a_crash_after_a_signal_that_the_job_survived_is_a_failure(crash):
    assert crash.is_failure
    assert judge([crash, lost_peer(crash.at + 0.1, **ASKED)]) == ["dead", "aborted"]


CANCELLATIONS = {
    "killed by the signal": sudden_death(100.1, -15, **ASKED),
    "killed just before its launcher hears of it": sudden_death(99.5, -15, **ASKED),
    "Ctrl-C": python_exit(102, 1, "KeyboardInterrupt", **ASKED),
    "a handler that raises at once": python_exit(100.2, 1, "RuntimeError", **ASKED),
    "a handler that saves and exits with 0": python_exit(250, 0, quiet=149, **ASKED),
    "a handler that saves and exits with 143": python_exit(250, 143, quiet=149, **ASKED),
    "a last step, a long save and status 1": python_exit(400, 1, quiet=295, **ASKED),
    "Lightning's exception": python_exit(104, 1, "SIGTERMException", **ASKED),
    "a message": python_exit(140, 1, "RuntimeError", message="job was preempted", **ASKED),
    "a DataLoader whose worker got the signal too": python_exit(
        105, 1, "RuntimeError", message="DataLoader worker (pid 7) exited unexpectedly", **ASKED
    ),
    "a kill when the grace period ends": sudden_death(130.5, -9, **ASKED),
    "a kill during a long last save": sudden_death(220, -9, quiet=119, **ASKED),
    "an abort once its peers have left": sudden_death(108, -6, quiet=8, **ASKED),
    "a crash while Python shuts down": python_exit(110, -11, **ASKED),
}


@pytest.mark.parametrize("ending", CANCELLATIONS.values(), ids=CANCELLATIONS)
def test_a_cancellation_is_no_failure(ending):
    assert not ending.is_failure
    assert judge([ending, lost_peer(ending.at + 0.1, quiet=ending.quiet, **ASKED)]) == [None, None]


@pytest.mark.parametrize(
    ("endings", "reasons"),
    [
        ([lost_peer(400, quiet=30, **ASKED)], ["aborted"]),
        ([sudden_death(400, -6, was_stuck=True, quiet=30, **ASKED)], ["aborted"]),
        ([python_exit(400, 0, **ASKED), lost_peer(400.5, **ASKED)], ["dead", "aborted"]),
        ([python_exit(400, 1, "RuntimeError", message="exited unexpectedly", **ASKED)], ["dead"]),
    ],
    ids=["a timeout", "the watchdog", "uneven input", "a DataLoader's worker"],
)
def test_a_signal_explains_nothing_once_the_job_has_trained_on(endings, reasons):
    assert judge(endings) == reasons


def test_a_cancellation_on_another_host_explains_no_crash():
    assert judge([lost_peer(10, cancelled_elsewhere=True)]) == [None]
    assert judge([python_exit(10, 1, "ValueError", cancelled_elsewhere=True)]) == ["dead"]


def test_only_a_kill_for_memory_is_called_that():
    assert "out-of-memory" in sudden_death(10, -9, out_of_memory=True).describe()
    assert sudden_death(10, -9).describe() == "killed by SIGKILL"


def test_an_ending_has_an_error_only_if_the_worker_ended_on_it():
    assert python_exit(10, 1, "KeyError", message="'loss'").error == "KeyError: 'loss'"
    assert python_exit(10, 1, "AssertionError").error == "AssertionError"
    assert python_exit(10, 0, "KeyError", message="'loss'").error is None


def test_each_prometheus_of_a_pair_must_see_an_ending_and_curl_does_not_count():
    scrapers = Scrapers()
    first, second = Scraper("a", "Prometheus", True), Scraper("b", "Prometheus", True)

    def served():
        return scrapers.have_seen("llm", 0, since=10, times=1, now=20, periodic_only=False)

    assert served()
    scrapers.record(first, 5)
    scrapers.record(second, 6)
    scrapers.record(Scraper("c", "curl", False), 11)
    scrapers.record(first, 12)
    assert not served()
    scrapers.record(second, 13)
    assert served()


@pytest.mark.parametrize("status", [None, -9])
@pytest.mark.parametrize("noticed", [-0.2, 0.0, 0.2])
def test_a_rank_that_died_without_sigterm_is_why_mp_spawn_stopped_the_others(status, noticed):
    stopped = Ending(at=10, status=-15, gone_at=10)
    died = Ending(at=10 + noticed, status=status, gone_at=10 + noticed, had_no_sigterm=True)
    assert judge([stopped, died]) == [None, Reason.DEAD]


def test_a_rank_that_is_killed_well_after_the_others_were_stopped_is_cancelled():
    killed = Ending(at=40, gone_at=40, had_no_sigterm=True)
    assert judge([Ending(at=10, status=-15, gone_at=10), killed]) == [None, None]


@pytest.mark.parametrize("gone", [10.05, 10.25, 10.5])
@pytest.mark.parametrize(
    "how", [{"status": None, "error": "ValueError"}, {"status": 3}], ids=["raises", "exits"]
)
def test_a_rank_that_fails_is_why_mp_spawn_stopped_the_others_whichever_is_noticed_first(how, gone):
    failed = dataclasses.replace(python_exit(10, **how), gone_at=gone)
    assert judge([sudden_death(10.2, -15), failed]) == [None, Reason.DEAD]
    missed = sudden_death(10.2, None, launcher_status=1)
    assert judge([missed, failed]) == [Reason.ABORTED, Reason.DEAD]


def test_an_error_that_a_stop_explains_is_no_failure_although_the_stop_is_noticed_later():
    loader = python_exit(10, 1, "RuntimeError", message="worker is killed by signal: Terminated")
    assert judge([sudden_death(10.2, -15), loader]) == [None, None]
