"""Why a request failed, in our own words, because the SDK's may quote a header or the endpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    reason: str
    fix: str = ""
    is_final: bool = False
    """Whether the same request would fail again."""
    answer: str = ""
    """What the collector gave as its reason. It may quote a secret."""
    is_rejection: bool = False
    """Whether the collector was reached, and would not take the data."""
    is_partial: bool = False
    """Whether it took the rest of the request, which must then not be sent again."""


TIMED_OUT = Failure("it does not answer in time")
