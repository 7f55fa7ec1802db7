"""A job's verdict. Unlike the other collectors' labels, these start with ``run``."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.metrics.collectors import Sample
from rankwatch.diagnosis.patience import SHORT_WAIT
from rankwatch.diagnosis.verdict import Verdict

MOST_CULPRITS = 16
_LONGEST_SUMMARY = 1000


def collect(run: str, verdict: Verdict) -> Iterator[Sample]:
    named = verdict.culprits or verdict.suspects
    cause = named[0].cause if named else verdict.cause
    status = "suspect" if verdict.suspects else verdict.status.value
    summary = verdict.summary.removeprefix(SHORT_WAIT)[:_LONGEST_SUMMARY]
    yield catalogue.VERDICT, (run, status, cause.value if cause else "", summary), 1
    if not verdict.will_restart:
        for found in named[:MOST_CULPRITS]:
            known = (found.host, found.cause.value, found.group, found.op, found.site)
            labels = (run, str(found.rank), *(value or "" for value in known))
            yield catalogue.CULPRIT if verdict.culprits else catalogue.SUSPECT, labels, 1
