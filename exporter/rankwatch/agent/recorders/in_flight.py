"""What is in flight in one of a worker's recorders. The metrics and the snapshots both read this.

The status is cheap and read all the time, but gives only estimates: sends and receives advance it,
and operations finish out of order. Entries are exact, but costly. So a group's count comes from its
entries for as long as its status has not moved since they were read, and from the status otherwise.
A CPU goes on enqueuing behind a GPU that is stuck. That leaves the oldest entries as they were.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from rankwatch.agent.recorders.activity import Activity
from rankwatch.records.dump import Dump, Entry
from rankwatch.records.journal import Group
from rankwatch.records.snapshot import Track
from rankwatch.records.tracks import Operation, Recording, Script, reduce

# An operation stops ageing this long after the last read that could have shown it finished.
_MAX_UNCONFIRMED = 4.0
# The status lists every group that the process ever used. This many dead ones are remembered.
_SPARE_IDS = 1000
# Of a larger ring, only this many finished operations of each group are kept.
_HISTORY = 2000
_CLOCK_TOLERANCE = 1.0
_MAX_READ_TIME = 60.0


class Counts(NamedTuple):
    """A group's status, counted from 0. ``backlog`` is the estimate of what is in flight."""

    enqueued: int = 0
    completed: int = 0
    backlog: int = 0
    started: int = 0
    """When it moves, entries that were read as not started are out of date."""


class GroupEntries(NamedTuple):
    """``overwritten`` counts the unfinished operations that have already left the ring."""

    newest: Entry
    unfinished: Sequence[Entry]
    overwritten: int


@dataclass(frozen=True)
class Ring:
    """One read of entries, with ``counts`` and ``groups`` by ``pg_id``."""

    dump: Dump
    operations: Sequence[Operation]
    counts: Mapping[int, Counts]
    groups: Mapping[int, GroupEntries]
    is_complete: bool
    """False if it lists only the unfinished entries."""
    has_frames: bool


@dataclass(frozen=True)
class _Pending:
    started: float
    created_ns: int = 0
    timeout: float | None = None
    is_p2p: bool = False

    def has_timed_out(self, progress_at: float) -> bool:
        """A collective that timed out stays unfinished, even if the script carries on.

        A receive is different: its timeout starts only when the script waits for it.
        """
        return not self.is_p2p and progress_at > self.started + (self.timeout or math.inf)


@dataclass
class _GroupState:
    """One ``pg_id``. ``pending`` is None while the entries may not show its oldest operation."""

    changed_at: float
    progress_at: float = -math.inf
    counts: Counts = field(default_factory=Counts)
    max_completed: int = 0
    waiting_since: float | None = None
    name: str | None = None
    newest_ns: int = 0
    was_looked_up: bool = False
    pending: list[_Pending] | None = None
    starts: dict[int, float] = field(default_factory=dict)
    counts_when_read: Counts = field(default_factory=Counts)

    @property
    def is_verified(self) -> bool:
        return self.pending is not None and self.counts == self.counts_when_read

    @property
    def is_level(self) -> bool:
        return self.counts.enqueued == self.counts.completed

    @property
    def looks_busy(self) -> bool:
        return not self.is_level if self.pending is None else bool(self.pending)


