"""What a worker is busy with: the phases that it declares, and those that we recognise."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent.workers.view import Phase
from rankwatch.records import RecordError
from rankwatch.records.replies import DeclaredPhases, WaitCounter, read_phases
from rankwatch.records.snapshot import Site

# After a pause, the waiting ranks look stuck until the rank arrives and their hosts are scraped.
_LONGEST_GRACE = 90.0
_COMPILING = re.compile(r"compile(?!d)")


@dataclass(frozen=True)
class Stack:
    """What the latest look at a worker's threads showed."""

    at: float
    site: Site | None
    blocked: bool | None
    pause: str | None


class Phases:
    def __init__(self, directory: Path, clock: Callable[[], float]) -> None:
        self.stack: Stack | None = None
        self.phases: list[Phase] = []
        self._path = directory / runtime.PHASES
        self._clock = clock
        self._declared = DeclaredPhases()
        self._due: dict[float, float] = {}
        self._paused_until = -math.inf
        self._quiet = 0.0
        self._looked_at = -math.inf

    @property
    def is_paused(self) -> bool:
        return self._clock() < self._paused_until

    def stack_is_old(self) -> bool:
        """The longer nothing has moved, the less often it is worth looking again."""
        return self._clock() - self._looked_at > min(max(self._quiet / 8, 2.0), 30.0)

    def note_look(self) -> None:
        self._looked_at = self._clock()

    def update(self, quiet: float, counters: Mapping[str, WaitCounter], threshold: float) -> None:
        """``quiet`` is the time since the worker last made progress."""
        now, ended = self._clock(), self._declared.ended
        self._quiet = quiet
        if self.stack and self.stack.at < now - quiet - 0.01:
            self.stack, self._looked_at = None, -math.inf
        with contextlib.suppress(OSError, RecordError):  # none yet, or caught in a write
            self._declared = read_phases(self._path.read_bytes())
        # On our own clock, so that the time for which the job was suspended does not count.
        self._due = {
            phase.deadline: self._due.get(phase.deadline, now + phase.deadline - time.monotonic())
            for phase in self._declared.active
            if phase.deadline is not None
        }
        by_name: dict[str, Phase] = {}
        for phase in self._declared.active:  # those that are due first come first
            left = None if phase.deadline is None else self._due[phase.deadline] - now
            by_name.setdefault(phase.name, Phase(phase.name, "declared", left))
        self.phases = list(by_name.values())
        compiles = any(c.active_count and _COMPILING.search(name) for name, c in counters.items())
        detected = (self.stack and self.stack.pause) or ("compile" if compiles else None)
        if detected and not self.phases:
            self.phases = [Phase(detected, "detected")]
        if any(phase.is_overdue for phase in self.phases):
            self._paused_until = -math.inf
        elif self.phases or self._declared.ended != ended:
            self._paused_until = now + min(threshold, _LONGEST_GRACE)
