"""Sampling the recorders' status, to learn how much of its time a rank waits.

The intervals are random, so that samples cannot fall into step with training. The agent parses
them.
"""

import math
import random
import time
from collections.abc import Callable

NOTHING_IN_FLIGHT = b'{"pg_status":{}}'

_RATE = 12.0
# The share of a core for the whole probe thread. Waking costs more than sampling, except in a large
# job, whose status lists every group's members. If a read takes over 1 ms, the agent stops
# sampling.
_CPU_BUDGET = 0.0012
# On a slow host, waking alone uses up that budget. Fewer samples than this would give no score.
_MIN_RATE, _CHEAP_READ = 3.0, 0.0004
_CLOSELY_FACTOR = 4
_MAX_SAMPLES = 256
# Python hands the GIL over within 5 ms, unless a C call is holding it.
_MAX_GIL_WAIT = 0.03


class StatusSampler:
    def __init__(self, read: Callable[[], dict[str, bytes]]) -> None:
        self.closely = False
        """Set while the agent suspects that this rank is slow, and wants more samples."""
        self._read = read
        self._random = random.Random()  # the script's own sequence must not change
        self._interval = 1 / _RATE
        self._cost, self._cpu = _CPU_BUDGET / _RATE, 0.0
        self._due_at = time.monotonic()
        self._samples: list[dict[str, bytes]] = []
        self._held_up = 0.0

    def sample_if_due(self) -> float:
        """Returns the seconds until the next sample is due."""
        now = time.monotonic()
        if now < self._due_at:
            return self._due_at - now
        began = time.thread_time()
        found = self._read()
        longest = 1 / _MIN_RATE if time.thread_time() - began < _CHEAP_READ else math.inf
        if found and len(self._samples) < _MAX_SAMPLES:
            self._samples.append({name: without_members(data) for name, data in found.items()})
            if now - self._due_at > _MAX_GIL_WAIT:
                self._held_up += (now - self._due_at) / self._interval
        used, self._cpu = time.thread_time() - self._cpu, time.thread_time()
        # The cost is capped, since a trace that was read in between says nothing about samples.
        self._cost += (min(used, 4 * self._cost) - self._cost) / 16
        usual = min(max(1 / _RATE, self._cost / _CPU_BUDGET), longest) if found else 1.0
        self._interval = usual / _CLOSELY_FACTOR if self.closely else usual
        wait = self._interval * self._random.uniform(0.25, 1.75)
        self._due_at = time.monotonic() + wait
        return wait

    def drain(self) -> tuple[float, dict[str, bytes]]:
        """How many samples a held GIL prevented, and each recorder's samples, one to a line."""
        samples, held_up, self._samples, self._held_up = self._samples, self._held_up, [], 0.0
        names = samples[0] if samples else ()
        return held_up, {name: b"\n".join(one.get(name, b"") for one in samples) for name in names}


def without_members(status: bytes) -> bytes:
    start = status.rfind(b'"pg_status":')
    return b"{" + status[start:] if start > 0 else b""
