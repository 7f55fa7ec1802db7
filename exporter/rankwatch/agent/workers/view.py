"""What the agent knows of a worker at one moment. Making one changes nothing."""

import functools
import math
import time
from collections.abc import Callable, Container, Mapping, Sequence

import msgspec

from rankwatch.agent.recorders.activity import Activity
from rankwatch.agent.recorders.op_totals import OpTotals
from rankwatch.agent.sources.base import WorkerSource
from rankwatch.agent.sources.poller import ReadStatus
from rankwatch.agent.sources.stacks.summary import StackSummary
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.catalogue import Reason, State, ThreadActivity
from rankwatch.diagnosis import stuck
from rankwatch.records.incident import StatusSample
from rankwatch.records.journal import Group
from rankwatch.records.snapshot import Unseen

COLLECTIVES = "collectives"
"""The name under which the reads of the recorders are reported, beside those of the sources."""
MAX_EXPORTED_GROUPS = 32
_QUIET = 3.0
_NEARLY = 0.9


class GroupView(msgspec.Struct, frozen=True):
    group: Group
    activity: Activity | None
    stuck_after: float
    is_background: bool = False
    """Whether a background thread uses it, for which the training thread is not waiting."""

    def stalled(self, without_progress: float | None) -> float:
        if self.activity is None or self.is_background:
            return 0.0
        return self.activity.stalled(without_progress)

    @property
    def backend(self) -> str:
        return ",".join(sorted(backend.name for backend in self.group.backends))

    @property
    def timeout(self) -> float | None:
        """Of the oldest operation in flight, or else of the group."""
        return (self.activity and self.activity.timeout) or self.group.timeout

    @property
    def oldest(self) -> float:
        return self.activity.oldest if self.activity else 0.0


class Wait(msgspec.Struct, frozen=True):
    """Without a ``group``, it is the wait in ``init_process_group`` or an unrecorded one."""

    seconds: float
    threshold: float
    group: GroupView | None = None

    @property
    def share(self) -> float:
        return self.seconds / self.threshold


class Phase(msgspec.Struct, frozen=True):
    name: str
    source: str
    remaining: float | None = None

    @property
    def is_overdue(self) -> bool:
        return self.remaining is not None and self.remaining < 0


class Condition(msgspec.Struct, frozen=True):
    state: State
    detail: str = ""
    reason: Reason | None = None
    seconds: float = 0.0

    @property
    def is_healthy(self) -> bool:
        return self.reason is None and self.state is not State.FAILED


class Progress(msgspec.Struct, frozen=True):
    """Whether a worker makes progress, and what it waits in. It is empty for one that has ended."""

    stuck_after: float
    groups: Sequence[GroupView] = ()
    last_progress: float | None = None
    """Time since an operation completed, where that can be told."""
    quiet: float = 0.0
    """Time since an operation completed or a step was counted, or else since the worker began."""
    rendezvous: float | None = None
    held_in: str | None = None
    held_for: float | None = None
    """How long its stack has shown that call, which waits for other ranks."""
    unseen: Unseen | None = None

    @property
    def group_waits(self) -> list[Wait]:
        return [
            Wait(view.stalled(self.last_progress), view.stuck_after, view)
            for view in self.groups
            if view.activity and view.activity.in_flight and not view.is_background
        ]

    @property
    def unrecorded_wait(self) -> Wait | None:
        if self.held_for is None or self.rendezvous is not None or self.group_waits:
            return None
        return Wait(self.held_for, self.stuck_after)

    @property
    def waits(self) -> list[Wait]:
        if self.rendezvous is not None:
            return [Wait(self.rendezvous, self.stuck_after)]
        return [wait] if (wait := self.unrecorded_wait) else self.group_waits

    @property
    def is_quiet(self) -> bool:
        return max(self.quiet, self.last_progress or 0.0) >= self._noticeable

    @property
    def is_waiting(self) -> bool:
        return any(wait.seconds >= self._noticeable for wait in self.waits)

    @property
    def may_time_out(self) -> bool:
        """Whether it has waited so long that torch may end it, whatever its state says."""
        timeouts = (w.seconds / (w.group.timeout or math.inf) for w in self.group_waits if w.group)
        is_due = any(share >= _NEARLY for share in timeouts)
        return is_due or any(stuck.is_stuck(wait.share) for wait in self.waits)

    @property
    def time_left(self) -> float | None:
        waiting = (wait.group for wait in self.group_waits if wait.group)
        return min((one.timeout - one.oldest for one in waiting if one.timeout), default=None)

    @property
    def waited(self) -> float:
        """Its longest wait, or else its idleness, as a share of the threshold."""
        idle = self.quiet / self.stuck_after if self.groups else 0.0
        return max((wait.share for wait in self.waits), default=idle)

    def by_urgency(self) -> tuple[list[GroupView], set[str]]:
        """The groups, longest wait first, and the names of those that must be exported."""
        urgent = {view.group.name for view in self.groups if view.oldest >= view.stuck_after / 4}
        return sorted(self.groups, key=lambda view: -view.oldest), urgent

    @property
    def _noticeable(self) -> float:
        return min(_QUIET, self.stuck_after / 2)


class WorkerView(msgspec.Struct, frozen=True, dict=True):
    info: WorkerInfo
    has_joined: bool
    has_ended: bool
    condition: Condition
    progress: Progress
    admitted_groups: Container[str]
    steps: int | None
    recent_steps: Sequence[tuple[float, int]]
    """Times on the host's monotonic clock, with the count at each."""
    straggler_score: float | str | None
    """Or why it has none. None if that is not known yet, or it has ended."""
    time_spent: Mapping[ThreadActivity, float]
    waited_seconds: Mapping[str, float]
    op_totals: OpTotals
    expired: Mapping[tuple[str, str], int]
    phases: Sequence[Phase]
    is_paused: bool
    is_frozen: bool
    stack: StackSummary | None
    is_working: bool | None
    timer: str | None
    """The scopes of the expired timers for which it is being killed."""
    incident: str | None
    sources: Sequence[WorkerSource]
    reads: Callable[[], Mapping[str, ReadStatus]]
    """Worked out when asked for, since most views are made for a loop that does not need them."""
    signs: tuple[str, ...] = ()
    """What the host reports that could explain why this worker has stopped or died."""

    @functools.cached_property
    def exported_groups(self) -> list[GroupView]:
        ranked, urgent = self.progress.by_urgency()
        admitted = self.admitted_groups
        shown = [one for one in ranked if one.group.name in admitted or one.group.name in urgent]
        return shown[:MAX_EXPORTED_GROUPS]

    def status_sample(self) -> StatusSample:
        groups = {
            found.group.name: (found.activity.completed, found.activity.in_flight)
            for found in self.progress.groups[:MAX_EXPORTED_GROUPS]
            if found.activity
        }
        phase = self.phases[0].name if self.phases else None
        return StatusSample(round(time.time(), 2), self.condition.state, groups, self.steps, phase)
