"""The older NCCL backend under TORCH_NCCL_BLOCKING_WAIT, which has no watchdog.

Its status never moves, so the groups' sequence numbers stand in for it. No entry is ever retired,
so each goes on pointing at a CUDA event that torch has reused or freed, and a read queries those.
"""

from rankwatch.agent.recorders.device import DeviceRecorder
from rankwatch.agent.recorders.in_flight import Counts, Ring
from rankwatch.agent.recorders.requests import Read, Request
from rankwatch.records.dump import Dump
from rankwatch.records.replies import ProbeHeader


class BlockingRecorder(DeviceRecorder):
    keeps_status = False

    @property
    def may_read_unasked(self) -> bool:
        return False

    def observe_status(self, dump: Dump, now: float, age: float | None = None) -> None:
        pass

    def observe_heartbeat(self, header: ProbeHeader, now: float) -> None:
        """Whether a collective has finished is not known, so each counts as done once called."""
        self.issued, names = header.sequence_numbers, self.in_flight.names()
        counts = {i: self.issued[name] for i, name in names.items() if name in self.issued}
        if counts:
            status = {pg_id: Counts(count, count) for pg_id, count in counts.items()}
            self.in_flight.observe_status(status, now, header.unchanged_for)

    def observe_entries(self, dump: Dump, request: Request, now: float, wall_ns: int) -> Ring:
        return Ring(dump, (), {}, {}, is_complete=False, has_frames=False)

    def next_read(self, now: float, *, probe_is_late: bool) -> Read | None:
        return None
