"""When to read a status that has grown large, or that of a GPU's recorder while the job moves.

torch lists every group that was ever used, and all of their members, and holds the GIL meanwhile.
Such a status is read within a budget while the rank makes progress, and every second once it is
blocked. So whatever could raise a page rests on a status that is as fresh as any other.
"""

import math
import random
from collections.abc import Iterable, Mapping

from rankwatch.agent.recorders.base import Recorder
from rankwatch.agent.recorders.requests import Read
from rankwatch.records.dump import Dump

# What a status costs the worker, in CPU seconds. A member takes about seven bytes.
_COST_PER_GROUP = 0.000004
_COST_PER_BYTE = 0.00000001
_COST_OF_SERVER = 0.003  # it takes a connection, and may go through the ring
_COSTLY = 0.001
_BUDGET = 0.0001  # of a core

# A hang is dated from the read that follows it. In a job without steps that can take an interval.
_MIN_INTERVAL, _MAX_INTERVAL = 0.75, 30.0
_READS_PER_THRESHOLD = 10
_BLOCKED = 2.0
_WHILE_MOVING, _HEARTBEAT_IS_LATE = 5.0, 2.0
_SERVER_IS_LATE = 2.0


class StatusSchedule:
    """One for all of a rank's recorders, since progress in any of them is progress of the rank."""

    def __init__(self, recorders: Mapping[str, Recorder]) -> None:
        self._recorders = recorders
        self._max_interval = _MAX_INTERVAL
        self._probe_read_at: dict[str, float] = {}
        self._step_due_at = math.inf

    def note_next_step(self, due_at: float) -> None:
        """Once a step is overdue, the status is read until it can show a blocked rank."""
        self._step_due_at = due_at

    def note_thresholds(self, thresholds: Iterable[float]) -> None:
        self._max_interval = min([_MAX_INTERVAL, *(t / _READS_PER_THRESHOLD for t in thresholds)])

    def note_read(self, recorder: Recorder, dump: Dump, size: int, *, by_probe: bool) -> None:
        """Call once the recorder has seen the status. ``size`` is of all that torch wrote."""
        tracker = recorder.in_flight
        cost = len(dump.status) * _COST_PER_GROUP + size * _COST_PER_BYTE
        if cost < _COSTLY:
            recorder.budget.status_cost = tracker.status_interval = 0.0
            return
        if by_probe:
            self._probe_read_at[recorder.backend] = tracker.confirmed_at or 0.0
        interval = (cost if by_probe else cost + _COST_OF_SERVER) / _BUDGET
        recorder.budget.status_cost = cost
        # The interval varies, so that the reads cannot fall into step with training.
        tracker.status_interval = min(interval, self._max_interval) * random.uniform(0.8, 1)

    def may_skip(self, recorder: Recorder, now: float) -> bool:
        """Whether the probe may leave the status unread if the sequence numbers are moving."""
        read_at = recorder.in_flight.confirmed_at
        return read_at is not None and now - read_at < self._while_moving

    def note_skip(self, recorder: Recorder) -> None:
        recorder.in_flight.unread_for = self._while_moving + _HEARTBEAT_IS_LATE

    @property
    def _while_moving(self) -> float:
        return min(_WHILE_MOVING, self._max_interval)

    def is_due_by_server(self, recorder: Recorder, now: float) -> bool:
        return bool(recorder.in_flight.status_interval) and self._overdue(recorder, now) >= 0

    def is_due_by_probe(self, recorder: Recorder, now: float) -> bool:
        tracker = recorder.in_flight
        if not tracker.status_interval:
            return True
        # The probe steps in when the server is late, since a read that queries the GPU blocks it.
        grace = _SERVER_IS_LATE if recorder.server_request(Read.STATUS) else 0
        if self._overdue(recorder, now) >= grace:
            return True
        # The probe must see a standstill once, to tell an agent that starts later how old it is.
        is_unseen = self._probe_read_at.get(recorder.backend, 0.0) < tracker.changed_at
        return is_unseen and tracker.seen_until(now) - tracker.changed_at >= self._max_interval

    def _is_blocked(self, now: float) -> bool:
        trackers = [one.in_flight for one in self._recorders.values()]
        is_still = min(one.without_progress(now) for one in trackers) >= _BLOCKED
        return is_still and any(one.looks_busy for one in trackers)

    def _overdue(self, recorder: Recorder, now: float) -> float:
        tracker, read_at = recorder.in_flight, recorder.in_flight.confirmed_at or 0.0
        wait = 0.0 if self._is_blocked(now) else min(tracker.status_interval, self._max_interval)
        if read_at < self._step_due_at + _BLOCKED + _MIN_INTERVAL:
            wait = min(wait, self._step_due_at - read_at)
        return now - read_at - max(wait, _MIN_INTERVAL)
