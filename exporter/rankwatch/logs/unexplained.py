"""Verdicts for a log that shows a failure but not its culprit. They say what to turn on."""

from collections.abc import Sequence

import msgspec

from rankwatch.diagnosis import known_failures
from rankwatch.diagnosis.verdict import Cause, Culprit, Origin, Status, Verdict
from rankwatch.logs.attempt import Attempt
from rankwatch.logs.events import Error
from rankwatch.logs.finding import Finding
from rankwatch.ranks import in_words

ALL_HOSTS = "This holds if the logs of all the job's hosts were given"

_MAX_SUSPECTS = 8
_WITH_ADVICE = ("ib-retries", "peer-gpu-memory")
_FOR_NCCL = (
    "Restart the job under rankwatch run, or with TORCH_NCCL_DUMP_ON_TIMEOUT=1 and "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and diagnose the dumps, since this log cannot tell who held "
    "it up"
)
_FOR_A_HANG = (
    "Restart the job under rankwatch run, which names the rank and its line, since this log cannot "
    "tell who held it up"
)
_FOR_A_LOST_PEER = (
    "Add the logs of the job's other hosts and their dmesg, or restart it under rankwatch run, "
    "since the first failure is not in this log"
)


def find(attempt: Attempt) -> Finding | None:
    """For errors that only follow from another rank's failure or delay."""
    effects = attempt.waits or attempt.effects
    if not effects:
        return None
    ranks = {event.writer.rank for event in effects if event.writer.rank is not None}
    what = "timed out waiting for another rank" if attempt.waits else "lost contact with a peer"
    first = effects[0]
    if isinstance(first, Error) and not attempt.waits and not _is_lost_peer(first.text):
        what = f"raised {first.text}"
    start = f"{in_words(ranks) if ranks else 'a process'} {what}"
    found = verdict(attempt, start)
    # Some errors have advice of their own, such as to check the link to the peer that they name.
    for event in (*attempt.signs, first):
        if (failure := known_failures.match(event.at.text)) and failure.name in _WITH_ADVICE:
            found = msgspec.structs.replace(found, advice=failure.advice)
            return Finding(found, [event, *effects[:2]])
    return Finding(found, effects[:2])


def verdict(attempt: Attempt, start: str, suspects: Sequence[int] | None = None) -> Verdict:
    """Without ``suspects``, they are the few ranks that do not report a wait of their own."""
    why = "is out of step with the others in the watchdog's counts"
    if suspects is None:
        suspects, why = _stuck_watchdogs(attempt), "reports that its own watchdog is stuck"
    if not suspects:
        suspects, why = _silent(attempt), "reports no such error, and may be the one at fault"
    suspects = suspects if len(suspects) <= _MAX_SUSPECTS else ()
    hint = f"; look first at {in_words(suspects)}" if suspects else ""
    advice = _FOR_A_HANG if attempt.waits else _FOR_A_LOST_PEER
    is_nccl = attempt.timeouts or attempt.counts or any("NCCL" in e.at.text for e in attempt.waits)
    hosts, cause = attempt.placement.hosts, Cause.ABSENT if attempt.waits else Cause.DEAD
    return Verdict(
        status=Status.FAILED,
        summary=f"{start}; the log does not show the culprit{hint}",
        victims=tuple(sorted(attempt.victims - set(suspects))),
        suspects=tuple(
            Culprit(rank, cause, hosts.get(rank), evidence=f"{attempt.who(rank)} {why}")
            for rank in suspects
        ),
        notes=tuple(f"{attempt.who(rank)} {why}" for rank in suspects),
        origin=Origin.UNKNOWN,
        advice=_FOR_NCCL if is_nccl else advice,
    )


def _is_lost_peer(text: str) -> bool:
    return "by peer" in text or "remote peer" in text or "remote process" in text


def _stuck_watchdogs(attempt: Attempt) -> list[int]:
    stuck = {s.writer.rank for s in attempt.signs if s.failure.name == "watchdog-stuck"}
    return sorted(rank for rank in stuck if rank is not None and rank not in attempt.victims)


def _silent(attempt: Attempt) -> list[int]:
    """A rank is also silent when its lines are not here, or when it was ended before it wrote."""
    if attempt.logs.is_partial or any(
        e.writer.rank is None for e in attempt.errors if not e.is_abort
    ):
        return []
    silent = set(range(max(attempt.ranks, default=-1) + 1)) - attempt.victims
    if not attempt.waits:  # a rank that torchrun stopped was alive when the others lost their peer
        silent -= {rank for rank, exit in attempt.exit_of.items() if attempt.was_stopped(exit)}
    return sorted(silent) if len(silent) < max(len(attempt.victims), 2) and attempt.victims else []
