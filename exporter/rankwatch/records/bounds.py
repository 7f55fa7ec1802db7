"""The values that readers accept, so that no arithmetic, encoder or loop later needs a check."""

from typing import Annotated

from msgspec import Meta

from rankwatch import ranks

MAX_NAME_LENGTH = 4096

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Rank = Annotated[int, Meta(ge=0, lt=ranks.MAX_RANKS)]
Size = Annotated[int, Meta(ge=0, le=ranks.MAX_RANKS)]
Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Instant = Annotated[float, Meta(ge=0, le=1e10)]
"""A reading of the monotonic clock, which starts near 0 when the host does."""


def count_members(spans: ranks.Spans) -> int:
    """Raises ``ValueError`` unless the spans can be those of a group."""
    count = 0
    for start, stop, step in spans:
        members = range(start, stop, step or 1)
        is_inside = members and 0 <= start < ranks.MAX_RANKS and 0 <= members[-1] < ranks.MAX_RANKS
        if not (is_inside and 0 < abs(step) < ranks.MAX_RANKS):
            raise ValueError(f"a group has a rank outside 0 to {ranks.MAX_RANKS}")
        count += len(members)
    if count > ranks.MAX_RANKS:
        raise ValueError(f"a group has more than {ranks.MAX_RANKS} members")
    return count
