"""Why a request failed, in our own words, because the SDK's may quote a header or the endpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    reason: str
    fix: str = ""
    is_final: bool = False
    """Whether the same request would fail again."""


TIMED_OUT = Failure("it does not answer in time")
