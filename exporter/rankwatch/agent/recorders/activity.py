"""What one group has in flight on one rank."""

from collections.abc import Mapping

import msgspec


class Activity(msgspec.Struct, frozen=True):
    """``completed`` is None where it cannot be told."""

    in_flight: int = 0
    completed: int | None = 0
    oldest: float = 0.0
    timeout: float | None = None
    backend: str | None = None
    """Of the oldest operation, where the group has several."""

    def stalled(self, without_progress: float | None) -> float:
        """How long it has held the rank up. A receive posted early is old, but holds nothing up."""
        return min(self.oldest, without_progress or 0.0)


def combine(parts: Mapping[str, Activity | None]) -> Activity | None:
    """``parts`` are by backend, since a group such as ``cpu:gloo,cuda:nccl`` has two recorders."""
    if len(parts) <= 1:
        return next(iter(parts.values()), None)
    known = {backend: part for backend, part in parts.items() if part}
    in_flight = sum(part.in_flight for part in known.values())
    if not in_flight and len(known) < len(parts):
        return None
    counts = [part.completed if part else None for part in parts.values()]
    backend = max(known, key=lambda name: known[name].oldest)
    return Activity(
        in_flight=in_flight,
        completed=None if None in counts else sum(count or 0 for count in counts),
        oldest=known[backend].oldest,
        timeout=known[backend].timeout,
        backend=backend,
    )
