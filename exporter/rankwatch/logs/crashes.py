"""The ranks that failed by themselves, before anything else had gone wrong."""

import signal
from collections.abc import Iterator, Sequence

import msgspec

from rankwatch.catalogue import Reason
from rankwatch.diagnosis import engine, known_failures
from rankwatch.diagnosis.known_failures import Role
from rankwatch.diagnosis.verdict import Cause, Origin, Status, Verdict
from rankwatch.logs.attempt import Attempt
from rankwatch.logs.events import Error, Exit, Sign
from rankwatch.logs.finding import Finding
from rankwatch.records.snapshot import End, Snapshot

Crash = Error | Exit

# SIGABRT is not among these, since a backend also aborts a rank that has waited too long.
_CRASH_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_GLOO_ABORT = "op.preamble.length <= op.nbytes"
# With TORCH_DISTRIBUTED_DEBUG=DETAIL, the ranks that were right raise this too.
_DEBUG_MISMATCH = "Detected mismatch between collectives"
# A sign that is more lines than this before a crash may have nothing to do with it.
_NEAR = 2000


def find(attempt: Attempt) -> Finding | None:
    crashes = _first(attempt, [*_own_errors(attempt), *_kills(attempt)])
    if ranked := {r: c for c in reversed(crashes) if (r := c.writer.rank) is not None}:
        return _of_ranks(attempt, dict(reversed(ranked.items())))
    return of_unknown_rank(attempt, crashes[0]) if crashes else _mismatch(attempt)


def how_it_ended(exit: Exit) -> str:
    if exit.status >= 0:
        return f"exited with status {exit.status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"killed by {names.get(-exit.status, f'signal {-exit.status}')}"


def of_unknown_rank(attempt: Attempt, crash: Crash) -> Finding:
    """The engine judges the error as that of one rank among others, and that rank is left out."""
    host, signs = attempt.placement.host_of(crash), _signs(attempt, crash)
    alone = msgspec.structs.replace(_snapshot(0, crash, signs, 0), host=host, world_size=2)
    judged = engine.diagnose([alone])
    what = f"raised {crash.text}" if isinstance(crash, Error) else f"was {how_it_ended(crash)}"
    where = f", in {crash.site}" if isinstance(crash, Error) and crash.site else ""
    verdict = Verdict(
        status=Status.FAILED,
        summary=f"a process{f' on {host}' if host else ''} {what}{where}; "
        "the log does not show its rank",
        origin=judged.origin,
        hosts=judged.hosts,
        advice=(judged.advice or "").replace("the host of rank 0", "the host of that process"),
        notes=("With torchrun's --tee 3 or srun's --label, each line shows who wrote it",),
    )
    others = {attempt.placement.host_of(e) for e in attempt.errors if _is_alike(e, crash)}
    if verdict.hosts and len(others) > 1:
        advice = "Look at what the hosts share and drain none, since several show the same error"
        verdict = msgspec.structs.replace(verdict, origin=Origin.UNKNOWN, hosts=(), advice=advice)
    return Finding(verdict, [crash, *signs])


def _own_errors(attempt: Attempt) -> Iterator[Error]:
    """What a rank raises after it has lost a peer follows from that."""
    heard: set[int] = set()
    timed_out = {timeout.writer.rank: timeout for timeout in attempt.timeouts}
    for error in attempt.errors:
        rank = error.writer.rank
        is_first = rank not in heard and not (error.is_effect or attempt.is_late(error))
        is_repeat = (
            rank is not None and rank in timed_out and timed_out[rank].at.file != error.at.file
        )
        if is_first and not is_repeat and not _is_mismatch(error):
            yield error
        if rank is not None:
            heard.add(rank)


def _kills(attempt: Attempt) -> Iterator[Exit]:
    has_spoken = attempt.victims | {error.writer.rank for error in attempt.errors}
    reported = {exit.pid for exit in attempt.exits if exit.rank is not None}
    has_errors = any(not error.is_effect for error in attempt.errors)
    for exit in attempt.exits:
        rank = exit.writer.rank
        if -exit.status not in _CRASH_SIGNALS or attempt.was_stopped(exit) or attempt.is_late(exit):
            continue
        if (rank is not None and rank in has_spoken) or (exit.pid in reported and rank is None):
            continue
        # The scheduler kills what is left of a job, and so does srun once one task has failed.
        is_ended = any(not exit.at.is_before(ending.at) for ending in attempt.endings)
        # Our own line reaches the log through the launcher, and so can follow the kills.
        is_ended |= any(one.failure.name == "stopped-by-rankwatch" for one in attempt.endings)
        is_swept = exit.pid is None and attempt.effects and _is_one_of_many(exit)
        if not has_errors and not (exit.status == -signal.SIGKILL and (is_ended or is_swept)):
            yield exit


def _is_one_of_many(exit: Exit) -> bool:
    """Whether srun names several tasks on this line, and does not say that memory ran out."""
    return "tasks " in exit.at.text and "Out Of Memory" not in exit.at.text


