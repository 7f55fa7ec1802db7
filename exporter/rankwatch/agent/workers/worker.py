"""One worker as the agent sees it: its journal, its process and its samples, made into a state."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Callable

from rankwatch.agent.recorders.activity import combine
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.deadlines import Deadlines
from rankwatch.agent.workers.endings import Ending
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.agent.workers.journal_reader import JournalReader, Launcher
from rankwatch.agent.workers.phases import Phases
from rankwatch.agent.workers.postmortem import Postmortem
from rankwatch.agent.workers.sampler import Sampler
from rankwatch.agent.workers.view import Condition, GroupView, WorkerView
from rankwatch.cardinality import CardinalityLimiter
from rankwatch.catalogue import Reason, State
from rankwatch.records import journal
from rankwatch.records.incident import StatusSample

_SILENT = 2.5
_UNINTERRUPTIBLE = 3.0
_SETTLE = _JUST = 2.0
_HISTORY, _HISTORY_STEP = 300.0, 2.0


class Worker:
    def __init__(
        self,
        member: JournalReader,
        launcher: Launcher | None,
        defaults: journal.Settings,
        clock: Callable[[], float],
    ) -> None:
        self.member = member
        self.launcher = launcher
        self.profile = WorkerInfo(member.hello, defaults)
        self.sampler = Sampler(member.directory, self.profile, clock, self.poll)
        self.doings = Phases(member.directory, clock)
        self.remains = Postmortem()
        self.deadlines = Deadlines(member.directory)
        self.failure: Reason | None = None
        self.final_since: float | None = None
        """From when scrapes show the verdict on its ending, as that stands now."""
        self.last_view: WorkerView | None = None
        """From just before it ended."""
        self.ended_on_the_wall = 0.0
        self.clock = clock
        self._began = clock() - (time.monotonic() - member.hello.at)
        self.polled_at = 0.0
        self._ended_at = 0.0
        self._meeting: tuple[float, float] | None = None
        self._is_cancelled_elsewhere = False
        self.out_of_memory = False
        self.is_being_traced = False
        """py-spy has paused it for native stacks."""
        self.history: deque[StatusSample] = deque(maxlen=int(_HISTORY / _HISTORY_STEP))
        self._group_ration, self._counter_ration = (
            CardinalityLimiter(clock),
            CardinalityLimiter(clock),
        )
        self._shown: Reason | None = None
        self._asleep: tuple[bytes, float] | None = None
        self._trouble: Condition | None = None
        self._trouble_since = 0.0

    @property
    def has_ended(self) -> bool:
        """True from the farewell on, although tearing torch down can take the process a while."""
        return self.profile.farewell is not None or self.member.gone_at is not None

    @property
    def is_cancelled(self) -> bool:
        return self.has_ended and self.ending().was_cancelled

    @property
    def reason(self) -> Reason | None:
        return Reason.RESTARTING if self.failure and self.ending().may_restart else self.failure

    @property
    def settles_at(self) -> float:
        """Until then, other endings and the launcher's word can change what this one means."""
        is_over = self.launcher is not None and not self.launcher.is_running
        return self._ended_at + (_SETTLE / 2 if is_over else _SETTLE)

    @property
    def is_plainly_fine(self) -> bool:
        """It has just made progress. This spares the loops that run all the time a whole view."""
        still = self.sampler.without_progress(self.clock())
        is_recent = still is not None and still < min(_JUST, self.profile.stuck_after() / 3)
        is_in_rendezvous = self.profile.identity and self.profile.identity.meeting_since
        return is_recent and not (is_in_rendezvous or self._trouble or self.doings.phases)

    def hear_of_cancellation(self) -> None:
        """A failure that has been reported stays one."""
        self._is_cancelled_elsewhere |= self._shown is None

    def require_running(self) -> None:
        if self.has_ended:
            raise Unavailable(f"the worker {self.ending().describe()}")
        if why := self.frozen():
            raise Unavailable(why)

    def poll(self) -> None:
        now = self.polled_at = self.clock()
        events = self.member.poll()
        for event in events:
            self.profile.apply(event)
        if events:
            self.sampler.groups_changed()
        if self.has_ended:
            if self.last_view is None:
                self._ended_at = now
                self.last_view = self._view(now, has_ended=False)
                self.ended_on_the_wall = time.time() - (time.monotonic() - self.ending().at)
                self.history.append(_moment(self.last_view))
                self.remains.collect(self.member.directory)
            return
        self.doings.update(self._quiet(now), self.sampler.wait_counters, self.profile.stuck_after())
        self.deadlines.update(self.doings.phases)
        if not self.history or abs(time.time() - self.history[-1].at) >= _HISTORY_STEP:
            self.history.append(_moment(self.view()))
        self._watch_sleep(now)
        found = self._trouble if self.is_being_traced else self._find_trouble(now)
        if found is None or self._trouble is None or found.reason is not self._trouble.reason:
            self._trouble_since = now
        self._trouble = found

    def ending(self) -> Ending:
        member, farewell, launcher = self.member, self.profile.farewell, self.launcher
        finished = launcher.finished if launcher else None
        gave_up = launcher.gave_up if launcher else None
        signalled_at = launcher.signalled_at if launcher else None
        told = dict(gave_up.statuses) if gave_up else {}
        if finished:
            told[finished.pid] = finished.status
        if farewell and farewell.status is not None:
            told[member.hello.pid] = farewell.status
        return Ending(
            at=farewell.at if farewell else member.gone_at or 0.0,
            status=told.get(member.hello.pid, member.status),
            gone_at=member.gone_at,
            farewell=farewell,
            was_stuck=self.last_view is not None and self.last_view.condition.state is State.STUCK,
            left_groups=self.profile.has_joined and not self.profile.groups,
            restarts_left=member.hello.restarts_left,
            stop_requested_at=launcher.stop_requested_at if launcher else None,
            signalled_at=signalled_at if member.hello.at < (signalled_at or 0) else None,
            cancelled_elsewhere=self._is_cancelled_elsewhere,
            timer=self.deadlines.doom,
            was_waiting=self.last_view is not None and self.last_view.is_waiting,
            out_of_memory=self.out_of_memory,
            launcher_gave_up=gave_up is not None,
            launcher_saw_it_first=gave_up is not None and gave_up.first == member.hello.pid,
            launcher_status=finished.status if finished else None,
        )

    def set_verdict(self, failure: Reason | None, is_explained: Callable[[Worker], bool]) -> None:
        self.failure = failure
        is_new = self.final_since is None or self.reason is not self._shown
        if is_new and (failure is None or is_explained(self)):
            self._shown, self.final_since = self.reason, self.clock()
        elif is_new:
            self.final_since = None

    def view(self) -> WorkerView:
        return self._view(self.clock(), has_ended=self.has_ended)

    def _view(self, now: float, *, has_ended: bool) -> WorkerView:
        profile = self.profile
        groups, last_progress = ([], None) if has_ended else self._groups(now)
        since = profile.identity.meeting_since if profile.identity and not has_ended else None
        condition = self._ended(now) if has_ended else self._condition(now, groups, last_progress)
        return WorkerView(
            run=profile.run,
            rank=profile.rank,
            host=profile.hello.host,
            local_rank=profile.identity.local_rank if profile.identity else None,
            attempt=profile.hello.attempt,
            torch_version=profile.torch.version if profile.torch else None,
            gpu_uuid=profile.gpu_uuid,
            has_ended=has_ended,
            condition=condition if has_ended else self._with_deadlines(condition),
            stuck_after=profile.stuck_after(),
            last_progress=last_progress,
            quiet=0.0 if has_ended else self._quiet(now),
            rendezvous=None if since is None else now - self._on_our_clock(since),
            steps=self.sampler.meters.steps.count,
            step_pace=None if has_ended else self.sampler.meters.steps.pace(),
            straggler_score=None if has_ended else self.sampler.meters.straggler_score,
            waited_seconds=self.sampler.meters.waiting.seconds,
            traffic=self.sampler.meters.traffic,
            expired=self.deadlines.counts,
            phases=[] if has_ended else self.doings.phases,
            is_paused=self.doings.is_paused and not has_ended,
            groups=groups,
            wait_counters=self.sampler.wait_counters,
            readings={} if has_ended else self.sampler.readings(),
            group_ration=self._group_ration,
            counter_ration=self._counter_ration,
        )

    def _on_our_clock(self, meeting_since: float) -> float:
        """Converted once, so that the time for which the job is suspended does not count."""
        if self._meeting is None or self._meeting[0] != meeting_since:
            self._meeting = meeting_since, self.clock() - (time.monotonic() - meeting_since)
        return self._meeting[1]

    def frozen(self) -> str | None:
        """Why nothing at all can run in the process, if that is so."""
        if self.has_ended:
            last = self._trouble
            return last.detail if last and last.state is State.FROZEN else None
        if self.is_being_traced:
            return None
        sighting, probe, server = self.member.sighting, self.sampler.probe, self.sampler.server
        if sighting and sighting.state in "Tt":
            return "the process is stopped"
        if probe.silence() > _SILENT and server.silence() > 1 and not self.sampler.reading_device:
            return "neither Python nor torch's C++ threads answer"
        return None

    def _groups(self, now: float) -> tuple[list[GroupView], float | None]:
        ledgers = self.sampler.ledgers
        progress_at = max((ledger.progress_at for ledger in ledgers.values()), default=now)
        views = []
        for name, group in self.profile.groups.items():
            used = [backend.name for backend in group.backends if backend.name in ledgers]
            activity = combine({one: ledgers[one].activity(name, now, progress_at) for one in used})
            views.append(GroupView(group, activity, self.profile.stuck_after(group)))
        is_known = any(view.activity for view in views)
        return views, self.sampler.without_progress(now) if is_known else None

    def _quiet(self, now: float) -> float:
        still = self.sampler.without_progress(now)
        since_step = now - self.sampler.meters.steps.moved_at
        return min(since_step, now - self._began if still is None else still)

    def _ended(self, now: float) -> Condition:
        detail = self.ending().describe()
        if self.failure is None:
            return Condition(State.EXITED, detail)
        return Condition(State.FAILED, detail, self._shown, now - self._ended_at)

    def _with_deadlines(self, condition: Condition) -> Condition:
        for phase in self.doings.phases:
            if phase.is_overdue and condition.state is not State.FAILED:
                detail = f"the phase {phase.name} is past its deadline"
                return Condition(condition.state, detail, Reason.OVERDUE, -(phase.remaining or 0))
        return condition

    def _condition(
        self, now: float, groups: list[GroupView], last_progress: float | None
    ) -> Condition:
        if self._trouble:
            return dataclasses.replace(self._trouble, seconds=now - self._trouble_since)
        if not self.profile.has_joined:
            return Condition(State.INITIALIZING)
        if stuck := self._stuck(groups, last_progress):
            return Condition(State.STUCK, stuck)
        nothing_in_flight = not any(g.activity and g.activity.in_flight for g in groups)
        if nothing_in_flight and last_progress and self._quiet(now) > self.profile.stuck_after():
            return Condition(State.IDLE, f"in no collective for {last_progress:.0f} s")
        return Condition(State.RUNNING)

    def _find_trouble(self, now: float) -> Condition | None:
        if names := ", ".join(self.sampler.unhealthy_backends()):
            return Condition(State.FAILED, f"{names} reports an error", Reason.BACKEND)
        if why := self.frozen():
            return Condition(State.FROZEN, why, Reason.FROZEN)
        if self._asleep and now - self._asleep[1] > _UNINTERRUPTIBLE:
            why = "the main thread is in uninterruptible sleep"
            return Condition(State.FROZEN, why, Reason.FROZEN)
        if self.sampler.probe.silence() > _SILENT:
            return Condition(State.GIL, "a thread holds the GIL and does not let go", Reason.GIL)
        return None

    @staticmethod
    def _stuck(groups: list[GroupView], last_progress: float | None) -> str | None:
        for view in groups:
            if view.activity and view.activity.stalled(last_progress) > view.stuck_after:
                group = f"{view.group.name} ({view.group.desc})"
                return f"waiting in group {group} for {view.activity.oldest:.0f} s"
        return None

    def _watch_sleep(self, now: float) -> None:
        """Heavy disk work is often caught in state D too, but it keeps being scheduled."""
        process, sighting = self.member.process, self.member.sighting
        if not (process and sighting and sighting.state == "D"):
            self._asleep = None
        elif (switches := process.context_switches()) != (self._asleep or (None,))[0]:
            self._asleep = switches, now


def _moment(view: WorkerView) -> StatusSample:
    groups = {
        found.group.name: (found.activity.completed, found.activity.in_flight)
        for found in view.groups[:32]
        if found.activity
    }
    phase = view.phases[0].name if view.phases else None
    return StatusSample(round(time.time(), 2), view.condition.state, groups, view.steps, phase)
