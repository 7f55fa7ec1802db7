"""TorchComms' recorder, which has no status: it is polled for its unfinished entries instead.

Its groups are not in torch.distributed's registry, so they come from its dumps. Reading it makes
no call to the device.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import msgspec

from rankwatch.agent.recorders.activity import Activity
from rankwatch.agent.recorders.in_flight import InFlightTracker
from rankwatch.agent.recorders.read_schedule import Read, ReadSchedule
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.records import journal
from rankwatch.records.dump import Dump

BACKEND = "torchcomms"
KIND = "polled"
TRACE_HANDLERS = ("torchcomms_fr_trace_json", "torch_comms_fr_trace_json")

_POLL = 2.0
_LONGEST_BETWEEN_FULL_READS = 60.0
_UNSEEN_AGEING = 4.0


class PolledLedger(InFlightTracker):
    """Operations that start and finish between two polls show only in a full read."""

    def __init__(self, now: float) -> None:
        super().__init__(BACKEND, KIND, now)
        self.read_in_full_at = -math.inf
        self._pending: dict[int, tuple[str, float]] = {}
        self._finished: tuple[int, int] | None = None

    def observe_groups(self, groups: Mapping[str, journal.Group], reused: frozenset[str]) -> None:
        pass

    def observe_entries(self, dump: Dump, now: float, wall_ns: int, *, complete: bool) -> None:
        pending = {
            e.record_id: self._pending.get(
                e.record_id, (e.group, now - max(wall_ns - e.time_created_ns, 0) / 1e9)
            )
            for e in dump.entries
            if not e.retired
        }
        has_moved = bool(self._pending.keys() - pending.keys())
        if complete:
            done = [entry for entry in dump.entries if entry.retired]
            finished = len(done), max((entry.record_id for entry in done), default=-1)
            if done and finished != self._finished:  # no later than now, no earlier than it began
                began = now - max(wall_ns - done[-1].time_created_ns, 0) / 1e9
                self.progress_at = max(self.progress_at, began)
            self._finished, self.read_in_full_at = finished, now
        if has_moved:
            self.progress_at = now
        if pending.keys() != self._pending.keys():
            self.changed_at = now
        self._pending, self.confirmed_at = pending, now

    def activity(self, name: str, now: float, progress_at: float) -> Activity | None:
        if self.confirmed_at is None:
            return None
        starts = [started for group, started in self._pending.values() if group == name]
        seen = min(now, self.confirmed_at + _UNSEEN_AGEING)
        return Activity(len(starts), None, seen - min(starts, default=seen))

    def is_exact(self, name: str) -> bool:
        return self.confirmed_at is not None


class PolledPacing(ReadSchedule):
    def __init__(self, ledger: PolledLedger, now: float) -> None:
        super().__init__(ledger, now)
        self._polled = ledger

    def due(
        self, now: float, *, threshold: float, probe_is_late: bool, device_reads: bool
    ) -> Read | None:
        if now - self._read_at < min(_POLL, threshold / 4):
            return None
        unseen = now - max(self._polled.read_in_full_at, self._polled.progress_at)
        is_due = unseen >= min(threshold / 4, _LONGEST_BETWEEN_FULL_READS)
        return Read.EVERYTHING if is_due else Read.UNFINISHED


def new_groups(dump: Dump, profile: WorkerInfo) -> Iterator[journal.Group]:
    """One that shares its name with a process group becomes a second backend of that."""
    ours = journal.Backend(BACKEND)
    for name, config in dump.config.items():
        known = profile.groups.get(name)
        if known is None:
            yield journal.Group(-1 - len(profile.groups), name, config.spans, (ours,), config.desc)
        elif ours not in known.backends:
            yield msgspec.structs.replace(known, backends=(*known.backends, ours))
