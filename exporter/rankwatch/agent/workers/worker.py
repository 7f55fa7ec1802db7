"""One worker's state. Only this class changes it: from its journal, and from what is read."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from rankwatch import runtime
from rankwatch.agent import logs
from rankwatch.agent.recorders.base import ReadPolicy, Recorder
from rankwatch.agent.recorders.recorder_set import RecorderSet
from rankwatch.agent.recorders.requests import Request
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.sources.base import HostSource, WorkerSource
from rankwatch.agent.sources.host import HostEvidence
from rankwatch.agent.sources.poller import Poller, ReadStatus
from rankwatch.agent.sources.stacks.source_files import SourceFiles
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.agent.workers import snapshot, symptoms
from rankwatch.agent.workers.deadlines import Deadlines
from rankwatch.agent.workers.health import Health
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.agent.workers.launcher import Launcher
from rankwatch.agent.workers.outcome import Outcome, stop_requested_at
from rankwatch.agent.workers.phases import Phases
from rankwatch.agent.workers.postmortem import Postmortem
from rankwatch.agent.workers.sampler import Sampler
from rankwatch.agent.workers.scheduler import Scheduler
from rankwatch.agent.workers.stalls import Stalls
from rankwatch.agent.workers.time_spent import TimeSpent
from rankwatch.agent.workers.view import (
    COLLECTIVES,
    MAX_EXPORTED_GROUPS,
    GroupView,
    Progress,
    WorkerView,
)
from rankwatch.agent.workers.witness import Witness
from rankwatch.cardinality import CardinalityLimiter
from rankwatch.catalogue import Event, Reason, State
from rankwatch.records import RecordError, journal
from rankwatch.records.dump import Dump
from rankwatch.records.durations import Durations
from rankwatch.records.incident import Expiry, StatusSample
from rankwatch.records.snapshot import End, Snapshot, Track
from rankwatch.records.trace import Part

_Source = TypeVar("_Source", bound=WorkerSource)

_HEARTBEAT, _TICK = 1.0, 0.5
_JUST_NOW = 2.0
_HISTORY, _HISTORY_STEP = 300.0, 2.0
_RECENT_OPERATIONS = 32


class Worker:
    def __init__(
        self,
        reader: JournalReader,
        launcher: Launcher | None,
        defaults: journal.Settings,
        host_sources: Poller[HostSource],
        clock: Callable[[], float],
    ) -> None:
        self.journal = reader
        self.launcher = launcher
        self.clock = clock
        self.scheduler = Scheduler(reader, clock)
        # All that is measured of a live worker goes by this clock, and its end by the agent's.
        self._running_time = running_time = self.scheduler.running_time
        self.info = info = WorkerInfo(reader.hello, defaults)
        self.client = WorkerClient(reader.directory, reader.process, running_time)
        self.client.is_suspended = lambda: self.scheduler.is_suspended
        self.client.server.has_lost_socket = lambda: reader.has_closed(info.listener)
        self.outcome: Outcome | None = None
        """Set as soon as the script exits, although torch can take a while longer to shut down."""
        self.user_sources: tuple[str, ...] = ()
        """The names that its script has given to ``register_source``."""
        self.incident: str | None = None
        """The incident of its present problem, on any host: ``HOST:FOLDER``, or else empty."""
        with contextlib.suppress(OSError):
            self.incident = (reader.directory / runtime.HAS_INCIDENT).read_text(errors="replace")
        self.polled_at = 0.0
        self.has_answered = False
        """Whether its probe has answered since it joined its job."""
        self._tasks = Tasks(self._warn)
        self._host_sources = host_sources
        self._recorders = RecorderSet(running_time)
        self._sampler = Sampler(self.client, self.info, self._recorders, running_time)
        self._stalls = Stalls(info, self._sampler.poller, self._recorders)
        host, stacks = host_sources.get(HostEvidence), self._stalls.stacks
        self.witness = Witness(reader, launcher, host, self.view, stacks, self._tasks)
        self._health = Health(self.client)
        self._phases = Phases(reader.directory)
        self._deadlines = Deadlines(reader.directory)
        self._postmortem = Postmortem(self.info)
        self._group_limiter = CardinalityLimiter(running_time())
        self._history: deque[StatusSample] = deque(maxlen=int(_HISTORY / _HISTORY_STEP))
        self.time_spent = TimeSpent(info, SourceFiles(reader.process), self._tasks, running_time)
        self._began = self._on_our_clock(reader.hello.at)
        self._rendezvous_began: float | None = None
        self._stepped_at = -math.inf
        self._straggler_score: float | str | None = None
        self._samples_closely = self._is_cancelled_elsewhere = False

    # Reading its state, which changes nothing

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None

    @property
    def has_joined(self) -> bool:
        """A job that uses TorchComms alone has groups, but never calls ``init_process_group``."""
        has_own_groups = not self._recorders.groups.keys() <= self.info.groups.keys()
        return has_own_groups or (self.info.identity is not None and self.info.identity.joined)

    @property
    def uses_gpu(self) -> bool:
        return self._recorders.uses_gpu

    @property
    def failure(self) -> Reason | None:
        return self.outcome.failure if self.outcome else None

    @property
    def final_since(self) -> float | None:
        """Since when the judgement of how it ended has stood."""
        return self.outcome.final_since if self.outcome else None

    @property
    def failure_is_settling(self) -> bool:
        if (outcome := self.outcome) is None or self.clock() >= outcome.settles_at:
            return False
        # Until it has been judged, a crash would pass for a clean end.
        is_unjudged = outcome.final_since is None and outcome.ending().is_failure
        return bool(outcome.failure) or is_unjudged

    @property
    def stop_requested_at(self) -> float | None:
        return stop_requested_at(self.journal, self.launcher)

    @property
    def is_cancelled(self) -> bool:
        return bool(self.outcome and self.outcome.ending().was_cancelled and not self.failure)

    @property
    def is_suspended(self) -> bool:
        return self.scheduler.is_suspended and not self.outcome

    @property
    def was_told_to_stop(self) -> bool:
        """Whether it ended for that reason, or may be about to."""
        if self.outcome:
            return self.outcome.is_stop
        is_signalled = self.launcher is not None and self.launcher.is_stopping
        return is_signalled or self.scheduler.announced is Event.CANCELLED

    @property
    def is_progressing(self) -> bool:
        """It has just made progress, and all is well. This is far cheaper than a view."""
        still = self._recorders.without_progress(self._running_time())
        is_recent = still is not None and still < min(_JUST_NOW, self.info.stuck_after() / 3)
        needs_watching = self._rendezvous_began or self._health.fault or self._phases.active
        return is_recent and not needs_watching

    @property
    def quiet(self) -> float | None:
        """The time since it made progress. An agent that starts late hears that from the probe."""
        is_known = self.has_answered and self._recorders.groups and not self.outcome
        return self._quiet(self._running_time()) if is_known else None

    @property
    def expiry(self) -> Expiry | None:
        """Its elastic timers that ran out last."""
        return self._deadlines.expiry

    @property
    def is_holding_kill(self) -> bool:
        return self._deadlines.is_waiting

    def recorders(self) -> list[Recorder]:
        return list(self._recorders)

    def source(self, kind: type[_Source]) -> _Source:
        return self._sampler.poller.get(kind)

    def durations(self) -> Durations | None:
        recent = (recorder.timed.latest(self._running_time()) for recorder in self._recorders)
        return next(filter(None, recent), None)

    def saved_traces(self) -> list[Part]:
        return self._postmortem.traces()

    def require_running(self) -> None:
        if self.outcome:
            raise Unavailable(f"the worker {self.outcome.ending().describe()}")
        if why := self.client.frozen():
            raise Unavailable(why)

    def view(self) -> WorkerView:
        now, outcome, fault = self._running_time(), self.outcome, self._health.fault
        if outcome:
            progress, condition = Progress(self.info.stuck_after()), outcome.condition(self.clock())
            is_frozen = fault is not None and fault.state is State.FROZEN
        else:
            progress, is_frozen = self._progress(now), self.client.frozen() is not None
            condition = self._health.condition(
                now, progress, self._phases.active, self.has_joined, self._stalls.is_working
            )
        return WorkerView(
            info=self.info,
            has_joined=self.has_joined,
            has_ended=self.has_ended,
            condition=condition,
            progress=progress,
            admitted_groups=self._group_limiter.admitted,
            steps=self.time_spent.steps.count,
            recent_steps=() if outcome else self.time_spent.steps.recent,
            straggler_score=None if outcome else self._straggler_score,
            time_spent=self.time_spent.seconds,
            waited_seconds=self._recorders.busy_seconds,
            op_totals=self._recorders.op_totals,
            expired=self._deadlines.counts,
            phases=() if outcome else self._phases.active,
            is_paused=not outcome and now < self._phases.paused_until,
            is_frozen=is_frozen,
            stack=self._stalls.stacks.recent,
            is_working=self._stalls.is_working,
            timer=self._deadlines.fatal_scopes,
            incident=self.incident,
            sources=self._sampler.poller.sources,
            reads=dict if outcome else self._read_statuses,
            signs=self.witness.signs,
        )

    def snapshot(self, history: int | None = _RECENT_OPERATIONS) -> Snapshot:
        view = self.view()
        alive = self.outcome.last_view if self.outcome else view
        tracks, end = self._tracks(alive.progress), self.end()
        found = snapshot.build(view, alive, tracks, self._recorders, self._postmortem, end, history)
        seen = symptoms.of(view, is_settling=self.failure_is_settling)
        return replace(found, symptoms=seen, quiet=self.quiet)

    def history(self) -> tuple[StatusSample, ...]:
        return tuple(self._history)

    def _read_statuses(self) -> dict[str, ReadStatus]:
        return self._host_sources.statuses() | self._sampler.statuses()

    def _progress(self, now: float) -> Progress:
        recorders, began = self._recorders, self._rendezvous_began
        background, threshold = self._stalls.background_groups(), self.info.stuck_after
        groups = [
            GroupView(group, recorders.activity(group, now), threshold(group), name in background)
            for name, group in recorders.groups.items()
        ]
        is_known = any(view.activity for view in groups)
        last_progress = recorders.without_progress(now) if is_known else None
        rendezvous, quiet = None if began is None else now - began, self._quiet(now)
        held = self._stalls.held if self.has_joined else (None, None)
        return Progress(
            threshold(), groups, last_progress, quiet, rendezvous, *held, recorders.unseen
        )

    def _quiet(self, now: float) -> float:
        still = self._recorders.without_progress(now)
        return min(now - self._stepped_at, now - self._began if still is None else still)

    def _tracks(self, progress: Progress) -> dict[str, tuple[Track, bool]]:
        recorders, now = self._recorders, self._running_time()
        is_blind = self.client.probe_is_late and recorders.needs_gil
        return snapshot.group_tracks(progress, recorders, self._postmortem, now, is_blind=is_blind)

    def end(self) -> End | None:
        has_trace = bool(self._postmortem.recordings() or self._postmortem.rescued)
        return self.outcome.for_snapshot(has_trace=has_trace) if self.outcome else None

    # What it is told

    @property
    def has_incident(self) -> bool:
        return self.incident is not None

    def set_incident(self, incident: str | None) -> None:
        """It is kept in a file too, so that an agent which starts again saves no second one."""
        if incident != self.incident:
            self.incident, marker = incident, self.client.directory / runtime.HAS_INCIDENT
            with contextlib.suppress(OSError):
                marker.unlink() if incident is None else marker.write_bytes(incident.encode())

    def set_suspended(self, is_suspended: bool) -> None:
        self.scheduler.set_suspended(is_suspended)

    def set_learned_threshold(self, seconds: float | None) -> None:
        self.info.set_learned_threshold(seconds)

    def release_kill(self) -> None:
        self._deadlines.release()

    def set_straggler_score(self, score: float | str, *, closely: bool) -> None:
        """A text says why there is none. ``closely`` has its stack sampled more often."""
        self._straggler_score, self._samples_closely = score, closely

    def set_judgement(self, failure: Reason | None, *, is_explained: bool, is_oom: bool) -> None:
        assert self.outcome
        self.outcome.is_out_of_memory |= is_oom
        self.outcome.judge(failure, self.clock(), is_explained=is_explained)

    def note_cancellation(self) -> None:
        """The job was cancelled on another host. A failure that was already shown stays one."""
        self._is_cancelled_elsewhere = True
        if self.outcome and self.outcome.shown is None:
            self.outcome.is_cancelled_elsewhere = True

    def note_peer_death(self) -> None:
        """The launcher is about to stop this worker, perhaps before it can save its trace."""
        if not (self.outcome or self._postmortem.peer_has_died or self.client.frozen()):
            self._note_waits()
            self._postmortem.note_peer_death()
            self._tasks.start(self._rescue_traces())

    # Following its journal and its process

    def poll(self) -> None:
        self.polled_at, now = self.clock(), self._running_time()
        if events := self.journal.poll():
            self._apply(events)
        if not self.outcome and (self.info.shutdown or self.journal.gone_at is not None):
            self.outcome = Outcome(self.view(), self.journal, self.launcher, self.polled_at)
            self.outcome.ended_with_step = (
                self.scheduler.was_just_suspended or self.scheduler.has_lost_task()
            )
            self.outcome.is_cancelled_elsewhere = self._is_cancelled_elsewhere
            self._history.append(self.outcome.last_view.status_sample())
            self._postmortem.note_end(self.client.directory, self.outcome.ending().at)
        if self.outcome:
            self.witness.update_ended(self.outcome)
            return
        sources, stalls, quiet = self._sampler.poller.sources, self._stalls, self._quiet(now)
        stalls.update(now, quiet)
        is_over = stalls.pause_is_over(now)
        self._phases.update(now, stalls.pause, self.info.stuck_after(), is_over=is_over)
        self._deadlines.update(self._phases.active)
        self._health.update(now, [name for one in sources for name in one.failed_backends()])
        self.witness.update(quiet, is_stalled=stalls.is_long or self._health.fault is not None)
        if not self.is_progressing:
            self._note_waits()
        if not self._history or abs(time.time() - self._history[-1].at) >= _HISTORY_STEP:
            view = self.view()
            self._history.append(view.status_sample())
            self._admit_groups(view.progress)

    def _catch_up(self) -> None:
        """Before a reply is applied. The reply may also end a fault, such as a held GIL."""
        if self.journal.has_news() or self._health.fault:
            self.poll()

    def _apply(self, events: Sequence[journal.Event]) -> None:
        info, before = self.info, self.info.identity
        for event in events:
            info.apply(event)
        since = info.identity.meeting_since if info.identity else None
        if since != (before.meeting_since if before else None):
            self._rendezvous_began = None if since is None else self._on_our_clock(since)
        threshold = min(map(info.stuck_after, info.groups.values()), default=info.stuck_after())
        chosen = info.settings
        policy = ReadPolicy(
            threshold, chosen.nccl_entries, chosen.entry_reads, info.script, chosen.gpu_timing
        )
        on = info.switched_on.values()
        self._recorders.observe_journal(on, info.groups, info.renewed_since(), policy)
        self._admit_groups(self._progress(self._running_time()))

    def _note_waits(self) -> None:
        if (progress := self._progress(self._running_time())).is_quiet:
            busy = [view for view in progress.groups if view.activity and view.activity.in_flight]
            self._postmortem.note_waits(self._tracks(replace(progress, groups=busy)))

    def _admit_groups(self, progress: Progress) -> None:
        ranked, urgent = progress.by_urgency()
        names = (view.group.name for view in ranked)
        self._group_limiter.admit(names, MAX_EXPORTED_GROUPS, self._running_time(), urgent)

    def _on_our_clock(self, monotonic: float) -> float:
        """Convert a time once, so that any later suspension of the job does not count."""
        return self._running_time() - (time.monotonic() - monotonic)

    # Applying what the sampler reads

    def start(self) -> None:
        """Separate loops, so that a channel which blocks holds up only its own reads."""
        self._tasks.repeat(lambda: self._attempt(COLLECTIVES, self._take_heartbeat), _HEARTBEAT)
        self._tasks.repeat(lambda: self._attempt(COLLECTIVES, self._take_entries), _TICK)
        self._tasks.repeat(lambda: self._attempt("handlers", self._take_handlers), _TICK)
        self._tasks.repeat(self._start_sources, _TICK)

    async def stop(self) -> None:
        self._tasks.cancel()
        self.witness.close()
        self.scheduler.close()
        await self.client.close()

    async def read_source(self, source: WorkerSource) -> None:
        await self._sampler.poller.read(source)

    async def read_trace(self, request: Request) -> Part:
        self._observe(request, dump := await request.send(self.client))
        return request.as_part(dump.source)

    def _observe(self, request: Request, dump: Dump) -> None:
        self._catch_up()  # the dump may show groups that the journal has only just announced
        self._recorders.observe_reply(request, dump)

    async def _take_entries(self) -> None:
        async for request, dump in self._sampler.read_recorders():
            self._observe(request, dump)

    async def _take_handlers(self) -> None:
        if handlers := await self._sampler.check_server():
            self._recorders.observe_handlers(handlers)

    async def _take_heartbeat(self) -> None:
        had_groups, spent = bool(self.info.groups), self.time_spent
        heartbeat = await self._sampler.heartbeat(
            closely=self._samples_closely, known_functions=spent.known_functions
        )
        self._catch_up()  # the probe writes its journal before it answers
        self._recorders.observe_heartbeat(heartbeat)
        header, self.user_sources = heartbeat.header, heartbeat.header.sources
        # Only a declared step is progress: an optimizer may go on in a rank that others wait for.
        if header.steps and spent.steps.observe_count("declared", header.stepped_at, header.steps):
            # The step that a first answer tells of may be long past.
            at = self._on_our_clock(header.stepped_at)
            self._stepped_at = self._running_time() if self.has_answered else at
        self.has_answered |= had_groups
        if heartbeat.samples:
            spent.observe(heartbeat.samples, uses_gpu=self.uses_gpu)
        self._recorders.status_schedule.note_next_step(self._on_our_clock(spent.steps.next_due))

    async def _start_sources(self) -> None:
        for source in () if self.outcome else self._sampler.poller.due():
            if not source.only_when_quiet or (self._stalls.is_long and self._recorders.groups):
                read = functools.partial(self.read_source, source)
                self._tasks.start(self._attempt(source.name, read))

    async def _rescue_traces(self) -> None:
        for recorder in self._recorders:
            if recorder.may_read_unasked:
                with contextlib.suppress(Unavailable, RecordError):
                    part = await self.read_trace(recorder.trace_request())
                    self._postmortem.rescued[recorder.backend] = part

    async def _attempt(self, what: str, read: Callable[[], Awaitable[None]]) -> None:
        if self.info.shutdown:
            return
        try:
            await read()
        except Unavailable:
            self.poll()  # it may have ended; if not, its state and its read statuses show why
        except RecordError as error:
            version = self.info.torch.version if self.info.torch else ""
            fix = "use torch 2.6 to 2.16 or a newer rankwatch"
            self._warn(f"cannot read {what} from torch {version} ({error}); {fix}")

    def _warn(self, message: str) -> None:
        logs.warn_once(message, self.info.run, self.info.rank)
