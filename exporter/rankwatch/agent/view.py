"""What the agent believes about a worker at one moment: all that a scrape needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwatch.agent.ledger import Activity
from rankwatch.catalogue import Reason, State
from rankwatch.records.journal import Group
from rankwatch.records.replies import WaitCounter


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


@dataclass(frozen=True)
class Condition:
    state: State
    detail: str = ""
    reason: Reason | None = None
    seconds: float = 0.0

    @property
    def is_healthy(self) -> bool:
        return self.state not in (State.GIL, State.FROZEN, State.FAILED)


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
    groups: Sequence[GroupView]
    wait_counters: Mapping[str, WaitCounter]
    """Those that changed most recently come last."""
    readings: Mapping[str, Reading]
