"""What the agent believes about a worker at one moment: all that a scrape needs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwatch.agent.recorders.activity import Activity
from rankwatch.agent.recorders.op_totals import OpTotals
from rankwatch.cardinality import CardinalityLimiter
from rankwatch.catalogue import Reason, State
from rankwatch.records.journal import Group
from rankwatch.records.replies import WaitCounter

_QUIET = 3.0
_MOST_GROUPS = 32


@dataclass(frozen=True)
class Reading:
    """How the latest read of one source went. ``success`` is None before the first."""

    supported: bool = True
    success: bool | None = None
    duration: float | None = None


@dataclass(frozen=True)
class GroupView:
    group: Group
    activity: Activity | None
    stuck_after: float

    @property
    def backend(self) -> str:
        return ",".join(sorted(backend.name for backend in self.group.backends))

    @property
    def timeout(self) -> float | None:
        """Of the oldest operation in flight, or else of the group."""
        return (self.activity and self.activity.timeout) or self.group.timeout


@dataclass(frozen=True)
class Phase:
    name: str
    source: str
    remaining: float | None = None

    @property
    def is_overdue(self) -> bool:
        return self.remaining is not None and self.remaining < 0


@dataclass(frozen=True)
class Condition:
    state: State
    detail: str = ""
    reason: Reason | None = None
    seconds: float = 0.0

    @property
    def is_healthy(self) -> bool:
        return self.reason is None and self.state is not State.FAILED


@dataclass(frozen=True)
class WorkerView:
    run: str
    rank: int
    host: str
    local_rank: int | None
    attempt: int
    torch_version: str | None
    gpu_uuid: str | None
    has_ended: bool
    condition: Condition
    stuck_after: float
    last_progress: float | None
    quiet: float
    """Time since an operation completed or a step was counted, or else since the worker began."""
    rendezvous: float | None
    steps: int | None
    step_pace: tuple[float, float] | None
    straggler_score: float | None
    waited_seconds: Mapping[str, float]
    traffic: OpTotals
    expired: Mapping[tuple[str, str], int]
    phases: Sequence[Phase]
    is_paused: bool
    groups: Sequence[GroupView]
    wait_counters: Mapping[str, WaitCounter]
    """Those that changed most recently come last."""
    readings: Mapping[str, Reading]
    group_ration: CardinalityLimiter
    counter_ration: CardinalityLimiter

    @functools.cached_property
    def exported_groups(self) -> list[GroupView]:
        """Past the cap, those that have waited longest come first, and then the oldest groups."""
        views = {view.group.name: view for view in self.groups}
        ages = {name: view.activity.oldest if view.activity else 0 for name, view in views.items()}
        urgent = {name for name, view in views.items() if ages[name] >= view.stuck_after / 4}
        ranked = sorted(views, key=lambda name: -ages[name])
        return [views[name] for name in self.group_ration.admit(ranked, _MOST_GROUPS, urgent)]

    @property
    def is_quiet(self) -> bool:
        return max(self.quiet, self.last_progress or 0.0) >= self._long_enough

    @property
    def is_waiting(self) -> bool:
        """For long enough to be worth a look."""
        return any(seconds >= self._long_enough for seconds, _ in self._waits())

    @property
    def waited(self) -> float:
        """Its longest wait, or else its idleness, as a share of the threshold."""
        waits = self._waits() or [(self.quiet if self.groups else 0.0, self.stuck_after)]
        return max(seconds / threshold for seconds, threshold in waits)

    @property
    def longest_wait(self) -> float | None:
        return max((seconds for seconds, _ in self._waits()), default=None)

    @property
    def _long_enough(self) -> float:
        return min(_QUIET, self.stuck_after / 2)

    def _waits(self) -> list[tuple[float, float]]:
        if self.rendezvous is not None:
            return [(self.rendezvous, self.stuck_after)]
        return [
            (view.activity.stalled(self.last_progress), view.stuck_after)
            for view in self.groups
            if view.activity and view.activity.in_flight
        ]
