"""What is in flight in one of a worker's recorders.

Status is cheap and read all the time, but gives only estimates: sends and receives advance it,
and operations finish out of order. Entries are exact and dear. So a group's count comes from its
entries for as long as its status has not moved since they were read, and from status otherwise.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rankwatch.agent.recorders.activity import Activity
from rankwatch.records.dump import Dump, Entry, Status
from rankwatch.records.journal import Group

# A device's launch queue is about a thousand deep. A wider gap in the older NCCL backend's
# status means that one number counts collectives and the other counts sends and receives.
_PLAUSIBLE_BACKLOG = 2000
# An operation ages only this long past the last read that could have shown it finished.
_UNSEEN_AGEING = 4.0
# Status lists every group that the process ever used.
_SPARE_LINES = 1000
_CLOCKS_AGREE = 1.0
_READ_TAKES_AT_MOST = 60.0


@dataclass(frozen=True)
class _Operation:
    started: float
    timeout: float | None = None
    is_p2p: bool = False


@dataclass
class _Line:
    """One ``pg_id``. Counts start from 0, whatever the recorder's own numbering."""

    changed_at: float
    enqueued: int = 0
    completed: int = 0
    most_completed: int = 0
    waiting_since: float | None = None
    name: str | None = None
    latest_ns: int = 0
    examined: bool = False
    pending: list[_Operation] | None = None
    starts: dict[int, float] = field(default_factory=dict)

    @property
    def looks_busy(self) -> bool:
        return self.enqueued != self.completed if self.pending is None else bool(self.pending)


