"""When status does not show a rank's waiting, so that it must get no straggler score."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from rankwatch.agent.recorders.in_flight import InFlightTracker
from rankwatch.records.dump import Dump

_SENDS_MATTER_FOR = 90.0
_DISORDER_MATTERS_FOR = 150.0


class BlindSpots:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._until = -math.inf
        self._counts: Mapping[str, int] = {}
        self._skipped: dict[int, int] = {}

    def __bool__(self) -> bool:
        return self._clock() < self._until

    def observe_counts(self, counts: Mapping[str, int], ledger: InFlightTracker) -> None:
        """Where a group only sends and receives, older Gloo's count moves but not its status."""
        for name, count in counts.items():
            is_unrecorded = count > (ledger.enqueued(name) or 0) + 1 and not ledger.has_new_ids
            if count != self._counts.get(name, count) and is_unrecorded:
                self._note(_SENDS_MATTER_FOR)
        self._counts = counts

    def observe_entries(self, dump: Dump, *, is_older_gloo: bool) -> None:
        if is_older_gloo:  # between collectives, its sends and receives show as skipped numbers
            skipped = {e.pg_id: e.op_id - e.collective_seq_id for e in dump.entries}
            if any(count != self._skipped.get(pg_id, 0) for pg_id, count in skipped.items()):
                self._note(_SENDS_MATTER_FOR)
            self._skipped |= skipped
        # Operations that finished out of order leave a status that looks busy until the next.
        idle = {e.pg_id for e in dump.entries} - {
            e.pg_id for e in dump.entries if not e.is_finished
        }
        for status in (dump.status[pg_id] for pg_id in idle & dump.status.keys()):
            if status.last_enqueued_collective > status.last_completed_collective:
                self._note(_DISORDER_MATTERS_FOR)

    def _note(self, seconds: float) -> None:
        self._until = max(self._until, self._clock() + seconds)
