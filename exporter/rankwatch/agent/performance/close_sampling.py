"""When ranks may be sampled closely, which costs each of them about 0.6% of a core."""

import collections
import math
from collections.abc import Mapping

from rankwatch.catalogue import STRAGGLER_THRESHOLD
from rankwatch.diagnosis import uneven
from rankwatch.diagnosis.uneven import StepWaits

_MAX_CREDIT, _INCOME = 9.0, 0.01
_SURVEY_EVERY, _SURVEY_FOR, _SURVEYED_STEPS = 600.0, 20.0, 2 * uneven.MIN_STEPS
_MAX_OPEN_STEPS = 256
SHORTEST_SURVEYED_STEP = 0.1
# A longer step has enough samples at the usual rate. A shorter one is measured only in a survey.
_LONG_STEP, _FEWEST_SURVEYED_STEPS = 1.5, 30


class Allowance:
    """The seconds that may go into following up weak hints of a straggler.

    Where ranks wait a lot, chance gives such a hint every minute.
    """

    def __init__(self) -> None:
        self._credit, self._charged_at = _MAX_CREDIT, math.inf

    @property
    def is_spent(self) -> bool:
        return self._credit <= 0

    def charge(self, now: float, share_of_ranks: float) -> None:
        elapsed, self._charged_at = max(now - self._charged_at, 0.0), now
        credit = self._credit + elapsed * (_INCOME - share_of_ranks)
        self._credit = max(min(credit, _MAX_CREDIT), -_MAX_CREDIT)


class Survey:
    """Measuring single steps on every rank. Short steps need close sampling, so that is done only
    now and then, and only where ranks wait enough for it to matter."""

    def __init__(self) -> None:
        self._open: dict[int, StepWaits] = {}
        self._steps: collections.deque[StepWaits] = collections.deque(maxlen=_SURVEYED_STEPS)
        self._began, self._lasts, self._held = -math.inf, _SURVEY_FOR, 0.0

    def add(self, steps: Mapping[int, StepWaits]) -> None:
        for step, waits in steps.items():
            self._open[step] = self._open[step].merge(waits) if step in self._open else waits

    def is_on(self, now: float) -> bool:
        return now - self._began < self._lasts and len(self._steps) < _SURVEYED_STEPS

    def update(self, now: float, ranks: int, held: float) -> float | None:
        """``held`` is the share of time that a typical rank waits. Returns the share lost."""
        for step, waits in list(self._open.items()):
            if waits.ranks >= ranks or len(self._open) > _MAX_OPEN_STEPS:
                self._steps.extend([waits] * (waits.ranks >= ranks > 1))
                del self._open[step]
        length = sum(one.seconds / one.ranks for one in self._steps) / max(len(self._steps), 1)
        self._lasts = max(_SURVEY_FOR, _FEWEST_SURVEYED_STEPS * length * (length < _LONG_STEP))
        has_changed = abs(held - self._held) > STRAGGLER_THRESHOLD
        is_due = now - self._began >= (3 * _SURVEY_FOR if has_changed else _SURVEY_EVERY)
        if is_due and (has_changed or held > STRAGGLER_THRESHOLD):
            self._steps.clear()
            self._began, self._held = now if held > STRAGGLER_THRESHOLD else -math.inf, held
        return uneven.lost(self._steps) if len(self._steps) >= uneven.MIN_STEPS else None
