"""The kernel's count of out-of-memory kills. To the victim's parent, one is an ordinary SIGKILL."""

import math
from collections.abc import Callable

from rankwatch import proc
from rankwatch.agent.sources.base import HostSource

_SAME_MOMENT = 3.0


class KillCount:
    def __init__(self, count: Callable[[], int | None], clock: Callable[[], float]) -> None:
        self.rose_at = -math.inf
        self._read, self._clock = count, clock
        self._count: int | None = None

    def read(self) -> None:
        if self._has_risen(count := self._read()):
            self.rose_at = self._clock()
        self._count = count

    def just_rose(self) -> bool:
        """The count does not name the victim, so it explains only a death at the same moment."""
        return self._has_risen(self._read()) or self._clock() - self.rose_at < _SAME_MOMENT

    def _has_risen(self, count: int | None) -> bool:
        return count is not None and self._count is not None and count > self._count


class OomKills(HostSource):
    """The whole host's count, for a worker whose cgroup cannot be read."""

    name = "oom_kills"
    interval = 1.0
    is_reported = False

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self._kills = KillCount(proc.oom_kills, clock)

    async def read(self) -> None:
        self._kills.read()

    def just_happened(self) -> bool:
        return self._kills.just_rose()
