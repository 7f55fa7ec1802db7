"""One worker as the agent sees it: its journal, its process and its samples, made into a state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from rankwatch.agent.endings import Ending
from rankwatch.agent.ledger import Activity
from rankwatch.agent.member import Launcher, Member
from rankwatch.agent.profile import Profile
from rankwatch.agent.sampler import Sampler
from rankwatch.agent.view import Condition, GroupView, WorkerView
from rankwatch.catalogue import Reason, State
from rankwatch.records import journal

_SILENT = 2.5
_UNINTERRUPTIBLE = 3.0
# The other endings and the launcher's word can still change a verdict for this long.
_SETTLE = 2.0


class Worker:
    def __init__(
        self,
        member: Member,
        launcher: Launcher | None,
        defaults: journal.Settings,
        clock: Callable[[], float],
    ) -> None:
        self.member = member
        self.launcher = launcher
        self.profile = Profile(member.hello, defaults)
        self.sampler = Sampler(member.directory, self.profile, clock, self.poll)
        self.failure: Reason | None = None
        self.final_since: float | None = None
        """From when scrapes show the verdict on its ending, as that stands now."""
        self._clock = clock
        self._ended_at = 0.0
        self._was_stuck = False
        self._asleep: tuple[bytes, float] | None = None
        self._trouble: Condition | None = None
        self._trouble_since = 0.0

    @property
    def has_ended(self) -> bool:
        """True from the farewell on, although tearing torch down can take the process a while."""
        return self.profile.farewell is not None or self.member.gone_at is not None

    def poll(self) -> None:
        now, was_ended = self._clock(), self.has_ended
        events = self.member.poll()
        for event in events:
            self.profile.apply(event)
        if events:
            self.sampler.groups_changed()
        if self.has_ended and not was_ended:
            self._ended_at = now
            self._was_stuck = self._stuck(*self._groups(now)) is not None
        self._watch_sleep(now)
        found = self._find_trouble(now)
        if found is None or self._trouble is None or found.reason is not self._trouble.reason:
            self._trouble_since = now
        self._trouble = found

    def ending(self) -> Ending:
        member, farewell, launcher = self.member, self.profile.farewell, self.launcher
        finished = launcher.finished if launcher else None
        gave_up = launcher.gave_up if launcher else None
        told = dict(gave_up.statuses) if gave_up else {}
        if finished:
            told[finished.pid] = finished.status
        return Ending(
            at=farewell.at if farewell else member.gone_at or 0.0,
            status=told.get(member.hello.pid, member.status),
            gone_at=member.gone_at,
            farewell=farewell,
            was_stuck=self._was_stuck,
            left_groups=self.profile.has_joined and not self.profile.groups,
            restarts_left=member.hello.restarts_left,
            stop_requested_at=launcher.stop_requested_at if launcher else None,
            launcher_gave_up=gave_up is not None,
            launcher_status=finished.status if finished else None,
        )

    def set_verdict(self, failure: Reason | None, now: float) -> None:
        if self.final_since is None or failure != self.failure:
            self.failure = failure
            self.final_since = max(now, self._ended_at + _SETTLE) if failure else now

    def view(self, now: float) -> WorkerView:
        profile = self.profile
        groups, last_progress = ([], None) if self.has_ended else self._groups(now)
        return WorkerView(
            run=profile.run,
            rank=profile.rank,
            host=profile.hello.host,
            local_rank=profile.identity.local_rank if profile.identity else None,
            attempt=profile.hello.attempt,
            torch_version=profile.torch.version if profile.torch else None,
            gpu_uuid=profile.gpu_uuid,
            has_ended=self.has_ended,
            condition=self._condition(now, groups, last_progress),
            stuck_after=profile.stuck_after(),
            last_progress=last_progress,
            groups=groups,
            wait_counters=self.sampler.wait_counters,
            readings={} if self.has_ended else self.sampler.readings(),
        )

    def frozen(self) -> str | None:
        """Why nothing at all can run in the process, if that is so."""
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
            used = [ledgers[backend.name] for backend in group.backends if backend.name in ledgers]
            activity = _combine([ledger.activity(name, now, progress_at) for ledger in used])
            views.append(GroupView(group, activity, self.profile.stuck_after(group)))
        return views, now - progress_at if any(view.activity for view in views) else None

    def _condition(
        self, now: float, groups: list[GroupView], last_progress: float | None
    ) -> Condition:
        if self.has_ended:
            detail = self.ending().describe()
            if self.failure is None:
                return Condition(State.EXITED, detail)
            reason = self.failure if now >= self._ended_at + _SETTLE else None
            return Condition(State.FAILED, detail, reason, now - self._ended_at)
        if self._trouble:
            return dataclasses.replace(self._trouble, seconds=now - self._trouble_since)
        if not self.profile.has_joined:
            return Condition(State.INITIALIZING)
        if stuck := self._stuck(groups, last_progress):
            return Condition(State.STUCK, stuck)
        nothing_in_flight = not any(g.activity and g.activity.in_flight for g in groups)
        if nothing_in_flight and (last_progress or 0.0) > self.profile.stuck_after():
            return Condition(State.IDLE, f"in no collective for {last_progress:.0f} s")
        return Condition(State.RUNNING)

    def _find_trouble(self, now: float) -> Condition | None:
        if not (health := self.sampler.health).healthy:
            names = ", ".join(health.unhealthy_backends) or "a backend"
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
            if view.activity and min(view.activity.oldest, last_progress or 0.0) > view.stuck_after:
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


def _combine(parts: list[Activity | None]) -> Activity | None:
    """A group such as ``cpu:gloo,cuda:nccl`` has a share in two recorders."""
    known = [part for part in parts if part]
    if len(known) <= 1 and len(known) == len(parts):
        return known[0] if known else None
    if not any(part.in_flight for part in known) and len(known) < len(parts):
        return None
    counts = [part.completed if part else None for part in parts]
    oldest = max(known, key=lambda part: part.oldest)
    return Activity(
        in_flight=sum(part.in_flight for part in known),
        completed=None if None in counts else sum(count or 0 for count in counts),
        oldest=oldest.oldest,
        timeout=oldest.timeout,
    )
