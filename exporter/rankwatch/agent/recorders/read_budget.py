"""How much of a worker's CPU time the agent may spend on reading entries without being asked."""

import math
import random

from rankwatch.agent.recorders.requests import Read

# What a read costs the worker, in CPU seconds: 60 ms for a full ring of 940 KB as JSON.
_COST_PER_READ = 0.0006
_COST_PER_ENTRY = 0.00003
_CHEAP = 0.002
_MAX_CREDIT = 0.6
# Shares of a core. The periodic reads of the whole ring have a budget of their own.
_INCOME, _PERIODIC_INCOME = 0.0002, 0.0004
_MIN_PERIOD = 5.0


class ReadBudget:
    """A job that makes progress needs few reads. Those of a blocked rank may exceed the budget."""

    def __init__(self, now: float) -> None:
        self.read_at = self.ring_read_at = -math.inf
        self.ring_period = _MIN_PERIOD
        self.is_cheap = False
        """Whether the latest read of unfinished entries cost too little to count."""
        self.status_cost = 0.0
        """Every read includes the status, so a large one adds to its cost."""
        self._credit, self._credited_at = _MAX_CREDIT, now

    def left(self, now: float) -> float:
        """The credit as a share of its maximum, from -1 to 1."""
        earned = (now - self._credited_at) * _INCOME
        return min(self._credit + earned, _MAX_CREDIT) / _MAX_CREDIT

    def charge(self, read: Read, entries: int, now: float) -> None:
        """Call after every attempt, whether it worked or not."""
        cost = self.cost(entries)
        if read is Read.UNFINISHED:
            self.is_cheap = cost < _CHEAP
        if cost >= _CHEAP:
            self._credit = max(self.left(now) * _MAX_CREDIT - cost, -_MAX_CREDIT)
            self._credited_at = now
        if read is not Read.STATUS:
            self.read_at = now

    def note_ring_read(self, entries: int, now: float) -> None:
        spread = random.uniform(0.9, 1.1)  # so that the agent does not hold all its rings at once
        self.ring_read_at = now
        self.ring_period = max(self.cost(entries) / _PERIODIC_INCOME * spread, _MIN_PERIOD)

    def cost(self, entries: int) -> float:
        return _COST_PER_READ + self.status_cost + entries * _COST_PER_ENTRY