class InFlightTracker:
    def __init__(self, backend: str, now: float) -> None:
        self.changed_at = self.progress_at = now
        self.groups_changed_at = -math.inf
        self.confirmed_at: float | None = None
        """When the status was last read."""
        self.status_interval = 0.0
        """How long a large status may go unread. 0 for one that comes with every heartbeat."""
        self.unread_for = 0.0
        """The same for a status that is left unread while the sequence numbers move."""
        self.recording = Recording({})
        """The latest entries, reduced to what a snapshot needs. A dump is too large to keep."""
        self.script = Script()
        self._backend = backend
        self._background: Container[str] = ()
        self._other_progress_at = now
        self._states: dict[int, _GroupState] = {}
        self._groups: Mapping[str, Group] = {}
        self._renewed_since: Mapping[str, int] = {}
        self._ids: dict[str, int] = {}
        self._unnamed: list[_GroupState] = []
        self._dead_ids: set[int] = set()
        self._forgotten_up_to = -1
        self._recorded: tuple[object, Mapping[str, Group]] = None, {}
        self._has_frames = False
        self._wall_clock_ahead: float | None = None
        self._entries_read_at = -math.inf
        self._first_read_at: float | None = None

    # What it is told

    def observe_groups(
        self, groups: Mapping[str, Group], renewed_since: Mapping[str, int], now: float
    ) -> None:
        """``renewed_since`` has, for each name that was used before, when its new group began."""
        for name, pg_id in self._ids.items():
            if not _is_same(groups.get(name), self._groups[name]):
                self._dead_ids.add(pg_id)
        self._groups = {
            name: group
            for name, group in groups.items()
            if any(backend.name == self._backend for backend in group.backends)
        }
        self._renewed_since, self.groups_changed_at = renewed_since, now
        self._match_ids()

    def observe_status(
        self, status: Mapping[int, Counts], now: float, age: float | None = None
    ) -> None:
        """``age`` is how long the status has stood still. Only the probe knows that."""
        if self.confirmed_at is None:
            self._first_read_at = self.progress_at = self.changed_at = now
            self._other_progress_at = now
        self.confirmed_at, self.unread_for = now, 0.0
        known = len(self._states)
        for pg_id, counts in status.items():
            if (state := self._states.get(pg_id)) is None:
                if pg_id <= self._forgotten_up_to and counts.enqueued == counts.completed:
                    continue
                state = self._states[pg_id] = _GroupState(now)
            if counts == state.counts:
                continue
            if counts.completed != state.counts.completed:
                self._note_progress_in(state, now)
                state.waiting_since = None
            has_run = (counts.completed, counts.started) != (
                state.counts.completed,
                state.counts.started,
            )
            state.counts, state.pending = counts, None if has_run else state.pending or None
            if not state.is_level and state.waiting_since is None:
                state.waiting_since = now
            state.max_completed = max(state.max_completed, counts.completed)
            state.changed_at = now
            if state.name not in self._background:
                self.changed_at = now
        if age is not None:
            self._backdate(now - age)
        if len(self._states) != known:
            self._match_ids()
            self._forget_dead_ids()

    def observe_entries(self, ring: Ring, now: float, wall_ns: int) -> None:
        for pg_id, own in ring.groups.items():  # a group that is old, but was not used until now
            if own.newest.group in self._groups and pg_id <= self._forgotten_up_to:
                self._states.setdefault(pg_id, _GroupState(now, name=own.newest.group))
        self.observe_status(ring.counts, now)
        for pg_id in ring.counts.keys() & self._states.keys():
            state, found = self._states[pg_id], ring.groups.get(pg_id)
            state.was_looked_up |= ring.is_complete or found is not None
            if found:
                state.name = found.newest.group
                state.newest_ns = max(state.newest_ns, found.newest.time_created_ns)
                self._set_pending(state, found.unfinished, found.overwritten, now, wall_ns)
            elif not state.is_verified or state.starts:
                self._set_pending(state, (), state.counts.backlog, now, wall_ns)
        self._wall_clock_ahead, self._entries_read_at = wall_ns / 1e9 - now, now
        self._match_ids()
        # A read that shows the same work as the last is kept only if it has more detail.
        unfinished = [op.entries[-1].record_id for op in ring.operations if not op.is_finished]
        shown = ring.counts, unfinished
        has_more = ring.has_frames or (ring.is_complete and not self._has_frames)
        if has_more or (shown, self._groups) != self._recorded:
            newer = reduce(ring.dump, self._renewed_since, script=self.script)
            tracks = {name: track.shortened(_HISTORY) for name, track in newer.tracks.items()}
            self.recording = replace(newer, tracks=tracks).with_sites_of(self.recording)
            self._recorded, self._has_frames = (shown, self._groups), ring.has_frames

    def note_progress(self, at: float) -> None:
        """Progress that no group's status shows."""
        self._other_progress_at = max(self._other_progress_at, at)
        self.progress_at = max(self.progress_at, at)

    def set_background(self, groups: Container[str]) -> None:
        """What completes in these groups is not the rank's progress, and never was."""
        if groups != self._background:
            self._background = groups
            own = [state for state in self._states.values() if state.name not in groups]
            self.progress_at = max([self._other_progress_at, *(state.progress_at for state in own)])

    def _note_progress_in(self, state: _GroupState, now: float) -> None:
        state.progress_at = now
        if state.name not in self._background:
            self.progress_at = now

    # What it is asked. ``progress_at`` is the rank's latest progress in any of its recorders.

    def activity(self, name: str, now: float, progress_at: float) -> Activity | None:
        """None where it cannot be told."""
        if self.confirmed_at is None:
            return None
        if name not in self._ids:
            if any(state.looks_busy for state in self._unnamed):
                return None
            return Activity(completed=None if self._unnamed else 0)
        if (state := self._state(name)) is None:
            return Activity()
        seen = min(self.seen_until(now), self.confirmed_at + _MAX_UNCONFIRMED)
        if state.pending is None:
            age = 0.0 if state.waiting_since is None else seen - state.waiting_since
            return Activity(state.counts.backlog, state.max_completed, age)
        pending = [op for op in state.pending if not op.has_timed_out(progress_at)]
        if not pending:
            return Activity(0, state.max_completed)
        oldest = min(pending, key=lambda op: op.started)
        count = len(pending) + max(state.counts.backlog - state.counts_when_read.backlog, 0)
        return Activity(count, state.max_completed, seen - oldest.started, oldest.timeout)

    def track(self, name: str, progress_at: float) -> Track:
        """The group for a snapshot. It has pending operations only while they are known exactly."""
        state, track = self._state(name), self.recording.tracks.get(name, Track())
        if not _is_same(self._recorded[1].get(name), self._groups.get(name)):
            track = Track()
        if state is None or state.pending is None:
            return msgspec.structs.replace(track, entered=None, backlog=0, pending=())
        timed_out = {op.created_ns for op in state.pending if op.has_timed_out(progress_at)}
        pending = tuple(op for op in track.pending if op.order not in timed_out)
        return msgspec.structs.replace(track, pending=pending)

    def seen_until(self, now: float) -> float:
        """Ages do not grow between two reads of the status; otherwise a rank that is read rarely
        would look stalled."""
        if self.confirmed_at is None:
            return now
        return max(now - max(self.status_interval, self.unread_for), self.confirmed_at)

    def without_progress(self, now: float) -> float:
        return self.seen_until(now) - self.progress_at

    def names(self) -> dict[int, str]:
        return {pg_id: name for name, pg_id in self._ids.items()}

    def busy_groups(self) -> set[str]:
        """By the status alone, since a dump's entries and its status are of two moments."""
        live = self._live().items()
        return {name for name, state in live if state.counts.enqueued > state.counts.completed}

    def enqueued(self, name: str) -> int | None:
        return state.counts.enqueued if (state := self._state(name)) else None

    def enqueued_as_tracked(self, name: str) -> int | None:
        """The count at the moment that ``track`` shows."""
        if (state := self._state(name)) and state.pending:
            return state.counts_when_read.enqueued
        return self.enqueued(name)

    def stalled_unread(self, now: float) -> float:
        """How long work whose entries were not read has been in flight, with nothing completing."""
        unread = (s for s in (*self._live().values(), *self._unnamed) if s.pending is None)
        since = min((s.waiting_since for s in unread if s.waiting_since), default=math.inf)
        return max(self.seen_until(now) - max(since, self.progress_at), 0.0)

    @property
    def has_new_ids(self) -> bool:
        """Whether the status shows a group whose name only the entries can tell."""
        return any(not state.was_looked_up for state in self._unnamed)

    @property
    def has_unlinked_groups(self) -> bool:
        return not self._groups.keys() <= self._ids.keys()

    @property
    def looks_busy(self) -> bool:
        """Only live groups count, since one that was destroyed can stay unfinished for good."""
        return any(state.looks_busy for state in self._live().values())

    @property
    def has_pending(self) -> bool:
        return any(state.pending for state in (*self._live().values(), *self._unnamed))

    def unverified_since(self, *, busy: bool) -> float | None:
        """When the oldest change of status happened that the entries have not confirmed."""
        states = (s for s in (*self._live().values(), *self._unnamed) if not s.is_verified)
        return min((s.changed_at for s in states if s.looks_busy or not busy), default=None)

    def _state(self, name: str) -> _GroupState | None:
        return self._states.get(self._ids[name]) if name in self._ids else None

    def _live(self) -> dict[str, _GroupState]:
        return {name: self._states[i] for name, i in self._ids.items() if i in self._states}

    # Ages

    def _backdate(self, since: float) -> None:
        """An agent that starts during a hang learns its age, if nothing has moved since."""
        first_read_at, self._first_read_at = self._first_read_at, None
        if self.progress_at == self.changed_at == first_read_at and since < self.changed_at:
            self.progress_at = self.changed_at = self._other_progress_at = since
            for state in self._states.values():
                state.changed_at = state.progress_at = since
                if state.waiting_since == first_read_at:
                    state.waiting_since = since

    def _set_pending(
        self, state: _GroupState, unfinished: Sequence[Entry], lost: int, now: float, wall_ns: int
    ) -> None:
        since = now if state.waiting_since is None else state.waiting_since
        # Wall-clock times are converted once, so that setting that clock later changes no age.
        starts = {
            e.record_id: state.starts.get(e.record_id, self._start_of(e, now, wall_ns, since))
            for e in unfinished
        }
        if state.pending is not None and state.starts.keys() - starts.keys():
            self._note_progress_in(state, now)  # a receive can finish without moving the status
        pending = [
            _Pending(starts[e.record_id], e.time_created_ns, _timeout(e), e.is_p2p)
            for e in unfinished
        ]
        pending += [_Pending(min([since, *starts.values()]))] * lost
        state.pending, state.starts, state.counts_when_read = pending, starts, state.counts
        state.waiting_since = min((op.started for op in pending), default=None)

    def _start_of(self, entry: Entry, now: float, wall_ns: int, by_status: float) -> float:
        """If the wall clock was set since the last read, the entry may be from before or after."""
        start = now - (wall_ns - entry.time_created_ns) / 1e9
        if self._wall_clock_ahead is not None:
            as_before = entry.time_created_ns / 1e9 - self._wall_clock_ahead
            if abs(as_before - start) > _CLOCK_TOLERANCE:
                possible = (at for at in (start, as_before) if at < now + _CLOCK_TOLERANCE)
                start = max(possible, default=now)
        if start < self._entries_read_at - _MAX_READ_TIME:
            return by_status  # the last read would have shown it, so its timestamp is wrong
        return min(start, now)

    # Which ``pg_id`` is which live group

    def _match_ids(self) -> None:
        from_probe = {
            name: backend.pg_id
            for name, group in self._groups.items()
            for backend in group.backends
            if backend.name == self._backend and backend.pg_id is not None
        }
        from_entries, unnamed = {}, []
        for pg_id, state in sorted(self._states.items()):  # a later id wins a reused name
            if pg_id in self._dead_ids:
                continue
            if state.name is None:
                unnamed.append(pg_id)
            elif state.name in self._groups:
                is_renewed = state.name in self._renewed_since
                if not is_renewed or state.newest_ns >= self._renewed_since[state.name]:
                    from_entries[state.name] = pg_id
        self._ids = from_entries | from_probe
        are_all_known = len(from_probe) == len(self._groups)
        self._unnamed = [] if are_all_known else [self._states[pg_id] for pg_id in unnamed]
        # A group's entries may have left the ring before we read it. Ids rise in the order in
        # which groups are made, so it can still be named where only one pairing fits.
        names = [name for name in self._groups if name not in self._ids]
        if names and len(names) == len(unnamed) and not self.has_new_ids:
            guess = self._ids | dict(zip(names, unnamed, strict=True))
            in_order = [guess[name] for name in self._groups]
            if in_order == sorted(in_order):
                self._ids, self._unnamed = guess, []

    def _forget_dead_ids(self) -> None:
        """Drop the oldest that have nothing in flight and belong to no live group."""
        excess = len(self._states) - len(self._groups) - _SPARE_IDS
        if excess <= 0:
            return
        live = set(self._ids.values())
        spare = [
            pg_id
            for pg_id, state in self._states.items()
            if pg_id not in live
            and state.is_level
            and (pg_id in self._dead_ids or state.name not in self._groups)
        ]
        for pg_id in sorted(spare)[:excess]:
            del self._states[pg_id]
            self._forgotten_up_to = max(self._forgotten_up_to, pg_id)
        self._dead_ids &= self._states.keys()
        self._match_ids()


def _is_same(one: Group | None, other: Group | None) -> bool:
    return one is not None and other is not None and one.serial == other.serial


def _timeout(entry: Entry) -> float | None:
    return entry.timeout_ms / 1000 if entry.timeout_ms else None
