"""A failure that repeats across restarts is told as one."""

import pytest

from rankwatch.agent.monitor.attempts import Attempts
from rankwatch.diagnosis.verdict import Cause, Culprit, Status, Verdict

SHARD = "ValueError: corrupt shard 17"


def failure(error=None, rank=1, how="killed by SIGKILL"):
    culprit = Culprit(rank, Cause.DEAD, evidence=f"rank {rank} is dead: {how}", error=error)
    return Verdict(status=Status.FAILED, summary="it failed", culprits=(culprit,))


def last_summary(*verdicts):
    attempts = Attempts()
    for verdict in verdicts[:-1]:
        attempts.note_restart(attempts.annotate(verdict))
    return attempts.annotate(verdicts[-1]).summary


def test_a_first_failure_has_no_count():
    assert last_summary(failure(SHARD)) == "it failed"


@pytest.mark.parametrize("count", [2, 3, 10])
def test_the_count_includes_the_attempt_that_has_just_failed(count):
    summary = last_summary(*[failure(SHARD)] * count)
    assert summary == f"it failed; the same error in {count} attempts"


def test_diagnosing_one_attempt_again_does_not_count_it_again():
    attempts = Attempts()
    attempts.note_restart(failure(SHARD))
    summaries = {attempts.annotate(failure(SHARD)).summary for _ in range(3)}
    assert summaries == {"it failed; the same error in 2 attempts"}


def test_an_error_is_the_same_on_another_rank():
    assert "2 attempts" in last_summary(failure(SHARD, rank=0), failure(SHARD, rank=3))


@pytest.mark.parametrize(
    ("error", "first", "second"),
    [
        ("RuntimeError: DataLoader worker (pid {}) is killed by signal: Killed", 98, 41235),
        ("RuntimeError: DataLoader worker (pid(s) {}) exited unexpectedly", 98, 412),
        ("TypeError: cannot pickle <Reader object at {}>", "0x7f3a10", "0x7fbb28"),
        ("ConnectionError: reset by {}", "10.0.0.7:53112", "10.0.0.12:40001"),
        ("OutOfMemoryError: CUDA out of memory. {} is free", "12.50 MiB", "1.06 GiB"),
        ("OutOfMemoryError: GPU {} has a total capacity of 79.15 GiB", 0, 3),
        ("FloatingPointError: the loss is nan on rank {}", 1, 2),
        ("TimeoutError: no answer after {} s", "30.01", "30.2"),
        ("OSError: No space left on device: '/tmp/{}/shard'", "tmpk3j_x9ab", "tmp0qzt71mc"),
    ],
)
def test_details_that_vary_do_not_make_it_another_error(error, first, second):
    assert "2 attempts" in last_summary(failure(error.format(first)), failure(error.format(second)))


@pytest.mark.parametrize(
    "other",
    [failure("ValueError: corrupt shard 18"), failure("KeyError: corrupt shard 17"), failure()],
)
def test_another_failure_starts_the_count_again(other):
    assert last_summary(failure(SHARD), other) == "it failed"
    assert last_summary(failure(SHARD), failure(SHARD), other, failure(SHARD)) == "it failed"
    assert "2 attempts" in last_summary(failure(SHARD), failure(SHARD), other, other)


def test_without_an_error_it_must_be_the_same_rank_and_the_same_signal():
    assert last_summary(failure(), failure()) == "it failed; the same failure in 2 attempts"
    assert last_summary(failure(), failure(rank=2)) == "it failed"
    assert last_summary(failure(), failure(how="killed by SIGSEGV")) == "it failed"


@pytest.mark.parametrize("status", [Status.HEALTHY, Status.FAILED])
def test_a_verdict_without_a_culprit_is_not_called_the_same(status):
    verdict = Verdict(status=status, summary="as it was")
    assert last_summary(failure(SHARD), verdict) == last_summary(verdict, verdict) == "as it was"
