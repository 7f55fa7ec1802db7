"""From the events in a job's logs to its verdict, with the lines that show it."""

import functools
from collections.abc import Callable, Iterator, Sequence

import msgspec

from rankwatch.diagnosis.verdict import Culprit, Verdict
from rankwatch.dumps import Unusable
from rankwatch.logs import crashes, hangs, restarts, unexplained, whole_job
from rankwatch.logs.attempt import Attempt
from rankwatch.logs.events import Error, Event
from rankwatch.logs.finding import Finding
from rankwatch.logs.reading import Logs

_MAX_QUOTES = 8
# The first that finds something gives the verdict.
_READINGS = (
    crashes.find,
    whole_job.ending,
    hangs.find,
    whole_job.last_error,
    unexplained.find,
    whole_job.bare_exit,
    whole_job.bare_sign,
)


def diagnose(logs: Logs, clean: Callable[[str], str]) -> Finding:
    """``clean`` makes text from a log fit to be shown."""
    earlier, last = restarts.split(logs)
    attempt = Attempt(logs, last)
    found = next(filter(None, (read(attempt) for read in _READINGS)), None)
    if found is None:
        raise Unusable(clean(_nothing_found(logs, earlier, attempt)))
    found = whole_job.with_signs(attempt, found)
    notes = (*_root_cause(attempt, found.verdict), *found.verdict.notes)
    verdict = msgspec.structs.replace(
        found.verdict,
        evidence=tuple(dict.fromkeys(str(event.at) for event in found.events))[:_MAX_QUOTES],
        notes=(*notes, *_set_aside(attempt, earlier, found)),
    )
    return Finding(_cleaned(verdict, functools.cache(clean)), found.events, found.snapshots)


def _root_cause(attempt: Attempt, verdict: Verdict) -> Iterator[str]:
    named, victims = {culprit.rank for culprit in verdict.culprits}, set(verdict.victims)
    for exit in attempt.exits:
        rank = exit.writer.rank
        is_victim = rank in victims and (bool(named) or rank in attempt.victims)
        if exit.is_root_cause and rank is not None and rank not in named and is_victim:
            yield (
                f'torchrun gives rank {rank} as the "Root Cause" ({exit.at.file}:{exit.at.number}),'
                " but that rank is a victim: it was only the first on its host to exit"
            )
            return


def _set_aside(attempt: Attempt, earlier: Sequence[Event], found: Finding) -> Iterator[str]:
    """What a reader may take for the cause, and why it is not."""
    if earlier:
        first = next((e for e in earlier if isinstance(e, Error) and not e.is_effect), earlier[0])
        yield f"The job was restarted, and this is from an earlier attempt: {first.at}"
    shown = {event.at for event in found.events}
    named = {None, *(culprit.rank for culprit in found.verdict.culprits)}
    own = [e for e in attempt.errors if not e.is_effect and e.at not in shown]
    if other := next((e for e in own if e.writer.rank not in named), None):
        yield f"This may only follow from the failure: {other.at}"
    fatal = {error.kind for error in attempt.errors}
    caught = [e for e in attempt.doubtful if not (e.is_effect or e.is_abort or e.at in shown)]
    if caught := [error for error in caught if error.kind not in fatal]:
        yield f"Nothing shows that this ended a rank, so it was probably caught: {caught[-1].at}"
    if attempt.endings and attempt.endings[0].at not in shown:
        yield f"The job had already failed when it was ended: {attempt.endings[0].at}"
    if found.verdict.culprits and attempt.logs.trains_on_after(found.events[0]):
        yield "Lines of training follow the failure, so check that the job did not run again"


def _nothing_found(logs: Logs, earlier: Sequence[Event], attempt: Attempt) -> str:
    names = list(logs.files)
    where = names[0] if len(names) == 1 else f"{len(names)} logs, such as {names[0]}"
    text = f"found no known failure in {where}"
    if earlier:
        return f"{text} after the job's last restart; an earlier attempt has {earlier[0].at}"
    if passed := [*attempt.doubtful, *attempt.signs]:
        return f"{text}; the job seems to have gone on after {passed[-1].at}"
    return f"{text}; name the standard error of all the job's hosts, or its dump files"


def _cleaned(verdict: Verdict, clean: Callable[[str], str]) -> Verdict:
    def of(culprit: Culprit) -> Culprit:
        traceback = culprit.traceback and "\n".join(map(clean, culprit.traceback.split("\n")))
        return msgspec.structs.replace(
            culprit,
            evidence=clean(culprit.evidence),
            error=culprit.error and clean(culprit.error),
            site=culprit.site and clean(culprit.site),
            traceback=traceback,
        )

    return msgspec.structs.replace(
        verdict,
        summary=clean(verdict.summary),
        culprits=tuple(map(of, verdict.culprits)),
        evidence=tuple(map(clean, verdict.evidence)),
        notes=tuple(map(clean, verdict.notes)),
    )
