"""When to read a status that has grown costly.

torch lists every group that was ever used, and all of their members, and holds the GIL meanwhile.
Such a status is read within a budget while the rank gets on, and each second once it is blocked.
So whatever could raise a page rests on a status as fresh as any other.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping

from rankwatch.agent.recorders.in_flight import InFlightTracker
from rankwatch.records.dump import Dump

# What a status costs the worker, in CPU seconds. A member takes about seven bytes.
_COST_PER_GROUP = 0.000004
_COST_PER_BYTE = 0.00000001
_COST_OF_ASKING = 0.001
_COSTLY = 0.001
_BUDGET = 0.001  # of a core

# A hang is dated from the read that follows it, so its page is late by one rest at most.
_LONGEST_REST = 30.0
_RESTS_PER_THRESHOLD = 10
_SHORTEST_WAIT = 0.75
_BLOCKED = 2.0
_SERVER_IS_LATE = 2.0


class StatusSchedule:
    """For all of a rank's recorders, since progress in one of them speaks for the rank."""

    def __init__(self, ledgers: Mapping[str, InFlightTracker]) -> None:
        self._ledgers = ledgers
        self._longest = _LONGEST_REST
        self._probe_read_at: dict[str, float] = {}

    @property
    def is_costly(self) -> bool:
        return any(ledger.rest for ledger in self._ledgers.values())

    def note_thresholds(self, thresholds: Iterable[float]) -> None:
        self._longest = min([_LONGEST_REST, *(t / _RESTS_PER_THRESHOLD for t in thresholds)])

    def note_read(self, ledger: InFlightTracker, dump: Dump, size: int, *, by_probe: bool) -> None:
        """Call once the ledger has seen the status. ``size`` is of all that torch wrote."""
        cost = len(dump.status) * _COST_PER_GROUP + size * _COST_PER_BYTE
        if cost < _COSTLY:
            ledger.status_cost = ledger.rest = 0.0
            return
        if by_probe:
            self._probe_read_at[ledger.backend] = ledger.confirmed_at or 0.0
        rest = (cost if by_probe else cost + _COST_OF_ASKING) / _BUDGET
        # Uneven, so that the reads cannot fall into step with training.
        ledger.status_cost, ledger.rest = cost, min(rest, self._longest) * random.uniform(0.8, 1)

    def is_due_by_server(self, ledger: InFlightTracker, now: float) -> bool:
        return bool(ledger.rest) and self._overdue(ledger, now) >= 0

    def is_due_by_probe(self, ledger: InFlightTracker, now: float, *, server_can: bool) -> bool:
        if not ledger.rest:
            return True
        # The server's one line can hang, in a read of a device's entries.
        if self._overdue(ledger, now) >= (_SERVER_IS_LATE if server_can else 0):
            return True
        # The probe must see a standstill once, to tell an agent that starts later how old it is.
        is_unseen = self._probe_read_at.get(ledger.backend, 0.0) < ledger.changed_at
        return is_unseen and ledger.seen(now) - ledger.changed_at >= self._longest

    def _overdue(self, ledger: InFlightTracker, now: float) -> float:
        ledgers = self._ledgers.values()
        is_still = min(one.without_progress(now) for one in ledgers) >= _BLOCKED
        is_blocked = is_still and any(one.looks_busy for one in ledgers)
        wait = 0.0 if is_blocked else min(ledger.rest, self._longest)
        return now - (ledger.confirmed_at or 0.0) - max(wait, _SHORTEST_WAIT)
