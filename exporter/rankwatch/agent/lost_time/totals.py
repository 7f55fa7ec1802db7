"""A job's lost time so far, as it is exported, saved and sent to other agents."""

from typing import Annotated

import msgspec

from rankwatch.catalogue import Loss
from rankwatch.records.bounds import Amount

_UTC = Annotated[str, msgspec.Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ\Z")]


class Totals(msgspec.Struct, frozen=True):
    """In rank-seconds. It travels between agents, so a field is only ever added."""

    since: _UTC
    counted: Amount = 0.0
    lost: dict[Loss, Amount] = {}
    next_start: Loss = Loss.STARTUP
    """What the time until an attempt's first step counts as."""
    is_training: bool = False
    """Whether the latest attempt has got that far."""
    is_hung: bool = False
    behind: Amount = 0.0
    """How many of the latest seconds are not counted yet, since their cause is not known."""

    def __post_init__(self) -> None:
        if sum(self.lost.values()) > self.counted * (1 + 1e-9):
            raise ValueError("more time is lost than was counted")

    def supersedes(self, other: "Totals | None") -> bool:
        """Copies are never added up: the one with the longest history replaces the others."""
        return other is None or (self.since, -self.counted) < (other.since, -other.counted)
