"""When a recorder's entries are worth reading without being asked."""

from __future__ import annotations

import math
import random
from enum import Enum, auto

from rankwatch.agent.recorders.in_flight import InFlightTracker

# What a read costs the worker, in CPU seconds: 60 ms for a full ring of 940 KB as JSON.
_COST_PER_READ = 0.0006
_COST_PER_ENTRY = 0.00003
_CHEAP = 0.002
_SAVINGS = 0.6
_INCOME = 0.0002  # of a core
_PERIODIC_BUDGET = 0.0004
_SHORTEST_PERIOD = 5.0

_QUIET = 2.0
_STALLED = _DEVICE_QUIET = 5.0
_RECHECK = _SETTLED = 3.0


class Read(Enum):
    STATUS = auto()
    """Counters alone, because the probe cannot run."""
    UNFINISHED = auto()
    """Enough to count what is in flight."""
    EVERYTHING = auto()
    """Finished entries too, to name a group."""


class ReadSchedule:
    """A budget that a busy job hardly touches, and that a blocked rank may overdraw."""

    def __init__(self, ledger: InFlightTracker, now: float) -> None:
        self._ledger = ledger
        self._credit = _SAVINGS
        self._read_at = self._probe_on_time_at = self._groups_changed_at = -math.inf
        self._credited_at = now
        self._is_cheap = False
        self._whole_read_at, self._whole_read_every = -math.inf, _SHORTEST_PERIOD

    def charge(self, read: Read, entries: int, now: float) -> None:
        """Call after every attempt, whether it worked or not."""
        cost = self._cost(entries)
        if read is Read.UNFINISHED:
            self._is_cheap = cost < _CHEAP
        if cost >= _CHEAP:
            self._credit -= cost
        if read is not Read.STATUS:
            self._read_at = now

    def note_groups_changed(self, now: float) -> None:
        self._groups_changed_at = now

    def note_whole_read(self, entries: int, now: float) -> None:
        cost = self._cost(entries)
        spread = random.uniform(0.9, 1.1)  # so that the agent does not hold all its rings at once
        self._whole_read_at = now
        self._whole_read_every = max(cost / _PERIODIC_BUDGET * spread, _SHORTEST_PERIOD)

    def whole_read_is_due(self, now: float) -> bool:
        """For the figures by op, which have a budget of their own. A quiet ring is left alone."""
        has_news = self._ledger.changed_at >= self._whole_read_at or self._ledger.kind == "polled"
        is_due = has_news and now - self._whole_read_at >= self._whole_read_every
        if is_due:
            self._whole_read_at = now  # also if it fails
        return is_due

    def due(
        self, now: float, *, threshold: float, probe_is_late: bool, device_reads: bool
    ) -> Read | None:
        self._credit = min(self._credit + (now - self._credited_at) * _INCOME, _SAVINGS)
        self._credit = max(self._credit, -_SAVINGS)
        self._credited_at = now
        if not probe_is_late:
            self._probe_on_time_at = now
        ledger, seen = self._ledger, self._ledger.seen(now)
        unconfirmed = math.inf if ledger.confirmed_at is None else now - ledger.confirmed_at
        if ledger.kind == "device":
            if device_reads and unconfirmed <= _RECHECK and self._has_stalled(seen):
                return Read.UNFINISHED
            return Read.STATUS if probe_is_late and unconfirmed >= _QUIET else None
        if now - self._read_at < 1.0:
            return None
        # Groups that come and go must leave something for naming those that stay.
        stays = now - self._groups_changed_at >= _SETTLED and ledger.has_unlinked_groups
        kept_back = 0.0 if stays else _SAVINGS / 2
        if ledger.has_new_ids and not probe_is_late and self._credit > kept_back:
            return Read.EVERYTHING
        if now - self._read_at < _QUIET:
            return None
        # However poor we are, the count is exact well before it can raise an alert.
        unread = min(seen - ledger.changed_at, now - self._read_at)
        overdue, stalled = unread >= threshold / 2, unread >= _STALLED
        urgent = self._is_cheap or overdue or stalled or self._credit > 0
        optional = self._is_cheap or overdue or self._credit > _SAVINGS * 0.75
        quiet = seen - ledger.changed_at >= _QUIET
        busy_since = ledger.unverified_since(busy=True)
        if busy_since is not None and seen - busy_since >= _QUIET:
            return Read.UNFINISHED if (urgent if quiet else optional) else None
        if quiet and optional and ledger.unverified_since(busy=False) is not None:
            return Read.UNFINISHED
        ran_until = self._probe_on_time_at if ledger.rest else now - unconfirmed - 1.0
        if probe_is_late and urgent and self._read_at < ran_until:
            return Read.UNFINISHED  # nothing can be enqueued without the GIL, so once is enough
        # A hooked receive finishes without a trace in the status; a late probe sends no status.
        # A costly hooked status comes with its unfinished entries.
        if ledger.has_pending and (not ledger.rest if ledger.kind == "hook" else probe_is_late):
            return Read.UNFINISHED if optional and now - self._read_at >= _RECHECK else None
        return None

    def _cost(self, entries: int) -> float:
        return _COST_PER_READ + self._ledger.status_cost + entries * _COST_PER_ENTRY

    def _has_stalled(self, seen: float) -> bool:
        """Reading a device's entries can block, and can break a CUDA graph capture.

        A capture looks quiet but has no unfinished work. So read only when unfinished work has
        stood still, and only once for that stall.
        """
        ledger = self._ledger
        return (
            seen - ledger.changed_at >= _DEVICE_QUIET
            and self._read_at < ledger.changed_at
            and ledger.unverified_since(busy=True) is not None
        )
