"""Gloo's own recorder, before torch 2.15.

Sends and receives advance its numbers, but leave no entry and are never reported as completed.
torch's server gives its status only together with the whole ring.
"""

from collections.abc import Mapping

from rankwatch.agent.recorders.base import Recorder
from rankwatch.records.dump import Dump, Entry
from rankwatch.records.replies import ProbeHeader


class GlooRecorder(Recorder):
    def __init__(self, backend: str, now: float) -> None:
        super().__init__(backend, now)
        self._issued: Mapping[str, int] = {}

    def overwritten(self, first: Entry, completed: int, dump: Dump) -> int:
        number, oldest = first.collective_seq_id + first.p2p_seq_id, dump.entries[0].record_id
        if first.op_id <= number:
            return super().overwritten(first, completed, dump)
        # Sends and receives explain a gap better, unless the ring was cut right at this entry.
        if oldest == 0 or first.record_id != oldest:
            return 0
        return max(min(first.op_id - 1 - completed, number - 1), 0)

    def observe_heartbeat(self, header: ProbeHeader, now: float) -> None:
        """In a group that only sends and receives, Gloo's own count moves but not the status."""
        for name, count in header.gloo_counts.items():
            is_unrecorded = count > (self.in_flight.enqueued(name) or 0) + 1
            has_moved = count != self._issued.get(name, count)
            if has_moved and is_unrecorded and not self.in_flight.has_new_ids:
                self.in_flight.note_progress(now)
        self._issued = header.gloo_counts or self._issued
