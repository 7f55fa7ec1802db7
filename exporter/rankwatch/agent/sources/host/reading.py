"""Reads that may never return, as from a hung driver or mount."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from rankwatch.agent.scheduling import in_daemon_thread
from rankwatch.agent.transport.channels import Unavailable

_T = TypeVar("_T")

ROOT = Path("/")
"""Where the kernel's log and the drivers' files are found. Tests put stand-ins elsewhere."""
# A death's verdict is made a second after it, and a look at the host has two such stages.
_TIMEOUT = 0.3
_NO_ANSWER_AFTER = 2.0


class Reading(Generic[_T]):
    """The latest result of one read. Only one is under way at a time, so none pile up."""

    def __init__(self, clock: Callable[[], float], keep: Callable[[_T], None] | None = None):
        self.value: _T | None = None
        self._clock, self._keep = clock, keep
        self._began = -math.inf
        self._error: str | None = None
        self._running: asyncio.Future[_T] | None = None

    @property
    def problem(self) -> str | None:
        is_late = self._running and self._clock() - self._began > _NO_ANSWER_AFTER
        return "it does not answer" if is_late else self._error

    @property
    def is_running(self) -> bool:
        return self._running is not None

    async def take(self, read: Callable[[], _T], max_age: float = 0.0) -> None:
        """Waits only briefly. A result that comes later is still kept."""
        if self._running is None and self._clock() - self._began >= max_age:
            self._began = self._clock()
            self._running = in_daemon_thread(read)
            self._running.add_done_callback(self._finish)
        if self._running and (left := self._began + _TIMEOUT - self._clock()) > 0:
            await asyncio.wait([self._running], timeout=left)

    def _finish(self, done: asyncio.Future[_T]) -> None:
        self._running = None
        try:
            self.value, self._error = done.result(), None
        except (OSError, ValueError, Unavailable) as error:
            self._error = getattr(error, "strerror", None) or str(error)
        else:
            if self._keep:
                self._keep(self.value)


def text_of(path: Path) -> str:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def printable(text: str) -> str:
    """A file's name need not be UTF-8, which JSON and msgpack require."""
    return text.encode(errors="backslashreplace").decode().replace("\n", "\\n")
