"""The time and the rate of a worker's steps."""

import time
from collections.abc import Sequence

# The agent hears of a step up to two heartbeats after it.
_DELAY = 2.0
_STOPPED_AFTER = 30.0


def time_and_rate(recent: Sequence[tuple[float, int]]) -> tuple[float, float] | None:
    """The mean time of the recent steps, and steps per second, which falls when they stop."""
    if len(recent) < 2:
        return None
    (first_at, first), (last_at, last) = recent[0], recent[-1]
    elapsed, steps = last_at - first_at, last - first
    if elapsed <= 0 or steps <= 0:
        return None
    overdue = max(time.monotonic() - last_at - elapsed / steps - _DELAY, 0)
    return elapsed / steps, 0.0 if overdue > _STOPPED_AFTER else steps / (elapsed + overdue)
