"""Limiting how many different names a worker's series use over time.

Prometheus keeps each series for hours, so a script that makes a group at every step would fill it.
"""

from collections.abc import Container, Iterable

_MAX_CREDIT = 64
_ONE_MORE_EVERY = 60.0
_FORGET_AFTER = 3600.0
# Names that come and go cannot spend the last credit, which is left for those that stay.
_RESERVE, _STAYS_AFTER = 16, 10.0


class CardinalityLimiter:
    """Each new name costs one credit."""

    def __init__(self, now: float) -> None:
        self.admitted: dict[str, float] = {}
        """The names that may be exported, with when each was last in use."""
        self._refused_since: dict[str, float] = {}
        self._credit, self._credited_at = float(_MAX_CREDIT), now

    def admit(
        self, ranked: Iterable[str], limit: int, now: float, urgent: Container[str] = ()
    ) -> list[str]:
        """The first ``limit`` names that were admitted before, are urgent, or can be afforded."""
        self._credit = min(self._credit + (now - self._credited_at) / _ONE_MORE_EVERY, _MAX_CREDIT)
        self._credited_at = now
        chosen, refused = [], {}
        for name in ranked:
            if name not in self.admitted and name not in urgent:
                since = self._refused_since.get(name, now)
                if self._credit < 1 + (0 if now - since >= _STAYS_AFTER else _RESERVE):
                    refused[name] = since
                    continue
                self._credit -= 1
            chosen.append(name)
            if len(chosen) == limit:
                break
        recent = {name: at for name, at in self.admitted.items() if now - at < _FORGET_AFTER}
        self.admitted, self._refused_since = recent | dict.fromkeys(chosen, now), refused
        return chosen
