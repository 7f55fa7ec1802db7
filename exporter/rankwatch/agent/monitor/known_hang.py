"""Keeping a hang's culprits when the hang ends in a timeout.

A timeout fails the ranks that waited, and NCCL's watchdog then aborts them, and in the end the
culprit too. What is left says less than the hang did.
"""

from collections.abc import Sequence

import msgspec

from rankwatch.catalogue import State
from rankwatch.diagnosis.verdict import Status, Verdict
from rankwatch.records.snapshot import End, Snapshot


class KnownHang:
    def __init__(self) -> None:
        self._verdict: Verdict | None = None

    def note(self, verdict: Verdict) -> None:
        """Called with each steady verdict."""
        if verdict.status is not Status.FAILED:
            is_known = verdict.status is Status.STUCK and bool(verdict.culprits)
            self._verdict = verdict if is_known else None

    def keep(self, found: Verdict, snapshots: Sequence[Snapshot]) -> Verdict:
        """The hang's verdict, if ``found`` rests only on what its timeout has brought about."""
        hang = self._verdict
        if hang is None or found.status is not Status.FAILED or _blame(found) == _blame(hang):
            return found
        has_failed = any(s.has_failed or s.state is State.FAILED for s in snapshots)
        if not has_failed or any(s.end and _is_own_failure(s.end) for s in snapshots):
            return found
        return msgspec.structs.replace(
            hang,
            status=Status.FAILED,
            culprits=tuple(msgspec.structs.replace(one, phase=None) for one in hang.culprits),
            will_restart=found.will_restart,
        )


def _is_own_failure(end: End) -> bool:
    return end.is_first and (end.is_gloo_abort or not end.is_abort)


def _blame(verdict: Verdict) -> list[object]:
    return [(found.rank, found.cause) for found in verdict.culprits]
