"""The recorder of the older NCCL backend, and of XCCL.

Reading its entries queries the GPU, which can block and can break a CUDA graph capture. Its status
mixes two numberings: one of collectives, and one of sends and receives.
"""

import math
from collections.abc import Sequence

from rankwatch.agent.recorders.base import QUIET, RECHECK, Recorder
from rankwatch.agent.recorders.in_flight import Counts
from rankwatch.agent.recorders.requests import Read, Request
from rankwatch.records.dump import Dump, Entry, Status
from rankwatch.records.replies import ProbeHeader

# A GPU's launch queue is about a thousand deep, so a wider gap comes from the two numberings.
_PLAUSIBLE_BACKLOG = 2000


class DeviceRecorder(Recorder):
    calls_device = True

    def __init__(self, backend: str, now: float) -> None:
        super().__init__(backend, now)
        self._called_last: list[str] = []

    def observe_heartbeat(self, header: ProbeHeader, now: float) -> None:
        numbers = header.sequence_numbers
        moved = [name for name, count in numbers.items() if count > self.issued.get(name, 0)]
        self.issued, self._called_last = numbers, moved or self._called_last

    def unenqueued(self) -> str | None:
        """A call is counted before NCCL makes or connects a communicator, and enqueued after."""
        tracker = self.in_flight
        if not self.keeps_status:
            return None
        # The status goes unread for much of a group's first call, so there an old one must do.
        known = (name for name in self._called_last if name in self.issued)
        names = (name for name in known if self.issued[name] == 1 or not tracker.unread_for)
        return next((n for n in names if self.issued[n] == (tracker.enqueued(n) or 0) + 1), None)

    def handler_names(self) -> Sequence[str]:
        return [f"dump_{self.backend}_trace_json"]

    def server_request(self, read: Read) -> Request | None:
        if self.handler and read is Read.STATUS:
            parameters = {"includecollectives": "false"}
            return Request(self.backend, read, self.handler, parameters, is_for_status=True)
        return super().server_request(read)

    def counts(self, status: Status) -> Counts:
        counts = super().counts(status)._replace(started=max(status.last_started_collective, 0))
        is_plausible = 0 <= counts.enqueued - counts.completed <= _PLAUSIBLE_BACKLOG
        return counts if is_plausible else counts._replace(backlog=1)

    def overwritten(self, first: Entry, completed: int, dump: Dump) -> int:
        return 0 if first.p2p_seq_id else super().overwritten(first, completed, dump)

    def next_read(self, now: float, *, probe_is_late: bool) -> Read | None:
        """A graph capture looks quiet, but has no unfinished work. So the entries are read only
        when unfinished work has stood still: once while the CPU runs on, and once after that."""
        tracker = self.in_flight
        status_age = math.inf if tracker.confirmed_at is None else now - tracker.confirmed_at
        has_stalled = (
            tracker.seen_until(now) - tracker.changed_at >= self.stall_after
            and self.budget.read_at < tracker.changed_at
            and tracker.unverified_since(busy=True) is not None
        )
        has_stalled |= self.stall_after <= tracker.stalled_unread(now) < now - self.budget.read_at
        if has_stalled and status_age <= RECHECK and self.may_read_unasked:
            return Read.UNFINISHED
        return Read.STATUS if probe_is_late and status_age >= QUIET else None