class InFlightTracker:
    def __init__(self, backend: str, kind: str, now: float) -> None:
        self.backend = backend
        self.kind = kind
        self.changed_at = now
        self.progress_at = now
        self.confirmed_at: float | None = None
        self.status_cost = self.rest = 0.0
        """For a costly status: the worker's time for a read, and how long it may go unread."""
        self._lines: dict[int, _Line] = {}
        self._groups: Mapping[str, Group] = {}
        self._reused: frozenset[str] = frozenset()
        self._links: dict[str, int] = {}
        self._unnamed: list[_Line] = []
        self._retired_ids: set[int] = set()
        self._forgotten_up_to = -1
        self._wall_ahead: float | None = None
        """Of our own clock, at the last read of entries."""
        self._entries_read_at = -math.inf
        self._undated: float | None = None

    def observe_groups(self, groups: Mapping[str, Group], reused: frozenset[str]) -> None:
        """``groups`` are the live ones by name, and ``reused`` those whose name was used before."""
        for name, pg_id in self._links.items():
            if groups.get(name) != self._groups[name]:
                self._retired_ids.add(pg_id)
        self._groups = {
            name: group
            for name, group in groups.items()
            if any(backend.name == self.backend for backend in group.backends)
        }
        self._reused = reused
        self._link()

    def observe_status(
        self, status: Mapping[int, Status], now: float, age: float | None = None
    ) -> None:
        """``age`` is how long the status has stood still. Only the probe knows that."""
        if self.confirmed_at is None:
            self._undated = self.progress_at = self.changed_at = now
        self.confirmed_at = now
        known = len(self._lines)
        for pg_id, counters in status.items():
            enqueued = self._count(counters.last_enqueued_collective)
            completed = self._count(counters.last_completed_collective)
            if (line := self._lines.get(pg_id)) is None:
                if pg_id <= self._forgotten_up_to and enqueued == completed:
                    continue
                line = self._lines[pg_id] = _Line(now)
            if (enqueued, completed) == (line.enqueued, line.completed):
                continue
            if completed != line.completed:
                self.progress_at, line.waiting_since = now, None
            if enqueued != completed and line.waiting_since is None:
                line.waiting_since = now
            line.enqueued, line.completed, line.pending = enqueued, completed, None
            line.most_completed = max(line.most_completed, completed)
            line.changed_at = self.changed_at = now
        if age is not None:
            self._date_back(now - age)
        if len(self._lines) != known:
            self._link()
            self._forget()

    def observe_entries(self, dump: Dump, now: float, wall_ns: int, *, complete: bool) -> None:
        """Without ``complete``, the dump lists only unfinished entries."""
        by_id = defaultdict(list)
        for entry in dump.operations():
            by_id[entry.pg_id].append(entry)
        for pg_id, entries in by_id.items():  # a group that is old, but was not used until now
            is_live = entries[-1].group in self._groups
            if is_live and pg_id in dump.status and pg_id <= self._forgotten_up_to:
                self._lines.setdefault(pg_id, _Line(now, name=entries[-1].group))
        self.observe_status(dump.status, now)
        for pg_id in dump.status.keys() & self._lines.keys():
            line, entries = self._lines[pg_id], by_id[pg_id]
            line.examined |= complete or bool(entries)
            if entries:
                line.name = entries[-1].group
                line.latest_ns = max(line.latest_ns, entries[-1].time_created_ns)
            if entries or line.pending is None or line.starts:
                lost = self._overwritten(line, entries, dump)
                self._settle(line, entries, lost, now, wall_ns)
        self._wall_ahead, self._entries_read_at = wall_ns / 1e9 - now, now
        self._link()

    def activity(self, name: str, now: float, progress_at: float) -> Activity | None:
        """None where it cannot be told. ``progress_at`` is the rank's, over all its recorders."""
        if self.confirmed_at is None:
            return None
        if name not in self._links:
            if any(line.looks_busy for line in self._unnamed):
                return None
            return Activity(completed=None if self._unnamed else 0)
        line = self._lines.get(self._links[name])
        if line is None:
            return Activity()
        seen = min(self.seen(now), self.confirmed_at + _UNSEEN_AGEING)
        if line.pending is None:
            age = 0.0 if line.waiting_since is None else seen - line.waiting_since
            return Activity(self._estimate(line), line.most_completed, age)
        pending = [op for op in line.pending if not _has_failed(op, progress_at)]
        if not pending:
            return Activity(0, line.most_completed)
        oldest = min(pending, key=lambda op: op.started)
        return Activity(len(pending), line.most_completed, seen - oldest.started, oldest.timeout)

    def seen(self, now: float) -> float:
        """Time stands still during a rest, so that no rank looks quiet for not being read."""
        return now if self.confirmed_at is None else max(now - self.rest, self.confirmed_at)

    def without_progress(self, now: float) -> float:
        return self.seen(now) - self.progress_at

    def busy_groups(self) -> set[str]:
        """By status alone, which is of one moment. A dump's entries are from a later one."""
        lines = ((name, self._lines.get(pg_id)) for name, pg_id in self._links.items())
        return {name for name, line in lines if line and line.enqueued > line.completed}

    def names(self) -> dict[int, str]:
        return {pg_id: name for name, pg_id in self._links.items()}

    def is_exact(self, name: str) -> bool:
        """Whether the group's status has stood still since its entries were read."""
        line = self._lines.get(self._links.get(name, -1))
        return line is not None and line.pending is not None

    def enqueued(self, name: str) -> int | None:
        line = self._lines.get(self._links.get(name, -1))
        return line.enqueued if line else None

    @property
    def has_new_ids(self) -> bool:
        """Status shows a group that only entries can name."""
        return any(not line.examined for line in self._unnamed)

    @property
    def has_unlinked_groups(self) -> bool:
        return not self._groups.keys() <= self._links.keys()

    @property
    def looks_busy(self) -> bool:
        """In a live group. One that was destroyed can stay unfinished for good."""
        return any(self._lines[i].looks_busy for i in self._links.values() if i in self._lines)

    @property
    def has_pending(self) -> bool:
        return any(line.pending for line in self._current())

    def unverified_since(self, *, busy: bool) -> float | None:
        """When the longest-standing status that entries have not confirmed came about."""
        return min(
            (
                line.changed_at
                for line in self._current()
                if line.pending is None and (line.looks_busy or not busy)
            ),
            default=None,
        )

    def _date_back(self, since: float) -> None:
        """Once, and only if nothing has moved since our first look, whoever answered that."""
        first_look, self._undated = self._undated, None
        if self.progress_at == self.changed_at == first_look and since < self.changed_at:
            self.progress_at = self.changed_at = since
            for line in self._lines.values():
                line.changed_at = since
                if line.waiting_since == first_look:
                    line.waiting_since = since

    def _current(self) -> list[_Line]:
        linked = [self._lines[i] for i in self._links.values() if i in self._lines]
        return linked + self._unnamed

    def _count(self, number: int) -> int:
        return number + 1 if self.kind == "hook" else max(number, 0)

    def _estimate(self, line: _Line) -> int:
        backlog = line.enqueued - line.completed
        if self.kind == "device" and not 0 <= backlog <= _PLAUSIBLE_BACKLOG:
            return 1
        return max(backlog, 0)

    def _settle(
        self, line: _Line, entries: Sequence[Entry], lost: int, now: float, wall_ns: int
    ) -> None:
        unfinished = [entry for entry in entries if not entry.is_finished]
        since = now if line.waiting_since is None else line.waiting_since
        # Wall-clock times are converted once, so a later step of that clock changes no age.
        starts = {
            e.record_id: line.starts.get(e.record_id, self._start_of(e, now, wall_ns, since))
            for e in unfinished
        }
        if line.pending is not None and line.starts.keys() - starts.keys():
            self.progress_at = now  # a receive can finish without moving the status
        pending = [
            _Operation(starts[e.record_id], e.timeout_ms / 1000 if e.timeout_ms else None, e.is_p2p)
            for e in unfinished
        ]
        pending += [_Operation(min([since, *starts.values()]))] * lost
        line.pending, line.starts = pending, starts
        line.waiting_since = min((op.started for op in pending), default=None)

    def _start_of(self, entry: Entry, now: float, wall_ns: int, by_status: float) -> float:
        """If the wall clock was set since the last read, the entry may be from before or after."""
        start = now - (wall_ns - entry.time_created_ns) / 1e9
        if self._wall_ahead is not None:
            as_before = entry.time_created_ns / 1e9 - self._wall_ahead
            if abs(as_before - start) > _CLOCKS_AGREE:
                start = max((t for t in (start, as_before) if t < now + _CLOCKS_AGREE), default=now)
        if start < self._entries_read_at - _READ_TAKES_AT_MOST:
            return by_status  # that read would have had it, so its stamp is from another clock
        return min(start, now)

    def _forget(self) -> None:
        """Drop the oldest lines that are at rest and belong to no live group that we know of."""
        excess = len(self._lines) - len(self._groups) - _SPARE_LINES
        if excess <= 0:
            return
        linked = set(self._links.values())
        at_rest = [
            pg_id
            for pg_id, line in self._lines.items()
            if pg_id not in linked
            and line.enqueued == line.completed
            and (pg_id in self._retired_ids or line.name not in self._groups)
        ]
        for pg_id in sorted(at_rest)[:excess]:
            del self._lines[pg_id]
            self._forgotten_up_to = max(self._forgotten_up_to, pg_id)
        self._retired_ids &= self._lines.keys()
        self._link()

    def _overwritten(self, line: _Line, entries: Sequence[Entry], dump: Dump) -> int:
        """Operations that status calls unfinished, but that the ring has already dropped."""
        if not entries:
            return self._estimate(line)
        if any(entry.is_finished for entry in entries):
            return 0
        first = entries[0]
        if self.kind != "hook" and dump.entries[0].record_id == 0:
            return 0  # the ring is whole, and a monitored barrier skips numbers
        if self.kind == "device" and first.p2p_seq_id:
            return 0  # its status mixes two numberings
        number = first.collective_seq_id + first.p2p_seq_id
        # Older Gloo numbers sends and receives too, and never reports them as completed. They
        # explain a gap better than the ring does, unless the ring ends right at this entry.
        if self.kind == "gloo" and first.op_id > number:
            if first.record_id != dump.entries[0].record_id:
                return 0
            return max(min(first.op_id - 1 - line.completed, number - 1), 0)
        return max(number - 1 - line.completed, 0)

    def _link(self) -> None:
        """Work out which ``pg_id`` is which live group."""
        told = {
            name: backend.pg_id
            for name, group in self._groups.items()
            for backend in group.backends
            if backend.name == self.backend and backend.pg_id is not None
        }
        links: dict[str, int] = {}
        unnamed = []
        for pg_id, line in sorted(self._lines.items()):  # a later id wins a reused name
            if pg_id in self._retired_ids:
                continue
            if line.name is None:
                unnamed.append(pg_id)
            elif (group := self._groups.get(line.name)) and (
                line.name not in self._reused or line.latest_ns >= group.since_ns
            ):
                links[line.name] = pg_id
        self._links = {**links, **told}
        all_told = len(told) == len(self._groups)
        self._unnamed = [] if all_told else [self._lines[pg_id] for pg_id in unnamed]
        self._guess_by_order(unnamed)

    def _guess_by_order(self, unnamed: list[int]) -> None:
        """Name groups whose entries left the ring before we read it, where only one way fits.

        Ids rise in the order in which groups are created.
        """
        names = [name for name in self._groups if name not in self._links]
        if not names or len(names) != len(unnamed) or self.has_new_ids:
            return
        guess = {**self._links, **dict(zip(names, unnamed, strict=True))}
        in_order = [guess[name] for name in self._groups]
        if in_order == sorted(in_order):
            self._links, self._unnamed = guess, []


def _has_failed(operation: _Operation, progress_at: float) -> bool:
    """Newer torch never retires a collective that timed out, even if the script carries on.

    A receive is different: its timeout starts only when the script waits for it.
    """
    if operation.is_p2p or operation.timeout is None:
        return False
    return progress_at > operation.started + operation.timeout
