"""A worker's deadlines that have passed, and whether its present trouble has an incident yet."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rankwatch import runtime
from rankwatch.agent.workers.view import Phase
from rankwatch.records.incident import Expiry

_MOST_SCOPES = 16


class Deadlines:
    def __init__(self, directory: Path) -> None:
        self.counts: collections.Counter[tuple[str, str]] = collections.Counter()
        """By source and scope."""
        self.expiry: Expiry | None = None
        self.is_waiting = False
        """A timer server holds back its kill until ``release``."""
        self._request = directory / runtime.EXPIRED
        self._marker = directory / runtime.COVERED
        self.is_covered = self._marker.exists()
        self._overdue: set[str] = set()

    @property
    def doom(self) -> str | None:
        """The scopes for which it is being killed."""
        return ", ".join(self.expiry.scopes) if self.expiry and self.expiry.kills else None

    def update(self, phases: Sequence[Phase]) -> None:
        overdue = {phase.name for phase in phases if phase.is_overdue}
        for name in overdue - self._overdue:
            self._count("phase", name)
        self._overdue = overdue
        if self.is_waiting:
            return
        try:
            expiry = msgspec.json.decode(self._request.read_bytes(), type=Expiry)
        except (OSError, msgspec.MsgspecError, UnicodeError):
            return
        if expiry == self.expiry:  # reported by our hook and by the user's own
            self.release()
            return
        self.expiry, self.is_waiting = expiry, True
        for scope in expiry.scopes:
            self._count("timer", scope)

    def release(self) -> None:
        self.is_waiting = False
        with contextlib.suppress(OSError):
            self._request.unlink()

    def cover(self, is_covered: bool) -> None:
        """Kept in a file, so that an agent which starts again saves no second incident."""
        if is_covered != self.is_covered:
            self.is_covered = is_covered
            with contextlib.suppress(OSError):
                self._marker.touch() if is_covered else self._marker.unlink()

    def _count(self, source: str, scope: str) -> None:
        has_room = (source, scope) in self.counts or len(self.counts) < _MOST_SCOPES
        self.counts[source, scope if has_room else "other"] += 1
