"""TorchComms' recorder. It has no status, so it is polled for its unfinished entries instead.

The probe does not know of it: the agent finds it among torch's handlers, and its groups in its
dumps. Reading it does not query the GPU.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from rankwatch.agent.recorders.base import Recorder
from rankwatch.agent.recorders.in_flight import Counts, GroupEntries, Ring
from rankwatch.agent.recorders.requests import Read, Request
from rankwatch.records.dump import Dump
from rankwatch.records.tracks import Operation

BACKEND = "torchcomms"
HANDLERS = ("torchcomms_fr_trace_json", "torch_comms_fr_trace_json")
_POLL_EVERY = 2.0
_MAX_BETWEEN_FULL_READS = 60.0


class TorchCommsRecorder(Recorder):
    has_status = False
    probe_can_read = False

    def __init__(self, now: float) -> None:
        super().__init__(BACKEND, now)
        self._ids: dict[str, int] = {}
        self._finished: tuple[int, int] | None = None
        self._read_in_full_at = -math.inf

    def handler_names(self) -> Sequence[str]:
        return HANDLERS

    def server_request(self, read: Read) -> Request | None:
        if self.handler is None or read is Read.STATUS:
            return None
        parameters = {"onlyactive": "true"} if read is Read.UNFINISHED else {}
        return Request(self.backend, read, self.handler, parameters)

    def observe_entries(self, dump: Dump, request: Request, now: float, wall_ns: int) -> Ring:
        """An operation that starts and finishes between two polls shows only in a full read."""
        ring = super().observe_entries(dump, request, now, wall_ns)
        if ring.is_complete:
            done = [found.entries[-1] for found in ring.operations if found.is_finished]
            newest = max(done, key=lambda entry: entry.record_id, default=None)
            finished = len(done), newest.record_id if newest else -1
            if newest and finished != self._finished:  # we know only when it began
                self.in_flight.note_progress(now - max(wall_ns - newest.time_created_ns, 0) / 1e9)
            self._finished, self._read_in_full_at = finished, now
        return ring

    def _by_group(
        self, dump: Dump, operations: Sequence[Operation]
    ) -> tuple[Mapping[int, Counts], Mapping[int, GroupEntries]]:
        """Groups get ids of our own, and counts that never move."""
        by_id = defaultdict(list)
        for (*_, entry), is_finished in operations:
            # No real run has shown that it enforces its timeout, so no alert may rest on that.
            untimed = msgspec.structs.replace(entry, timeout_ms=None)
            by_id[self._ids.setdefault(entry.group, len(self._ids))].append((untimed, is_finished))
        groups = {
            pg_id: GroupEntries(own[-1][0], [entry for entry, is_done in own if not is_done], 0)
            for pg_id, own in by_id.items()
        }
        return dict.fromkeys(self._ids.values(), Counts()), groups

    def next_read(self, now: float, *, probe_is_late: bool) -> Read | None:
        often_enough = self.policy.threshold / 4
        if now - self.budget.read_at < min(_POLL_EVERY, often_enough):
            return None
        unseen = now - max(self._read_in_full_at, self.in_flight.progress_at)
        is_due = unseen >= min(often_enough, _MAX_BETWEEN_FULL_READS)
        return Read.EVERYTHING if is_due else Read.UNFINISHED
