"""The probe's samples of its training thread's stack."""

import msgspec

from rankwatch.records import JSON_ERRORS, RecordError
from rankwatch.records.bounds import Amount, Count, Instant, Int64

Stack = tuple[Count, ...]
"""A function's number and then a line, for each frame. The innermost is first."""


class StackSample(msgspec.Struct, frozen=True, array_like=True, gc=False):
    seconds: Amount
    """The time that it stands for."""
    in_gc: Amount
    """How much of that the garbage collector took."""
    at: Instant
    steps: Count | None
    """The steps so far, where they are declared or an optimizer shows them."""
    calls: Int64
    """Otherwise the collectives that were called, and the CUDA graphs that were replayed."""
    phase: str | None
    is_asleep: bool
    """Whether it sleeps in the kernel. This is told only inside torch, and not on a GPU."""
    stacks: tuple[Stack, ...]
    """Its own, and then those of the other threads if it may be waiting for one of them."""


class StackSamples(msgspec.Struct, frozen=True, array_like=True, gc=False):
    first_function: Count
    functions: tuple[tuple[str, str], ...]
    """The names and files of the functions from that number on."""
    optimizer_steps: tuple[Instant, Count] | None
    """When the latest was, and how many there have been."""
    samples: tuple[StackSample, ...]


_decoder = msgspec.json.Decoder(StackSamples)


def read_samples(data: bytes) -> StackSamples:
    try:
        return _decoder.decode(data)
    except JSON_ERRORS as error:
        raise RecordError(f"not samples of a stack: {str(error)[:200]}") from None
