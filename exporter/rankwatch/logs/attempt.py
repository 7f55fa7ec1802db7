"""The events of a job's last attempt, by kind, and each with its rank where that is known."""

import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rankwatch.diagnosis import known_failures
from rankwatch.diagnosis.known_failures import Role
from rankwatch.logs import survival
from rankwatch.logs.events import (
    Counts,
    Event,
    Exit,
    Sign,
    Stopped,
    TasksExit,
    Timeout,
    with_rank,
)
from rankwatch.logs.placement import Placement
from rankwatch.logs.reading import Logs

_E = TypeVar("_E", bound=Event)
_MAX_SIGNS = 16


class Attempt:
    def __init__(self, logs: Logs, events: Sequence[Event]) -> None:
        self.logs = logs
        self.placement = Placement(events)
        self._events = [with_rank(event, self.placement.rank_of(event)) for event in events]
        self._stopped = {(event.writer.launcher, event.pid) for event in self._all(Stopped)}
        self.exits = [*self._all(Exit), *self._exits_of_tasks()]
        self.exit_of = {e.writer.rank: e for e in self.exits if e.writer.rank is not None}
        self.timeouts, self.counts = self._all(Timeout), self._all(Counts)
        signs = self._all(Sign)
        self.signs = [
            sign
            for sign in signs
            if sign.failure.role is not Role.SCHEDULER and not logs.trains_on_after(sign)
        ]
        self._signs_of: dict[int | str | None, list[Sign]] = defaultdict(list)
        for sign in self.signs:
            owners = {sign.writer.rank, self.placement.host_of(sign)} - {None} or {None}
            for owner in owners:
                self._signs_of[owner].append(sign)
        self.endings = [sign for sign in signs if sign.failure.role is Role.SCHEDULER]
        self.errors, self.doubtful = survival.split(logs, self._events, self.exits)
        """The errors that ended a process, and those that the job may have survived."""
        self.endings += self._endings_in_errors()
        # The table has a stated reason before a plain cancel, and that before a plain signal.
        self.endings.sort(key=lambda sign: known_failures.TABLE.index(sign.failure))
        self.waits: list[Event] = [*self.timeouts, *(e for e in self.errors if e.is_timeout)]
        """The lines on which a rank gives up waiting for another."""
        self.effects: list[Event] = [*self.timeouts, *(e for e in self.errors if e.is_effect)]
        self.effects += (c for c in self.counts if c.enqueued > c.completed)
        self.victims = {e.writer.rank for e in self.effects if e.writer.rank is not None}
        everyone = (event.writer.rank for event in (*self._events, *self.exits))
        self.ranks = {rank for rank in everyone if rank is not None}
        self._over_at: dict[str, int] = {}
        for event in (*self.waits, *self.endings):
            file, offset = event.at.file, event.at.offset
            self._over_at[file] = min(self._over_at.get(file, offset), offset)

    def is_late(self, event: Event) -> bool:
        """Whether the job had already timed out, or been ended, before this line."""
        return event.at.offset > self._over_at.get(event.at.file, event.at.offset)

    def signs_about(self, rank: int | None, host: str | None) -> list[Sign]:
        """The latest of this rank, of this host, and of those that name neither."""
        owners = dict.fromkeys((rank, host, None))
        return [sign for owner in owners for sign in self._signs_of.get(owner, [])[-_MAX_SIGNS:]]

    def was_stopped(self, exit: Exit) -> bool:
        """Whether its launcher ended it, for another worker's failure."""
        was_signalled = (exit.writer.launcher, exit.pid) in self._stopped
        return exit.status == -signal.SIGTERM or (exit.status < 0 and was_signalled)

    def who(self, rank: int) -> str:
        host = self.placement.hosts.get(rank)
        return f"rank {rank} on {host}" if host else f"rank {rank}"

    @property
    def has_all_ranks(self) -> bool:
        """Whether torchrun's tables list ranks from 0 up, with no gap and no worker left out."""
        listed = [exit for exit in self.exits if exit.rank is not None]
        is_dense = {exit.rank for exit in listed} == set(range(max(self.ranks, default=0) + 1))
        return is_dense and self._stopped <= {(e.writer.launcher, e.pid) for e in listed}

    def _all(self, kind: type[_E]) -> list[_E]:
        return [event for event in self._events if isinstance(event, kind)]

    def _exits_of_tasks(self) -> Iterator[Exit]:
        for event in self._all(TasksExit):
            exit = Exit(event.at, event.writer, event.status, host=event.host)
            # Slurm counts kills for memory by host, so the task that it names may be innocent.
            is_sure = self.placement.tasks_are_ranks and "Out Of Memory" not in event.at.text
            ranks = event.tasks if is_sure else (None,)
            yield from (with_rank(exit, rank) for rank in ranks)

    def _endings_in_errors(self) -> Iterator[Sign]:
        for error in (*self.errors, *self.doubtful):
            failure = known_failures.match(error.text) if error.is_effect else None
            if failure and failure.role is Role.SCHEDULER and not self.logs.trains_on_after(error):
                yield Sign(error.at, error.writer, failure, None)
