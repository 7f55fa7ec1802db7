"""The pauses of single ranks that hold up the whole job: checkpoints, and stalls of their input."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec
from msgspec.structs import replace

from rankwatch.catalogue import Loss, ThreadActivity
from rankwatch.records.bounds import Amount

_HEARTBEAT = 1.0
_SOLID, _SHORTEST_STALL = 0.9, 1.5
_MAX_UNCOUNTED = 10.0
MAX_KEPT = 128
_SAVING, _LOADING = ThreadActivity.CHECKPOINT, ThreadActivity.INPUT
_Time = Annotated[float, msgspec.Meta(ge=-1e10, le=1e10)]


class Pause(msgspec.Struct, frozen=True):
    """``seconds`` were lost between ``start`` and ``end``, which are known only to a heartbeat."""

    cause: Loss
    start: _Time
    end: _Time
    seconds: Amount

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    def shifted(self, by: float) -> "Pause":
        return replace(self, start=self.start + by, end=self.end + by)

    def after(self, earlier: "Pause | None") -> "Pause":
        if earlier is None:
            return self
        return replace(self, start=earlier.start, seconds=earlier.seconds + self.seconds)

    def coincides(self, other: "Pause") -> bool:
        shared = min(self.end, other.end) - max(self.start, other.start)
        shorter = min(self.end - self.start, other.end - other.start)
        if self.cause is not other.cause and shorter < 2 * _HEARTBEAT:
            return False
        return shared > max(shorter - _HEARTBEAT, 0.1) / 2


class KnownPauses:
    def __init__(self) -> None:
        self._known: deque[Pause] = deque(maxlen=MAX_KEPT)

    def add(self, pause: Pause) -> Pause | None:
        """Returns what it adds. Ranks that pause together cost as much as the longest of them."""
        # These come from one rank alone, and would soon push out what a late host may yet report.
        if pause.cause is Loss.INPUT and pause.seconds < _SHORTEST_STALL:
            return pause
        seconds = pause.seconds - sum(one.seconds for one in self._known if one.coincides(pause))
        if seconds < 0.01:
            return None
        self._known.append(replace(pause, seconds=seconds))
        return self._known[-1]


class RankPauses:
    """Finds one rank's pauses in the growth of its time by activity."""

    def __init__(self) -> None:
        self._seen: Mapping[ThreadActivity, float] = {}
        self._at = -math.inf
        self._saving: Pause | None = None
        self._loading: Pause | None = None
        self._is_solid = self._was_still = False

    def follow(
        self, spent: Mapping[ThreadActivity, float], now: float, *, is_still: bool, is_typical: bool
    ) -> Iterator[Pause]:
        """Yields the pauses that are over.

        Among many ranks, some are always found in their DataLoader by chance. So input counts only
        where it has stopped a rank, and on the one rank that ``is_typical``.
        """
        if (elapsed := sum(spent.values()) - sum(self._seen.values())) <= 0:
            return
        start, seen = max(now - elapsed, self._at), self._seen
        self._seen, self._at = dict(spent), now
        saving = Pause(Loss.CHECKPOINT, start, now, spent[_SAVING] - seen.get(_SAVING, 0.0))
        loading = Pause(Loss.INPUT, start, now, spent[_LOADING] - seen.get(_LOADING, 0.0))
        if self._saving and not saving.seconds:
            yield self._saving
        self._saving = saving.after(self._saving) if saving.seconds else None
        is_solid, before = loading.seconds >= _SOLID * elapsed, self._loading
        if before and (is_solid or self._is_solid):
            loading, before = loading.after(before), None
        self._was_still |= is_solid and is_still
        is_endless = not is_still and loading.seconds >= _MAX_UNCOUNTED and not self._was_still
        is_over = (self._is_solid and not is_solid) or is_endless
        if (done := loading if is_over else before) and (is_typical or self._was_still):
            yield done
        self._loading = loading if loading.seconds and not is_over else None
        self._is_solid = is_solid and not is_over
        self._was_still &= self._is_solid

    def finish(self) -> Iterator[Pause]:
        if self._saving:
            yield self._saving
