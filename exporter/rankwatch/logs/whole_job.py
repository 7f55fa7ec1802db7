"""What the scheduler, the launcher, the kernel and NCCL report of the job rather than of a rank."""

from collections.abc import Sequence

import msgspec

from rankwatch.diagnosis import known_failures, origins
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.known_failures import Role
from rankwatch.diagnosis.origins import Blame
from rankwatch.diagnosis.verdict import Origin, Status, Verdict
from rankwatch.logs import crashes
from rankwatch.logs.attempt import Attempt
from rankwatch.logs.events import Sign
from rankwatch.logs.finding import Finding

# In bytes. Warnings and a launcher's last words can follow the error that ended a job.
_AT_THE_END = 2000
# No job survives these, although the exceptions that they lead to do not mention them.
_FATAL = (*known_failures.KILLS, "gpu-shared", "shared-memory")


def ending(attempt: Attempt) -> Finding | None:
    """The scheduler's ending is the cause unless the job had already failed."""
    if not attempt.endings:
        return None
    sign = attempt.endings[0]
    has_reason = "DUE TO" in sign.failure.needle
    before = attempt.waits if has_reason else attempt.effects
    if any(not attempt.is_late(event) and event.at.file == sign.at.file for event in before):
        return None
    if any(not attempt.is_late(event) for event in attempt.waits):
        return None
    notes = [
        "A job that hangs also runs into its time limit, so look at when it last made progress"
    ]
    verdict = Verdict(
        status=Status.FAILED,
        summary=f"the job was ended from outside ({sign.failure.name.replace('-', ' ')}), and no "
        "rank had failed before that",
        origin=sign.failure.origin,
        advice=sign.failure.advice,
        notes=tuple(notes * (sign.failure.name == "time-limit")),
    )
    return Finding(verdict, [sign])


def last_error(attempt: Attempt) -> Finding | None:
    """An error that may have been caught counts where nothing else follows, and names no rank."""
    if attempt.waits or (attempt.endings and not attempt.effects):
        return None
    for error in reversed(attempt.doubtful):
        after = attempt.logs.files[error.at.file].size - error.at.offset - len(error.at.text)
        is_last = bool(attempt.effects) or after < _AT_THE_END
        if is_last and not error.is_effect and not attempt.logs.trains_on_after(error):
            found = crashes.of_unknown_rank(attempt, error)
            has_failed = attempt.effects or attempt.exits
            verdict = msgspec.structs.replace(
                found.verdict,
                status=Status.FAILED if has_failed else Status.UNKNOWN,
                summary=f"the last error in the log is {error.text}; it may have been caught",
                notes=(),
            )
            return Finding(verdict, found.events)
    return None


def bare_exit(attempt: Attempt) -> Finding | None:
    if not attempt.exits:
        return None
    exit = min(attempt.exits, key=lambda e: (attempt.was_stopped(e), not e.is_root_cause))
    who = "a process" if exit.writer.rank is None else attempt.who(exit.writer.rank)
    how = "was " * (exit.status < 0) + crashes.how_it_ended(exit)
    verdict = Verdict(
        status=Status.FAILED,
        summary=f"{who} {how}; the log does not show why, or whether another rank failed first",
        origin=Origin.UNKNOWN,
        advice="Add the ranks' standard error and the logs of the other hosts, or restart the job "
        "under rankwatch run",
    )
    return Finding(verdict, [exit])


def bare_sign(attempt: Attempt) -> Finding | None:
    """A log can be cut off before the job ends, and the kernel's log never shows the end."""
    if not attempt.signs:
        return None
    sign = min(attempt.signs, key=lambda s: (s.failure.role is not Role.HOST, s.failure.role.value))
    is_fatal = sign.failure.name in (*known_failures.KILLS, "watchdog-stuck", "node-lost")
    if not is_fatal and sign.failure.role is not Role.HOST and "Xid" not in sign.failure.needle:
        return None
    verdict = Verdict(
        status=Status.FAILED if is_fatal else Status.UNKNOWN,
        summary=f"the log reports {sign.at.text}"
        + "; it does not show how the job ended" * (not is_fatal),
        origin=Origin.UNKNOWN if sign.failure.role is Role.HOST else sign.failure.origin,
        advice=sign.failure.advice.replace("{hosts}", "that host"),
    )
    return Finding(verdict, [sign])


def with_signs(attempt: Attempt, found: Finding) -> Finding:
    """Where the ranks' lines leave the origin open, a host's fault or a kill can explain them."""
    verdict = found.verdict
    is_ended = bool(attempt.endings) and found.events[0] is attempt.endings[0]
    is_open = verdict.origin is Origin.UNKNOWN or (is_ended and verdict.origin is Origin.MACHINE)
    if not is_open or (
        is_ended and "DUE TO" in found.events[0].at.text and not _node_failures(attempt)
    ):
        return found
    signs = [s for s in attempt.signs if s.failure.role is Role.HOST]
    if verdict.culprits:
        if any(culprit.error for culprit in verdict.culprits):
            return found
        hosts = {culprit.host for culprit in verdict.culprits} - {None}
        signs = [sign for sign in signs if attempt.placement.host_of(sign) in hosts]
    else:
        signs = signs or [s for s in attempt.signs if s.failure.name in _FATAL]
        signs = signs or _node_failures(attempt)
    if not signs:
        return found
    signs = [sign for sign in signs if sign.failure.origin is signs[0].failure.origin]
    judged = origins.assign(verdict, JobSnapshot([], {}), _blame(attempt, signs))
    return Finding(judged, [*signs[:3], *found.events], found.snapshots)


def _node_failures(attempt: Attempt) -> list[Sign]:
    return [sign for sign in attempt.endings if sign.failure.origin is Origin.MACHINE]


def _blame(attempt: Attempt, signs: Sequence[Sign]) -> Blame:
    failure = signs[0].failure
    if failure.role is not Role.HOST:
        return Blame(failure.origin, failure.advice)
    hosts = {host for sign in signs if (host := attempt.placement.host_of(sign))}
    if len(hosts) > 1 and hosts >= set(attempt.placement.hosts.values()):
        shared = Origin.UNKNOWN if failure.origin is Origin.MACHINE else failure.origin
        return Blame(shared, "Look at what the hosts share and drain none, since all show the same")
    advice = (
        failure.advice if hosts else failure.advice.replace("{hosts}", "the host that reports it")
    )
    return Blame(failure.origin, advice, hosts=tuple(sorted(hosts)))
