"""Bounding how many names a worker's series go through, and not only how many they have at once.

Prometheus keeps each series for hours, so a script that makes a group at every step would fill it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

_AT_FIRST = 64
_ONE_MORE_EVERY = 60.0
_FORGET_AFTER = 3600.0


class CardinalityLimiter:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._shown: dict[str, float] = {}
        self._credit, self._credited_at = float(_AT_FIRST), clock()

    def admit(self, ranked: Iterable[str], most: int, urgent: Container[str] = ()) -> list[str]:
        """The first ``most`` that have been shown before, are urgent, or can be afforded."""
        now, admitted = self._clock(), []
        self._credit = min(self._credit + (now - self._credited_at) / _ONE_MORE_EVERY, _AT_FIRST)
        self._credited_at = now
        for name in ranked:
            if name not in self._shown and name not in urgent:
                if self._credit < 1:
                    continue
                self._credit -= 1
            admitted.append(name)
            if len(admitted) == most:
                break
        self._shown |= dict.fromkeys(admitted, now)
        self._shown = {name: at for name, at in self._shown.items() if now - at < _FORGET_AFTER}
        return admitted
