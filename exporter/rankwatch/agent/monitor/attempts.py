"""Noticing that a job fails in the same way after each restart."""

import hashlib
import re

import msgspec

from rankwatch.diagnosis.verdict import Cause, Status, Verdict

# These differ from one attempt to the next, even if the error is the same.
_VARYING = re.compile(
    r"""
      0x[0-9a-f]+                                     # an address
    | [\d.]+\ ?(?:[KMGT]i?B|bytes)                    # memory that was wanted, or free
    | \d+(?:[.:]\d+)+ | \d{4,}                        # a measurement, a time, a host or a port
    | (?i:\b(?:pid|pid\(s\)|process|rank|gpu|cuda|attempt)[ :=_]?\d+)
    | \b(?:tmp|torchelastic_)\w{8}\b                  # a temporary name
    """,
    re.VERBOSE,
)


class Attempts:
    def __init__(self) -> None:
        self._failure: object = None
        self._count = 0

    def note_restart(self, last: Verdict | None) -> None:
        failure = _failure(last) if last else None
        self._count = self._count + 1 if failure == self._failure else 1
        self._failure = failure

    def annotate(self, verdict: Verdict) -> Verdict:
        if self._failure is None or _failure(verdict) != self._failure:
            return verdict
        what = "error" if verdict.culprits[0].error else "failure"
        summary = f"{verdict.summary}; the same {what} in {self._count + 1} attempts"
        return msgspec.structs.replace(verdict, summary=summary)


def hang_identity(verdict: Verdict) -> str:
    """Equal for hangs with the same error, or with the same cause at the same line on any rank.

    A rank freezes at whatever line it has reached, so then it must be the same rank.
    """
    marks: object = None
    if first := next(iter(verdict.culprits), None):
        site = None if first.cause is Cause.FROZEN else first.site
        marks = _VARYING.sub("", first.error) if first.error else site or first.rank
    cause = verdict.cause.value if verdict.cause else None
    return hashlib.sha256(ascii((cause, marks)).encode()).hexdigest()[:16]


def _failure(verdict: Verdict) -> object:
    """An error counts as the same on any rank. Anything else must also be the same rank's."""
    if verdict.status is not Status.FAILED or not verdict.culprits:
        return None
    first = verdict.culprits[0]
    if first.error:
        return _VARYING.sub("", first.error)
    return first.rank, first.cause, re.findall(r"SIG[A-Z]+|status \d+", first.evidence)
