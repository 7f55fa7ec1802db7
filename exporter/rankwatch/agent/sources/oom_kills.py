"""Noticing the kernel's out-of-memory killer. Its SIGKILL looks like any other."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path

_SAME_MOMENT = 3.0


class OomKills:
    """The count is the whole host's, so a kill is put down to it only if they coincide."""

    def __init__(self, clock: Callable[[], float], vmstat: Path = Path("/proc/vmstat")) -> None:
        self._clock = clock
        self._vmstat = vmstat
        self._count: bytes | None = None
        self._looked_at = self._struck_at = -math.inf

    def look(self) -> None:
        if self._clock() - self._looked_at >= 1:
            self._read()

    def just_struck(self) -> bool:
        self._read()
        return self._clock() - self._struck_at < _SAME_MOMENT

    def _read(self) -> None:
        self._looked_at = self._clock()
        with contextlib.suppress(OSError):
            if found := re.search(rb"^oom_kill (\d+)", self._vmstat.read_bytes(), re.MULTILINE):
                if self._count not in (None, found[1]):
                    self._struck_at = self._looked_at
                self._count = found[1]
