"""A worker's phases: those that its script declares, and the pauses that a source detects."""

import contextlib
import math
import os
import time
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent.workers.view import Phase
from rankwatch.diagnosis import stuck
from rankwatch.records import RecordError
from rankwatch.records.replies import DeclaredPhases, read_phases

_MAX_SIZE = 1 << 16


class Phases:
    def __init__(self, directory: Path) -> None:
        self.active: list[Phase] = []
        self.paused_until = -math.inf
        self._path = str(directory / runtime.PHASES)
        self._text = b""
        self._declared = DeclaredPhases()
        self._due: dict[float, float] = {}

    def update(self, now: float, detected: str | None, threshold: float, *, is_over: bool) -> None:
        """``is_over`` says that the detected pause has lasted too long to be excused."""
        ended = self._declared.ended
        self._read()
        # Deadlines move to the agent's clock, so that time in suspension does not count.
        self._due = {
            phase.deadline: self._due.get(phase.deadline, now + phase.deadline - time.monotonic())
            for phase in self._declared.active
            if phase.deadline is not None
        }
        by_name: dict[str, Phase] = {}
        for phase in self._declared.active:  # the probe lists them by deadline
            left = None if phase.deadline is None else self._due[phase.deadline] - now
            by_name.setdefault(phase.name, Phase(phase.name, "declared", left))
        self.active = list(by_name.values()) or ([Phase(detected, "detected")] if detected else [])
        if any(phase.is_overdue for phase in self.active) or (is_over and not by_name):
            self.paused_until = -math.inf
        elif self.active or self._declared.ended != ended:
            self.paused_until = now + stuck.grace(threshold)

    def _read(self) -> None:
        """This runs at every poll, and the file seldom changes."""
        with contextlib.suppress(OSError, RecordError):  # it may be half written
            fd = os.open(self._path, os.O_RDONLY)
            try:
                text = os.read(fd, _MAX_SIZE)
            finally:
                os.close(fd)
            if text != self._text:
                self._declared, self._text = read_phases(text), text
