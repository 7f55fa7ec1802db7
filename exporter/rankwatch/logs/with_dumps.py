"""One verdict from dumps and logs together. Dumps know more, so a log only adds to theirs."""

import msgspec

from rankwatch.diagnosis.verdict import Cause, Origin, Status, Verdict

# A dump cannot tell why a rank stays away, and the log may show that it has died.
_MAY_BE_DEAD = (Cause.ABSENT, Cause.UNREACHABLE, Cause.DEVICE)


def combine(dumps: Verdict, logs: Verdict, *, is_named: bool, is_saved: bool) -> Verdict:
    """``is_named`` says that the user named a log. One that only lies there may be another run's.

    ``is_saved`` says that the dumps are an incident's, whose agent saw more than any log has.
    """
    if is_saved:
        return _with_note(dumps, "a log", logs)
    in_dumps = {culprit.rank for culprit in dumps.culprits}
    in_logs = {culprit.rank for culprit in logs.culprits}
    if dumps.status is Status.HEALTHY:
        return (
            _with_note(logs, "the dumps", dumps) if is_named else _with_note(dumps, "a log", logs)
        )
    if in_logs and not in_dumps and (is_named or dumps.cause is None):
        return _with_note(logs, "the dumps", dumps)
    agree = bool(in_dumps) and in_logs == in_dumps
    if agree and logs.cause is Cause.DEAD and all(c.cause in _MAY_BE_DEAD for c in dumps.culprits):
        victims = tuple(sorted({*dumps.victims, *logs.victims}))
        both = msgspec.structs.replace(logs, waits=dumps.waits, victims=victims)
        return _with_note(both, "the dumps", dumps)
    is_same = agree or not (in_dumps or in_logs)
    if is_same and dumps.origin is Origin.UNKNOWN and logs.origin is not Origin.UNKNOWN:
        dumps = msgspec.structs.replace(
            dumps, origin=logs.origin, hosts=logs.hosts, advice=logs.advice
        )
    if is_same:
        dumps = msgspec.structs.replace(dumps, evidence=(*dumps.evidence, *logs.evidence))
    return _with_note(dumps, "a log", logs)


def _with_note(verdict: Verdict, source: str, other: Verdict) -> Verdict:
    note = f"Going by {source} alone: {other.summary}"
    return msgspec.structs.replace(verdict, notes=(*verdict.notes, note))
