"""When Python's garbage collector has run lately."""

import collections
import functools
import gc
import time

_starts: collections.deque[float] = collections.deque(maxlen=64)
_stops: collections.deque[float] = collections.deque(maxlen=64)


def _stamping(times: collections.deque[float]) -> property:
    """A property that appends the time whenever it is read."""
    return property(functools.partial(next, map(times.append, iter(time.monotonic, None))))


class _Phases:
    start, stop = _stamping(_starts), _stamping(_stops)


# The collector calls this with "start" or "stop". It is made of built-ins alone, because signal
# handlers would run inside a Python function, and the collector would swallow what they raise.
_callback = functools.partial(getattr, _Phases())


def watch() -> None:
    if _callback not in gc.callbacks:
        gc.callbacks.append(_callback)


def since(instant: float) -> list[tuple[float, float]]:
    """The start and the end of each collection that has ended after that instant."""
    if not _stops or _stops[-1] < instant:
        return []
    stops = list(_stops)
    starts = [start for start in list(_starts) if start <= stops[-1]]
    pairs = zip(reversed(starts), reversed(stops), strict=False)
    return [(start, stop) for start, stop in pairs if stop >= instant]
