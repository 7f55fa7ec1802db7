"""The agent's sense of time."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

_LONGEST_GAP = 2.0


class Clock:
    """Monotonic seconds, less the time in which the agent itself was not running.

    When a scheduler suspends a job and its agent for an hour, both wake up together. Counting that
    hour would make every collective look stuck and every worker look silent.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._last = monotonic()
        self._missed = 0.0

    def __call__(self) -> float:
        now = self._monotonic()
        if now - self._last > _LONGEST_GAP:
            self._missed += now - self._last
        self._last = now
        return now - self._missed


async def next_tick(interval: float) -> None:
    """Until the next multiple of it, so that all loops wake together. Waking is the costly part."""
    await asyncio.sleep(interval - time.monotonic() % interval)
