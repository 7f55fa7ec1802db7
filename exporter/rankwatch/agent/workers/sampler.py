"""Reading one worker in the background, so that a scrape never has to."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent import logs, memory
from rankwatch.agent.performance.meters import Meters
from rankwatch.agent.recorders import torchcomms
from rankwatch.agent.recorders.in_flight import InFlightTracker
from rankwatch.agent.recorders.read_schedule import Read, ReadSchedule
from rankwatch.agent.recorders.status_schedule import StatusSchedule
from rankwatch.agent.scheduling import next_tick
from rankwatch.agent.transport.channels import ProbeChannel, ServerChannel, Unavailable
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.agent.workers.view import Reading
from rankwatch.records import RecordError, replies
from rankwatch.records.dump import Dump, read_dump
from rankwatch.records.journal import Group, RecorderInfo
from rankwatch.records.snapshot import Track
from rankwatch.records.tracks import Recording, reduce

COLLECTIVES = "collectives"
WAIT_COUNTERS = "wait_counters"
BACKEND_HEALTH = "backend_health"
TORCHCOMMS_HEALTH = "torchcomms_health"

_HANDLERS = {
    WAIT_COUNTERS: "wait_counter_values",
    BACKEND_HEALTH: "c10d_health_check",
    TORCHCOMMS_HEALTH: "torchcomms_health_check",
}
# Each request to the C++ server costs the worker about as much as the heartbeat does.
_INTERVALS = {WAIT_COUNTERS: 2.0, BACKEND_HEALTH: 4.0, TORCHCOMMS_HEALTH: 4.0}
# torch never forgets a wait counter, and reads them all each time. More are read less often.
_USUAL_COUNTERS = 200
# A library that is imported later adds its handlers.
_LIST_HANDLERS_EVERY = 15.0
_HEARTBEAT = 1.0
_TICK = 0.5
_LATE = 1.0


@dataclass(frozen=True)
class Kept:
    """The latest entries of one recorder, reduced. The dump itself is too large to keep."""

    recording: Recording
    groups: Mapping[str, Group]
    mark: object
    """Equal for two dumps that show the same work in flight."""
    has_frames: bool

    def track(self, group: Group) -> Track:
        is_same = self.groups.get(group.name) == group
        return self.recording.tracks.get(group.name, Track()) if is_same else Track()


class Sampler:
    def __init__(
        self,
        directory: Path,
        profile: WorkerInfo,
        clock: Callable[[], float],
        catch_up: Callable[[], None],
    ) -> None:
        self.probe = ProbeChannel(directory, clock)
        self.server = ServerChannel(directory, clock)
        self.handlers: frozenset[str] | None = None
        self.ledgers: dict[str, InFlightTracker] = {}
        self.kept: dict[str, Kept] = {}
        self.meters = Meters(clock)
        self.wait_counters: dict[str, replies.WaitCounter] = {}
        self.sources: tuple[str, ...] = ()
        self._health: dict[str, replies.BackendHealth] = {}
        self._listed_at = -math.inf
        self.reading_device = False
        self.dump_file_in_use = asyncio.Lock()
        self._readings: dict[str, Reading] = {}
        self._profile = profile
        self._threshold = profile.stuck_after()
        self._clock = clock
        self._catch_up = catch_up
        self._pacing: dict[str, ReadSchedule] = {}
        self._status_pacing = StatusSchedule(self.ledgers)
        self._next_read = dict.fromkeys(_HANDLERS, 0.0)
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        # Three loops, so that a line which blocks holds up only its own reads.
        steps = [(self._beat, _HEARTBEAT), (self._poll_server, _TICK), (self._poll_entries, _TICK)]
        self._tasks = [asyncio.create_task(self._repeat(*step)) for step in steps]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self.probe.close(), self.server.close())

    @property
    def probe_is_late(self) -> bool:
        return self.probe.silence() > _LATE

    def without_progress(self, now: float) -> float | None:
        return min((ledger.without_progress(now) for ledger in self.ledgers.values()), default=None)

    def groups_changed(self) -> None:
        profile, now = self._profile, self._clock()
        for backend, recorder in profile.recorders.items():
            if recorder.on and recorder.kind != "none" and backend not in self.ledgers:
                self.ledgers[backend] = InFlightTracker(backend, recorder.kind, now)
                self._pacing[backend] = ReadSchedule(self.ledgers[backend], now)
        thresholds = map(profile.stuck_after, profile.groups.values())
        self._threshold = min(thresholds, default=profile.stuck_after())
        reused = frozenset(profile.renewed_since())
        timeouts = (group.timeout / 2 for group in profile.groups.values() if group.timeout)
        self._status_pacing.note_thresholds([self._threshold, *timeouts])
        for backend, ledger in self.ledgers.items():
            ledger.observe_groups(profile.groups, reused)
            self._pacing[backend].note_groups_changed(now)

    def readings(self) -> dict[str, Reading]:
        """A source is left out until we know whether this torch has it."""
        readings = dict(self._readings)
        silent = self.server.silence() > _INTERVALS[WAIT_COUNTERS]
        for source, handler in _HANDLERS.items():
            if self.handlers is not None and (
                source != TORCHCOMMS_HEALTH or handler in self.handlers
            ):
                reading = readings.get(source, Reading(handler in self.handlers))
                readings[source] = (
                    Reading(success=False) if silent and reading.supported else reading
                )
        kinds = {recorder.kind for recorder in self._profile.recorders.values()}
        if not kinds:
            readings.pop(COLLECTIVES, None)
        elif not self.ledgers:
            supported = kinds != {"none"}  # and so switched off
            readings[COLLECTIVES] = Reading(supported, False if supported else None)
        elif self.probe.silence() > _INTERVALS[WAIT_COUNTERS] and (
            silent or not all(map(self.server_handler, self.ledgers.values()))
        ):
            readings[COLLECTIVES] = Reading(success=False)
        return readings

    def unhealthy_backends(self) -> list[str]:
        found: list[str] = []
        for source, health in self._health.items():
            if not health.healthy:
                unnamed = torchcomms.BACKEND if source == TORCHCOMMS_HEALTH else "a backend"
                found += health.unhealthy_backends or [unnamed]
        return found

    def server_handler(self, ledger: InFlightTracker) -> str | None:
        """The handler that reads a recorder without the GIL, where this torch has one."""
        if ledger.kind == torchcomms.KIND:
            return self._torchcomms_handler()
        name = f"dump_{ledger.backend}_trace_json" if ledger.kind == "device" else "fr_trace_json"
        return name if name in (self.handlers or ()) else None

    def _status_handler(self, ledger: InFlightTracker) -> str | None:
        """Older Gloo's gives its status only together with its whole ring."""
        return None if ledger.kind == "gloo" else self.server_handler(ledger)

    def _torchcomms_handler(self) -> str | None:
        return next(
            (name for name in torchcomms.TRACE_HANDLERS if name in (self.handlers or ())), None
        )

    async def read_wait_counters(self) -> dict[str, replies.WaitCounter]:
        with self._measured(WAIT_COUNTERS):
            counters = replies.read_wait_counters(await self.server.call(_HANDLERS[WAIT_COUNTERS]))
        changed = {k: v for k, v in counters.items() if self.wait_counters.get(k) != v}
        still = {k: v for k, v in self.wait_counters.items() if k not in changed}
        self.wait_counters = {**still, **changed}
        return counters

    async def read_through_server(
        self, ledger: InFlightTracker, *, only_active: bool = False
    ) -> Dump:
        """Entries without frames. A hooked recorder gives only the unfinished ones this way."""
        handler = self.server_handler(ledger)
        if handler is None:
            raise Unavailable(f"this torch cannot read {ledger.backend}'s trace without the GIL")
        # Older torch ignores `backend`, but there Gloo is the only recorder behind this handler.
        parameters = {"backend": ledger.backend} if ledger.kind == "hook" else {}
        parameters |= {"onlyactive": "true"} if only_active else {}
        self.reading_device = ledger.kind == "device"
        try:
            dump = await memory.in_turn(read_dump, await self.server.call(handler, **parameters))
        finally:
            self.reading_device = False
        self._observe(
            ledger, dump, complete=ledger.kind != "hook" and not only_active, frames=False
        )
        return dump

    async def read_through_probe(self, ledger: InFlightTracker, *, frames: bool) -> Dump:
        _, parts = await self.probe.ask(f"{'frames' if frames else 'entries'} {ledger.backend}")
        dump = await memory.in_turn(read_dump, parts.get(ledger.backend, b""))
        self._observe(ledger, dump, complete=True, frames=frames)
        return dump

    def _observe(
        self, ledger: InFlightTracker, dump: Dump, *, complete: bool, frames: bool
    ) -> None:
        self._catch_up()
        if ledger.kind == torchcomms.KIND:
            for group in torchcomms.new_groups(dump, self._profile):
                self._profile.apply(group)
        if complete and ledger.backend == "gloo":
            self.meters.blind_spots.observe_entries(dump, is_older_gloo=ledger.kind == "gloo")
        if complete and self._is_read_periodically(ledger):
            self.meters.traffic.observe(ledger.backend, dump)
            self._pacing[ledger.backend].note_whole_read(len(dump.entries), self._clock())
        mark = dump.status, [entry.record_id for entry in dump.entries if not entry.is_finished]
        kept = self.kept.get(ledger.backend)
        if (
            kept is None
            or kept.groups != self._profile.groups
            or kept.mark != mark
            or frames
            or (complete and not kept.has_frames)
        ):
            recording = reduce(dump, self._profile.renewed_since())
            self.kept[ledger.backend] = Kept(recording, dict(self._profile.groups), mark, frames)
        ledger.observe_entries(dump, self._clock(), time.time_ns(), complete=complete)

    def _is_read_periodically(self, ledger: InFlightTracker) -> bool:
        """By default only where the whole ring can be read without the GIL and the device."""
        choice = self._profile.settings.entry_reads or "auto"
        if ledger.kind == "device" and self._profile.settings.nccl_entries == "off":
            return False
        is_free = (
            ledger.kind in ("gloo", torchcomms.KIND) and self.server_handler(ledger) is not None
        )
        return choice == "on" or (choice == "auto" and is_free)

    async def _repeat(self, step: Callable[[], Awaitable[None]], interval: float) -> None:
        while self._profile.farewell is None:
            try:
                await step()
            except Unavailable:
                self._catch_up()  # it may have ended; if not, the readings and its state show why
            except Exception as error:
                logs.warn_once(f"a read failed: {error!r}", self._profile.run, self._profile.rank)
            await next_tick(interval)

    async def _beat(self) -> None:
        pacing = self._status_pacing
        words = ["closely"] * self.meters.needs_more_samples + ["costly"] * pacing.is_costly
        for backend, known in self.ledgers.items():
            server_can = self._status_handler(known) is not None
            if not pacing.is_due_by_probe(known, self._clock(), server_can=server_can):
                words.append(f"without:{backend}")
        with self._measured(COLLECTIVES):
            header, parts = await self.probe.ask(" ".join(["status", *words]))
            self._catch_up()  # the probe writes its journal before it answers
            self.sources = header.sources
            for backend, data in parts.items():
                if ledger := self.ledgers.get(backend):
                    dump, size = read_dump(data), header.status_sizes.get(backend, 0)
                    ledger.observe_status(dump.status, self._clock(), header.unchanged_for)
                    self._note_status(ledger, dump, size, by_probe=True)
            self.meters.note_heartbeat(header, parts, self.ledgers)

    def _note_status(
        self, ledger: InFlightTracker, dump: Dump, size: int, *, by_probe: bool
    ) -> None:
        self._status_pacing.note_read(ledger, dump, size, by_probe=by_probe)
        if ledger.rest:
            self.meters.note_costly_status(self.ledgers)

    async def _read_status_through_server(self, ledger: InFlightTracker, handler: str) -> Dump:
        """A hooked recorder adds its unfinished entries."""
        if ledger.kind == "hook":
            dump = read_dump(data := await self.server.call(handler, backend=ledger.backend))
            self._observe(ledger, dump, complete=False, frames=False)
        else:
            dump = read_dump(data := await self.server.call(handler, includecollectives="false"))
            ledger.observe_status(dump.status, self._clock())
        if ledger.rest:
            self._note_status(ledger, dump, len(data), by_probe=False)
        return dump

    async def _poll_server(self) -> None:
        torch = self._profile.torch
        if torch is None:
            return
        if self.handlers is None or self._clock() - self._listed_at > _LIST_HANDLERS_EVERY:
            listed = await self.server.handlers() if torch.has_server else b"[]"
            self.handlers, self._listed_at = replies.read_handlers(listed), self._clock()
            if self._torchcomms_handler() and torchcomms.BACKEND not in self.ledgers:
                self._profile.apply(RecorderInfo(torchcomms.BACKEND, torchcomms.KIND, on=True))
                self.ledgers[torchcomms.BACKEND] = ledger = torchcomms.PolledLedger(self._clock())
                self._pacing[torchcomms.BACKEND] = torchcomms.PolledPacing(ledger, self._clock())
        source = next(filter(self._is_due, _HANDLERS), None)
        if source == WAIT_COUNTERS:
            await self.read_wait_counters()
        elif source:
            with self._measured(source):
                reply = await self.server.call(_HANDLERS[source])
                self._health[source] = replies.read_backend_health(reply)
        elif self.probe_is_late and "ping" in self.handlers:
            await self.server.call("ping")  # tells a held GIL from a frozen process

    def _is_due(self, source: str) -> bool:
        now = self._clock()
        if _HANDLERS[source] not in (self.handlers or ()) or now < self._next_read[source]:
            return False
        crowding = len(self.wait_counters) / _USUAL_COUNTERS if source == WAIT_COUNTERS else 1
        self._next_read[source] = now + _INTERVALS[source] * max(crowding, 1)
        return True

    async def _poll_entries(self) -> None:
        profile = self._profile
        if self.handlers is None or not (profile.groups or torchcomms.BACKEND in self.ledgers):
            return
        for backend, ledger in list(self.ledgers.items()):
            handler = self._status_handler(ledger)
            if handler and self._status_pacing.is_due_by_server(ledger, self._clock()):
                with self._measured(COLLECTIVES):
                    await self._read_status_through_server(ledger, handler)
            pacing = self._pacing[backend]
            read = pacing.due(
                self._clock(),
                threshold=self._threshold,
                probe_is_late=self.probe_is_late,
                device_reads=profile.settings.nccl_entries != "off",
            )
            is_periodic = read is None and self._is_read_periodically(ledger)
            if is_periodic and pacing.whole_read_is_due(self._clock()) and not self.probe_is_late:
                with self._measured(COLLECTIVES):
                    await self._read(ledger, Read.EVERYTHING)
            if read is None:
                continue
            entries = 0
            try:
                with self._measured(COLLECTIVES):
                    entries = await self._read(ledger, read)
            finally:
                pacing.charge(read, entries, self._clock())

    async def _read(self, ledger: InFlightTracker, read: Read) -> int:
        handler = self.server_handler(ledger)
        if ledger.kind == torchcomms.KIND:
            dump = await self.read_through_server(ledger, only_active=read is Read.UNFINISHED)
        elif handler and read is Read.STATUS:
            dump = await self._read_status_through_server(ledger, handler)
        elif handler and not (read is Read.EVERYTHING and ledger.kind == "hook"):
            dump = await self.read_through_server(ledger)
        elif self.probe_is_late:
            raise Unavailable("Python cannot run")
        else:
            dump = await self.read_through_probe(ledger, frames=False)
        return len(dump.entries)

    @contextlib.contextmanager
    def _measured(self, source: str) -> Iterator[None]:
        began, success = self._clock(), False
        try:
            yield
            success = True
        except RecordError as error:
            torch = self._profile.torch
            logs.warn_once(
                f"cannot read {source} from torch {torch.version if torch else ''} ({error}); "
                "use torch 2.6 to 2.16 or a newer rankwatch",
                self._profile.run,
                self._profile.rank,
            )
            raise Unavailable(str(error)) from None
        except Unavailable as error:
            success = str(error) == runtime.IS_ENDING  # which is no fault of the collector's
            raise
        finally:
            self._readings[source] = Reading(True, success, self._clock() - began)
