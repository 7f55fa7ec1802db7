"""Keeping a hang's culprits when the hang ends in a timeout.

A timeout fails the ranks that waited, and NCCL's watchdog then aborts them, and in the end the
culprit too. What is left says less than the hang did.
"""

from collections.abc import Sequence

import msgspec

from rankwatch.catalogue import State
from rankwatch.diagnosis import stuck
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
        if hang is None or found.status is not Status.FAILED:
            return found
        named = {one.rank for one in hang.culprits}
        failed = [s for s in snapshots if s.has_failed or s.state is State.FAILED]
        culprits = [s for s in snapshots if s.rank in named and s.joined]
        has_healed = not hang.cannot_heal and not all(stuck.is_suspect(s.waited) for s in culprits)
        has_timed_out = any(s.rank not in named or not (s.end and s.end.is_first) for s in failed)
        if has_healed or not has_timed_out or any(s.end and _is_own_failure(s.end) for s in failed):
            self._verdict = None
            return found
        if _blame(found) == _blame(hang):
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
