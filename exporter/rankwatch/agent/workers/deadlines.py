"""A worker's deadlines that have passed: those of its phases, and torch's elastic timers."""

import collections
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rankwatch import runtime
from rankwatch.agent.workers.view import Phase
from rankwatch.records.incident import Expiry

_MAX_SCOPES = 16


class Deadlines:
    def __init__(self, directory: Path) -> None:
        self.counts: collections.Counter[tuple[str, str]] = collections.Counter()
        """By source and scope."""
        self.expiry: Expiry | None = None
        self.is_waiting = False
        """Whether a timer server is holding back its kill until ``release``."""
        self._request = directory / runtime.EXPIRED
        self._overdue: set[str] = set()

    @property
    def fatal_scopes(self) -> str | None:
        """The scopes of the expired timers for which the worker is being killed."""
        return ", ".join(self.expiry.scopes) if self.expiry and self.expiry.kills else None

    def update(self, phases: Sequence[Phase]) -> None:
        overdue = {phase.name for phase in phases if phase.is_overdue}
        for name in overdue - self._overdue:
            self._count("phase", name)
        self._overdue = overdue
        if self.is_waiting or not os.access(self._request, os.F_OK):  # far cheaper than an open
            return
        try:
            expiry = msgspec.json.decode(self._request.read_bytes(), type=Expiry)
        except (OSError, msgspec.MsgspecError, UnicodeError):
            return
        if expiry == self.expiry:  # both our hook and the user's own have reported it
            self.release()
            return
        self.expiry, self.is_waiting = expiry, True
        for scope in expiry.scopes:
            self._count("timer", scope)

    def release(self) -> None:
        self.is_waiting = False
        with contextlib.suppress(OSError):
            self._request.unlink()

    def _count(self, source: str, scope: str) -> None:
        has_room = (source, scope) in self.counts or len(self.counts) < _MAX_SCOPES
        self.counts[source, scope if has_room else "other"] += 1
