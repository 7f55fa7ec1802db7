"""The kernel's count of out-of-memory kills. To the victim's parent, one is an ordinary SIGKILL."""

import math

from rankwatch import proc
from rankwatch.agent.sources.base import HostSource

_SAME_MOMENT = 3.0


class OomKills(HostSource):
    name = "oom_kills"
    interval = 1.0
    is_reported = False

    _count: int | None = None
    _rose_at = -math.inf

    async def read(self) -> None:
        if self._has_risen(count := proc.oom_kills()):
            self._rose_at = self.clock()
        self._count = count

    def just_happened(self) -> bool:
        """The count is the whole host's, so it explains only a death at the same moment."""
        return self._has_risen(proc.oom_kills()) or self.clock() - self._rose_at < _SAME_MOMENT

    def _has_risen(self, count: int | None) -> bool:
        return count is not None and self._count is not None and count > self._count