def _first(attempt: Attempt, crashes: Sequence[Crash]) -> list[Crash]:
    """Each file's first crash, and those like it. Later ones may follow from it."""
    firsts: dict[str, Crash] = {}
    for crash in sorted(crashes, key=lambda c: (_is_vague(c), c.writer.rank is None, c.at.offset)):
        firsts.setdefault(crash.at.file, crash)
    has_clear = not all(map(_is_vague, firsts.values()))
    kept = {name: c for name, c in firsts.items() if not (has_clear and _is_vague(c))}
    found = [c for c in crashes if c.at.file in kept and _is_alike(c, kept[c.at.file])]
    roots = {exit.writer.rank for exit in attempt.exits if exit.is_root_cause}
    is_ordered = len(kept) == 1
    return found if is_ordered else sorted(found, key=lambda c: c.writer.rank not in roots)


def _is_vague(crash: Crash) -> bool:
    """Whether it is a GPU's error of the kind that the fault of a peer's GPU also brings."""
    failure = known_failures.match(crash.text) if isinstance(crash, Error) else None
    return failure is not None and failure.name == "gpu-error"


def _is_alike(crash: Crash, first: Crash) -> bool:
    if isinstance(crash, Exit) and isinstance(first, Exit):
        return crash.status == first.status and (first.pid is not None or crash.at == first.at)
    if not (isinstance(crash, Error) and isinstance(first, Error)):
        return False
    if failure := known_failures.match(first.text):
        return known_failures.match(crash.text) is failure
    return crash.text.partition(":")[0] == first.text.partition(":")[0]


def _signs(attempt: Attempt, crash: Crash) -> list[Sign]:
    """What else is reported of its rank or its host, where the crash does not explain itself."""
    failure = known_failures.match(crash.text) if isinstance(crash, Error) else None
    if failure and failure.origin is not Origin.UNKNOWN:
        return []
    rank, host = crash.writer.rank, attempt.placement.host_of(crash)
    is_killed = isinstance(crash, Exit) and crash.status == -signal.SIGKILL
    found: dict[str, Sign] = {}
    for sign in attempt.signs_about(rank, host):
        is_near = sign.at.file != crash.at.file or abs(sign.at.number - crash.at.number) < _NEAR
        is_own = rank is not None and sign.writer.rank == rank
        is_here = host is not None and attempt.placement.host_of(sign) == host
        if sign.failure.name in known_failures.KILLS:
            is_about_it = is_killed
        else:
            is_of_host = sign.failure.role is Role.HOST or sign.failure.name == "xid-program"
            is_about_it = is_own or (is_here and is_of_host)
        if is_near and is_about_it and sign.failure.role is not Role.EFFECT:
            found.setdefault(sign.failure.name, sign)
    return list(found.values())


def _of_ranks(attempt: Attempt, crashes: dict[int, Crash]) -> Finding:
    signs = {rank: _signs(attempt, crash) for rank, crash in crashes.items()}
    snapshots = [
        _snapshot(rank, crash, signs[rank], order)
        for order, (rank, crash) in enumerate(crashes.items())
    ]
    for rank in attempt.ranks - crashes.keys():
        reason = Reason.ABORTED if rank in attempt.victims else None
        snapshots.append(Snapshot(rank, end=End("was ended", reason=reason, stopped=not reason)))
    verdict = engine.diagnose(snapshots, attempt.placement.hosts)
    errors = {rank: crash for rank, crash in crashes.items() if isinstance(crash, Error)}
    tracebacks = {rank: attempt.logs.tracebacks.get(e.text) for rank, e in errors.items()}
    # A rank that had nothing to say is not missing, as it is from a folder of dumps.
    verdict = msgspec.structs.replace(verdict.with_tracebacks(tracebacks), no_data=())
    shown = [event for r in list(crashes)[:3] for event in (crashes[r], *signs[r])]
    return Finding(verdict, [*shown, *attempt.effects[:1]], snapshots)


def _snapshot(rank: int, crash: Crash, signs: Sequence[Sign], order: int) -> Snapshot:
    error = crash if isinstance(crash, Error) else None
    how = how_it_ended(crash) if isinstance(crash, Exit) else f"raised {crash.text}"
    end = End(how, order, Reason.DEAD, is_first=True, error=error.text if error else None)
    texts = tuple(sign.at.text for sign in signs)
    return Snapshot(rank, site=error.site if error else None, end=end, signs=texts)


def _is_mismatch(error: Error) -> bool:
    return _GLOO_ABORT in error.text or _DEBUG_MISMATCH in error.text


def _mismatch(attempt: Attempt) -> Finding | None:
    """The rank that reports a mismatch need not be the one that was wrong."""
    aborts = [e for e in attempt.doubtful if e.is_abort and not attempt.logs.trains_on_after(e)]
    error = next(filter(_is_mismatch, (*attempt.errors, *aborts)), None)
    if error is None:
        return None
    who = "a rank" if error.writer.rank is None else attempt.who(error.writer.rank)
    summary, notes = f"a mismatch: {who} raised {error.text}", []
    if _GLOO_ABORT in error.text:
        summary = (
            f"a mismatch of sizes: Gloo aborted {who}, as it does to a rank that is sent more than "
            "it expects, and the mistake may be the sender's"
        )
        notes = ["With TORCH_DISTRIBUTED_DEBUG=DETAIL, torch shows the calls that differ"]
    verdict = Verdict(
        status=Status.FAILED,
        summary=summary,
        cause=Cause.MISMATCH,
        victims=tuple(sorted(attempt.victims - {error.writer.rank})),
        origin=Origin.CODE,
        advice=Cause.MISMATCH.info.next_step,
        notes=tuple(notes),
    )
    return Finding(verdict, [error])
