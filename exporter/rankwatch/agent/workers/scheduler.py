"""What a scheduler is doing to a worker, as far as its host shows it.

Slurm suspends a step by sending SIGTSTP to its task, and freezing its cgroup 2 s later. Without
cgroups it stops every process instead. Once the task has ended, it kills whatever is left.
"""

import contextlib
import math
import os
import signal
from collections.abc import Callable
from pathlib import Path

from rankwatch import proc
from rankwatch.agent.sources.host import cgroup
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.catalogue import Event

_FREEZER_FILES = {1: "freezer.state", 2: "cgroup.events"}
_FROZEN = ("FROZEN", "FREEZING", "frozen 1")
_FOLLOWS_WITHIN = 10.0
_JUST_NOW = 1.0


class Scheduler:
    def __init__(self, journal: JournalReader, clock: Callable[[], float]) -> None:
        self._clock, self._pid = clock, journal.process.pid if journal.process else 0
        self._task: proc.Process | None = None
        self._task_event: Event | None = None
        self._task_event_at = -math.inf
        self._suspended_at: float | None = None
        self._resumed_at, self._suspended_for = -math.inf, 0.0
        self._freezers = _freezers(self._pid) if self._pid else []
        # From another pid namespace, the number would stand for some other process.
        task, is_ours = journal.hello.slurm_task, self._pid == journal.hello.pid
        if task and is_ours and task in (self._pid, *proc.ancestors(self._pid)):
            with contextlib.suppress(OSError):
                self._task = proc.Process(task)
        self._task_pid = self._task.pid if self._task else self._pid
        self._has_outer_task = self._task_pid != self._pid

    def running_time(self) -> float:
        """A clock that stands still while the worker is suspended."""
        now = self._clock() if self._suspended_at is None else self._suspended_at
        return now - self._suspended_for

    @property
    def is_suspended(self) -> bool:
        return self._suspended_at is not None

    @property
    def announced(self) -> Event | None:
        """What Slurm has just done to the task, and so is about to do to the rest of the step."""
        return self._task_event if self._clock() - self._task_event_at < _FOLLOWS_WITHIN else None

    @property
    def was_just_suspended(self) -> bool:
        """Slurm cancels a suspended job by thawing and killing it, with no other signal."""
        return self.is_suspended or self._clock() - self._resumed_at < _JUST_NOW

    def has_lost_task(self) -> bool:
        """Whether Slurm's task, an ancestor of the worker, has ended or is being killed."""
        is_doomed = self._has_outer_task and proc.is_pending(self._task_pid, signal.SIGKILL)
        return is_doomed or self._look_at_task() is Event.CANCELLED

    def holds_worker(self) -> bool:
        """A stopped worker counts only if a task above it is stopped too."""
        is_task_stopped = self._look_at_task() is Event.SUSPENDED
        if is_task_stopped and self._has_outer_task and proc.is_stopped(self._pid):
            return True
        return any(map(_is_frozen, self._freezers))

    def set_suspended(self, is_suspended: bool) -> None:
        if is_suspended and self._suspended_at is None:
            self._suspended_at = self._clock()
        elif not is_suspended and self._suspended_at is not None:
            self._resumed_at = self._clock()
            self._suspended_for += self._resumed_at - self._suspended_at
            self._suspended_at = None

    def close(self) -> None:
        if self._task:
            self._task.close()

    def _look_at_task(self) -> Event | None:
        event = None
        if task := self._task:
            task.refresh()
            if task.state == "T":
                event = Event.SUSPENDED
            elif self._has_outer_task and (task.state is None or task.status is not None):
                event = Event.CANCELLED
        if event is not self._task_event:
            self._task_event, self._task_event_at = event, self._clock()
        return event


def _freezers(pid: int) -> list[Path]:
    """One file for each hierarchy. It also shows a cgroup above it that is frozen."""
    found: dict[int, Path] = {}
    own = proc.cgroups(pid, "freezer")
    for version, path, directory in cgroup.directories(pid, "freezer"):
        file = directory / _FREEZER_FILES[version]
        if (version, str(path)) in own and os.access(file, os.R_OK):
            found.setdefault(version, file)
    return list(found.values())


def _is_frozen(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return not set(_FROZEN).isdisjoint(file.read_text().splitlines())
    return False
