"""The recorder that each backend has from torch 2.15 on, which a hook on the group fills.

It counts from 0, and torch's server lists only its unfinished entries.
"""

from rankwatch.agent.recorders.base import Recorder
from rankwatch.agent.recorders.in_flight import Counts
from rankwatch.agent.recorders.requests import Read, Request
from rankwatch.records.dump import Dump, Entry, Status


class HookRecorder(Recorder):
    def server_request(self, read: Read) -> Request | None:
        if self.handler is None or read is Read.EVERYTHING:
            return None
        query, for_status = {"backend": self.backend}, read is Read.STATUS
        return Request(self.backend, Read.UNFINISHED, self.handler, query, is_for_status=for_status)

    def counts(self, status: Status) -> Counts:
        enqueued, completed = status.last_enqueued_collective, status.last_completed_collective
        return Counts(enqueued + 1, completed + 1, max(enqueued - completed, 0))

    def overwritten(self, first: Entry, completed: int, dump: Dump) -> int:
        return max(first.collective_seq_id + first.p2p_seq_id - 1 - completed, 0)

    def _can_finish_unseen(self, probe_is_late: bool) -> bool:
        """A receive finishes without moving the status. But a large status is read through the
        server, whose reply includes the unfinished entries."""
        return not self.in_flight.status_interval
