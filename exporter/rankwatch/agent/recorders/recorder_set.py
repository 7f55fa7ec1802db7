"""All of one worker's recorders. It is given replies, and sends no request itself."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import msgspec

from rankwatch.agent.recorders import torchcomms
from rankwatch.agent.recorders.activity import Activity, combine
from rankwatch.agent.recorders.base import ReadPolicy, Recorder
from rankwatch.agent.recorders.blocking import BlockingRecorder
from rankwatch.agent.recorders.device import DeviceRecorder
from rankwatch.agent.recorders.gloo import GlooRecorder
from rankwatch.agent.recorders.hook import HookRecorder
from rankwatch.agent.recorders.op_totals import OpTotals
from rankwatch.agent.recorders.requests import Heartbeat, Read, Request
from rankwatch.agent.recorders.status_schedule import StatusSchedule
from rankwatch.agent.recorders.threads import ThreadUse
from rankwatch.records import journal
from rankwatch.records.dump import Config, Dump
from rankwatch.records.replies import ProbeHeader
from rankwatch.records.snapshot import Unseen

KINDS: dict[str, type[Recorder]] = {
    "device": DeviceRecorder,
    "gloo": GlooRecorder,
    "hook": HookRecorder,
}
"""By the name that the probe writes into its journal."""
_HEARTBEAT_IS_LATE = 2.0


class RecorderSet:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.by_backend: dict[str, Recorder] = {}
        self.groups: dict[str, journal.Group] = {}
        """The live groups of the journal, and those of TorchComms."""
        self.threads = ThreadUse()
        self.op_totals = OpTotals()
        self.busy_seconds: dict[str, float] = {}
        """By group, the time with something in flight, going by the status at each heartbeat."""
        self.status_schedule = StatusSchedule(self.by_backend)
        self._clock = clock
        self._policy = ReadPolicy()
        self._handlers: Collection[str] = ()
        self._journal_groups: Mapping[str, journal.Group] = {}
        self._renewed_since: Mapping[str, int] = {}
        self._comms_groups: dict[str, Config] = {}
        self._header, self._heard_at = ProbeHeader({}), clock()

    def __iter__(self) -> Iterator[Recorder]:
        return iter(list(self.by_backend.values()))

    # What it is told

    def observe_journal(
        self,
        switched_on: Iterable[journal.RecorderInfo],
        groups: Mapping[str, journal.Group],
        renewed_since: Mapping[str, int],
        policy: ReadPolicy,
    ) -> None:
        self._journal_groups, self._renewed_since, self._policy = groups, renewed_since, policy
        for found in switched_on:
            if found.backend not in self.by_backend:
                kind = BlockingRecorder if found.is_blocking else KINDS.get(found.kind, Recorder)
                self._add(recorder := kind(found.backend, self._clock()))
                recorder.ring.capacity = found.size
        timeouts = (group.timeout / 2 for group in groups.values() if group.timeout)
        self.status_schedule.note_thresholds([policy.threshold, *timeouts])
        self._update_groups()

    def observe_handlers(self, handlers: Collection[str]) -> None:
        self._handlers = handlers
        for recorder in self:
            recorder.observe_handlers(handlers)
        has_comms = any(name in handlers for name in torchcomms.HANDLERS)
        if has_comms and torchcomms.BACKEND not in self.by_backend:
            self._add(torchcomms.TorchCommsRecorder(self._clock()))

    def observe_heartbeat(self, heartbeat: Heartbeat) -> None:
        header = heartbeat.header
        for recorder in self:
            if header.replays > self._header.replays:
                recorder.in_flight.note_progress(self._clock() - header.unchanged_for)
            if recorder.backend in header.skipped and recorder.keeps_status:
                self.status_schedule.note_skip(recorder)
            elif (dump := heartbeat.statuses.get(recorder.backend)) and recorder.keeps_status:
                recorder.observe_status(dump, self._clock(), header.unchanged_for)
                size = header.status_sizes.get(recorder.backend, 0)
                self.status_schedule.note_read(recorder, dump, size, by_probe=True)
            recorder.observe_heartbeat(header, self._clock())
        self._header = header
        self._count_busy_time()

    def observe_reply(self, request: Request, dump: Dump) -> None:
        recorder, now = self.by_backend[request.backend], self._clock()
        if request.backend == torchcomms.BACKEND and dump.config.keys() - self._comms_groups.keys():
            self._comms_groups |= dump.config
            self._update_groups()
        if request.gives is Read.STATUS:
            recorder.observe_status(dump, now)
        else:
            recorder.ring.note_read(dump)
            ring = recorder.observe_entries(dump, request, now, time.time_ns())
            self.threads.observe(dump.entries, self._policy.script.thread, self.groups)
            for one in self:
                one.in_flight.set_background(self.threads.background_groups())
            if request.is_for_durations:
                recorder.timed.observe(dump, now)
            if request.is_for_durations or (ring.is_complete and recorder.is_read_periodically):
                self.op_totals.observe(recorder.backend, dump, ring.operations)
                recorder.budget.note_ring_read(len(dump.entries), now)
        if request.is_for_status and recorder.in_flight.status_interval:
            self.status_schedule.note_read(recorder, dump, len(dump.source), by_probe=False)

    # What it is asked

    def heartbeat_words(self) -> list[str]:
        """These tell the probe to leave out a status that is not due."""
        words = ["costly"] if any(one.in_flight.status_interval for one in self) else []
        if all(self.status_schedule.may_skip(one, self._clock()) for one in self._on_gpu()):
            words.append("if-still")
        is_due = self.status_schedule.is_due_by_probe
        return words + [f"without:{one.backend}" for one in self if not is_due(one, self._clock())]

    def of_group(self, group: journal.Group) -> list[Recorder]:
        return [self.by_backend[b.name] for b in group.backends if b.name in self.by_backend]

    def activity(self, group: journal.Group, now: float) -> Activity | None:
        parts = {}
        for recorder in self.of_group(group):
            found = recorder.in_flight.activity(group.name, now, self.progress_at)
            if found and not (recorder.has_status and recorder.keeps_status):
                found = msgspec.structs.replace(found, completed=None)
            parts[recorder.backend] = found
        return combine(parts)

    @property
    def progress_at(self) -> float:
        return max([one.in_flight.progress_at for one in self.by_backend.values()])

    def without_progress(self, now: float) -> float | None:
        still = [one.in_flight.without_progress(now) for one in self.by_backend.values()]
        return min(still) if still else None

    @property
    def uses_gpu(self) -> bool:
        return bool(self._on_gpu())

    @property
    def sequence_numbers(self) -> Mapping[str, int]:
        return self._header.sequence_numbers

    @property
    def unseen(self) -> Unseen | None:
        if not all(recorder.keeps_status for recorder in self):
            return Unseen.BLOCKING_WAIT
        if self.uses_gpu and self._header.replays:
            return Unseen.GRAPHS
        return Unseen.DIRECT_CALLS if self._header.calls_nccl_directly else None

    def unenqueued(self) -> str | None:
        """A capture also counts collectives that it does not enqueue."""
        found = filter(None, (recorder.unenqueued() for recorder in self))
        return None if self._header.replays else next(found, None)

    @property
    def is_unreadable(self) -> bool:
        """Under blocking wait, in a rank whose sequence numbers cannot be had either."""
        is_blocking = self.unseen is Unseen.BLOCKING_WAIT and bool(self.groups)
        return is_blocking and not self.sequence_numbers

    @property
    def needs_gil(self) -> bool:
        return any(recorder.handler is None for recorder in self)

    def _on_gpu(self) -> list[Recorder]:
        return [recorder for recorder in self if recorder.backend.startswith(("nccl", "xccl"))]

    def _add(self, recorder: Recorder) -> None:
        self.by_backend[recorder.backend], recorder.policy = recorder, self._policy
        recorder.observe_handlers(self._handlers)

    def _update_groups(self) -> None:
        """A TorchComms group with the name of a process group is a second backend of that."""
        self.groups, comms = dict(self._journal_groups), journal.Backend(torchcomms.BACKEND)
        for index, (name, config) in enumerate(self._comms_groups.items(), 1):
            group = self.groups.get(name) or journal.Group(
                -index, name, config.spans, (), config.desc
            )
            self.groups[name] = msgspec.structs.replace(group, backends=(*group.backends, comms))
        for recorder in self:
            recorder.policy, recorder.in_flight.script = self._policy, self._policy.script
            recorder.in_flight.observe_groups(self.groups, self._renewed_since, self._clock())

    def _count_busy_time(self) -> None:
        """A rank that keeps calling collectives on its GPU counts as having none in flight."""
        elapsed, self._heard_at = self._clock() - self._heard_at, self._clock()
        counted = [one for one in self if one.has_status and one.keeps_status]
        read = [one.in_flight for one in counted if one.backend not in self._header.skipped]
        busy = {name for tracker in read for name in tracker.busy_groups()}
        step, before = min(elapsed, _HEARTBEAT_IS_LATE), self.busy_seconds
        names = (name for one in counted for name in one.in_flight.names().values())
        self.busy_seconds = {name: before.get(name, 0.0) + step * (name in busy) for name in names}
