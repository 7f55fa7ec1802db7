"""What all kinds of Flight Recorder share. Each kind overrides what it does differently."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from rankwatch.agent.recorders.in_flight import Counts, GroupEntries, InFlightTracker, Ring
from rankwatch.agent.recorders.read_budget import ReadBudget
from rankwatch.agent.recorders.requests import Read, Request
from rankwatch.agent.recorders.ring_size import RingSize
from rankwatch.agent.recorders.timed_reads import TimedReads
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.options import DEFAULT_STUCK_AFTER
from rankwatch.records import tracks
from rankwatch.records.dump import Dump, Entry, Status
from rankwatch.records.replies import ProbeHeader

QUIET, RECHECK, STALLED = 2.0, 3.0, 5.0
_GROUPS_SETTLE_IN = 3.0


@dataclass(frozen=True)
class ReadPolicy:
    """``threshold`` is the least of the worker's groups. The rest are the job's options."""

    threshold: float = DEFAULT_STUCK_AFTER
    nccl_entries: str | None = None
    entry_reads: str | None = None
    script: tracks.Script = tracks.UNKNOWN_SCRIPT
    gpu_timing: bool | None = None


class Recorder:
    """One backend's recorder in one worker. A kind that we do not know is read as this."""

    has_status = True
    keeps_status = True
    """False where it has a status that nothing updates."""
    calls_device = False
    """Whether reading its entries queries the GPU, which can block."""
    probe_can_read = True

    def __init__(self, backend: str, now: float) -> None:
        self.backend = backend
        self.handler: str | None = None
        """The handler of torch's server that reads it without the GIL, if this torch has one."""
        self.policy = ReadPolicy()
        self.in_flight = InFlightTracker(backend, now)
        self.budget = ReadBudget(now)
        self.ring = RingSize()
        self.timed = TimedReads()
        self.issued: Mapping[str, int] = {}
        """By group, the collectives called, where that can be more than the status counts."""
        self._probe_on_time_at = -math.inf

    # Handlers

    def handler_names(self) -> Sequence[str]:
        return ["fr_trace_json"]

    def observe_handlers(self, handlers: Collection[str]) -> None:
        self.handler = next((name for name in self.handler_names() if name in handlers), None)

    def server_request(self, read: Read) -> Request | None:
        """None where torch's server cannot give that, or only together with far more."""
        if self.handler is None or read is Read.STATUS:
            return None
        return Request(
            self.backend,
            Read.EVERYTHING,
            self.handler,
            calls_device=self.calls_device,
            entries=self.ring.entries,
        )

    def trace_request(self) -> Request:
        """For as much of the trace as can be had without the GIL."""
        if request := self.server_request(Read.EVERYTHING) or self.server_request(Read.UNFINISHED):
            return request
        raise Unavailable(f"this torch cannot read {self.backend}'s trace without the GIL")

    def probe_request(self, *, frames: bool = False) -> Request:
        return Request(self.backend, Read.EVERYTHING, frames=frames, entries=self.ring.entries)

    # Numbering

    def counts(self, status: Status) -> Counts:
        """torch's numbers start at 1, and -1 means never."""
        enqueued = max(status.last_enqueued_collective, 0)
        completed = max(status.last_completed_collective, 0)
        return Counts(enqueued, completed, max(enqueued - completed, 0))

    def overwritten(self, first: Entry, completed: int, dump: Dump) -> int:
        """How many unfinished operations came before a group's first entry and left the ring."""
        if dump.entries[0].record_id == 0:
            return 0  # nothing has left the ring; a monitored barrier explains any gap
        return max(first.collective_seq_id + first.p2p_seq_id - 1 - completed, 0)

    def observe_status(self, dump: Dump, now: float, age: float | None = None) -> None:
        self.ring.note_status(dump)
        self.in_flight.observe_status(self._all_counts(dump), now, age)

    def observe_heartbeat(self, header: ProbeHeader, now: float) -> None:
        pass

    def unenqueued(self) -> str | None:
        """The group in which the latest collective was called but has not been enqueued."""
        return None

    def observe_entries(self, dump: Dump, request: Request, now: float, wall_ns: int) -> Ring:
        operations = list(tracks.operations(dump))
        counts, groups = self._by_group(dump, operations)
        is_complete = request.gives is Read.EVERYTHING
        ring = Ring(dump, operations, counts, groups, is_complete, request.frames)
        self.in_flight.observe_entries(ring, now, wall_ns)
        return ring

    def _all_counts(self, dump: Dump) -> dict[int, Counts]:
        return {pg_id: self.counts(status) for pg_id, status in dump.status.items()}

    def _by_group(
        self, dump: Dump, operations: Sequence[tracks.Operation]
    ) -> tuple[Mapping[int, Counts], Mapping[int, GroupEntries]]:
        counts, by_id, groups = self._all_counts(dump), defaultdict(list), {}
        for operation in operations:
            by_id[operation.entries[-1].pg_id].append(operation)
        for pg_id in by_id.keys() & counts.keys():
            own, lost = by_id[pg_id], 0
            unfinished = [found.entries[-1] for found in own if not found.is_finished]
            if len(unfinished) == len(own):
                lost = self.overwritten(unfinished[0], counts[pg_id].completed, dump)
            groups[pg_id] = GroupEntries(own[-1].entries[-1], unfinished, lost)
        return counts, groups

    # Read schedule

    @property
    def may_read_unasked(self) -> bool:
        return not (self.calls_device and self.policy.nccl_entries == "off")

    @property
    def stall_after(self) -> float:
        """When work that stands still is looked into. The culprit must be known before the page."""
        return min(STALLED, max(self.policy.threshold / 4, QUIET))

    @property
    def is_read_periodically(self) -> bool:
        """By default only where the whole ring can be read without the GIL and the GPU."""
        is_safe = not self.calls_device and self.server_request(Read.EVERYTHING) is not None
        choice = self.policy.entry_reads or "auto"
        return self.may_read_unasked and (choice == "on" or (choice == "auto" and is_safe))

    def timed_request(self) -> Request | None:
        """The read for ``--gpu-timing``. One that queries the GPU never holds the GIL."""
        is_wanted = self.policy.gpu_timing and self.backend.startswith(("nccl", "xccl"))
        if not (is_wanted and self.may_read_unasked) or self.policy.entry_reads == "off":
            return None
        by_probe = None if self.calls_device else self.probe_request()
        request = self.server_request(Read.EVERYTHING) or by_probe
        return request and replace(request, is_for_durations=True)

    def claim_timed_read(self, wall: float) -> float | None:
        """The seconds until that read, if it is nearly due. A quiet ring is left alone."""
        has_news = self.in_flight.changed_at >= self.timed.read_at
        return self.timed.claim(self.budget.cost(self.ring.entries), wall) if has_news else None

    def claim_periodic_read(self, now: float) -> bool:
        """Whether to read the whole ring for the figures by op. A quiet ring is left alone."""
        budget = self.budget
        has_news = self.in_flight.changed_at >= budget.ring_read_at or not self.has_status
        is_due = has_news and now - budget.ring_read_at >= budget.ring_period
        if is_due := is_due and self.is_read_periodically:
            budget.ring_read_at = now  # so that a read which fails is not repeated at once
        return is_due

    def next_read(self, now: float, *, probe_is_late: bool) -> Read | None:
        """What must be read now, for the count of what is in flight to be right."""
        tracker, budget = self.in_flight, self.budget
        if not probe_is_late:
            self._probe_on_time_at = now
        since_read, credit = now - budget.read_at, budget.left(now)
        if since_read < 1.0:
            return None
        # Groups that come and go may spend only half of the credit, so that the rest is left
        # for naming those that stay.
        has_settled = now - tracker.groups_changed_at >= _GROUPS_SETTLE_IN
        reserve = 0.0 if has_settled and tracker.has_unlinked_groups else 0.5
        if tracker.has_new_ids and not probe_is_late and credit > reserve:
            return Read.EVERYTHING
        if since_read < QUIET:
            return None
        # Read the entries even when the budget is spent, so that no alert rests on an estimate.
        seen, busy_since = tracker.seen_until(now), tracker.unverified_since(busy=True)
        # One group can stand still while a thread that we do not know of yet keeps another moving.
        unread = min(seen - min(tracker.changed_at, busy_since or math.inf), since_read)
        is_free = budget.is_cheap or unread >= self.policy.threshold / 2
        if_urgent = Read.UNFINISHED if is_free or unread >= STALLED or credit > 0 else None
        if_spare = Read.UNFINISHED if is_free or credit > 0.75 else None
        is_quiet = seen - tracker.changed_at >= QUIET
        if busy_since is not None and seen - busy_since >= QUIET:
            return if_urgent if is_quiet else if_spare
        if min(tracker.stalled_unread(now), since_read) >= self.stall_after:
            return Read.UNFINISHED
        if is_quiet and if_spare and tracker.unverified_since(busy=False) is not None:
            return if_spare
        # Nothing can be enqueued without the GIL, so one read after Python last ran is enough.
        confirmed_at = -math.inf if tracker.confirmed_at is None else tracker.confirmed_at
        ran_until = self._probe_on_time_at if tracker.status_interval else confirmed_at - 1.0
        if probe_is_late and if_urgent and budget.read_at < ran_until:
            return if_urgent
        is_unseen = tracker.has_pending and self._can_finish_unseen(probe_is_late)
        return if_spare if is_unseen and since_read >= RECHECK else None

    def _can_finish_unseen(self, probe_is_late: bool) -> bool:
        """Whether the status could miss the end of an operation. A late probe sends no status."""
        return probe_is_late
