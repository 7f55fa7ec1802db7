"""Reducing the durations in a dump to a few running totals, which ranks can be compared by.

A duration lasts from when the GPU reaches an operation to its end, so it includes the wait for the
other members. The totals are noted at round sequence numbers, which all members have in common.
"""

import array
import bisect
import itertools
import struct
import zlib
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated

import msgspec

from rankwatch.ranks import Spans
from rankwatch.records.bounds import Count, Name
from rankwatch.records.dump import Dump, Entry, by_group

_MAX_MARKS = 64
_MIN_COLLECTIVES = 24
_MAX_GROUPS = 16
_MIN_BUCKET_ELEMENTS = 1 << 18


class Total(IntEnum):
    """Each is in seconds."""

    ELAPSED = 0
    """By the rank's own clock."""
    IN_GROUP = 1
    """The durations of this group's collectives."""
    HELD_UP = 2
    """The durations in all groups, as far as they are sure to have held up the rank's own work."""


class GroupDurations(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: Name
    spans: Spans
    first: Count
    stride: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    packed: Annotated[bytes, msgspec.Meta(max_length=4 * len(Total) * (_MAX_MARKS + 1))]
    """Each ``Total`` at every mark, as 32-bit floats, since a leader holds those of every rank."""

    @property
    def last(self) -> int:
        return self.first + (len(self.packed) // (4 * len(Total)) - 1) * self.stride

    def between(self, total: Total, begin: int, end: int) -> float:
        """From one mark to another, each given as a sequence number."""
        return self._at(total, end) - self._at(total, begin)

    def _at(self, total: Total, seq: int) -> float:
        offset = 4 * ((seq - self.first) // self.stride * len(Total) + total)
        return float(struct.unpack_from("f", self.packed, offset)[0])


class Durations(msgspec.Struct, frozen=True, array_like=True, gc=False):
    groups: Annotated[tuple[GroupDurations, ...], msgspec.Meta(max_length=_MAX_GROUPS)]
    role: int
    """The same for ranks that send to and receive from the same places: one pipeline stage."""


def reduce(dump: Dump, window: float) -> Durations | None:
    """Of the last ``window`` seconds, or of longer for a group that has few collectives in them."""
    entries = [entry for entry in dump.entries if entry.duration_ms is not None]
    if not entries:
        return None
    messages = {entry.profiling_name for entry in dump.entries if entry.is_p2p}
    if messages and not any(entry.is_p2p for entry in entries):
        return None  # a wait for another stage would pass for its own slowness
    lines = by_group(entries)
    held_up = _held_up(entries, list(lines.values()))
    latest = {name: indices for (name, _), indices in lines.items()}  # a name can be used again
    groups = []
    for name in sorted(latest, key=lambda name: -len(latest[name]))[:_MAX_GROUPS]:
        own = [(entries[i], held_up[i]) for i in latest[name] if not entries[i].is_p2p]
        config = dump.config.get(name)
        if config and (marks := _marks(own, _ended(entries[-1]) - window)):
            groups.append(GroupDurations(name, config.spans, *marks))
    role = zlib.crc32(" ".join(sorted(messages)).encode(errors="replace"))
    return Durations(tuple(groups), role) if groups else None


def _marks(own: Sequence[tuple[Entry, float]], since: float) -> tuple[int, int, bytes] | None:
    recent = sum(_ended(entry) >= since for entry, _ in own)
    own = sorted(own[-max(recent, _MIN_COLLECTIVES) :], key=lambda one: one[0].collective_seq_id)
    numbers = [entry.collective_seq_id for entry, _ in own]
    if len(numbers) < 2 or numbers[0] < 0:
        return None
    stride = 1 << ((numbers[-1] - numbers[0]) // _MAX_MARKS).bit_length()
    first, values = numbers[0] + -numbers[0] % stride, array.array("f")
    in_group = list(itertools.accumulate(_seconds(entry) for entry, _ in own))
    for seq in range(first, numbers[-1] + 1, stride):
        entry, held_up = own[index := bisect.bisect_right(numbers, seq) - 1]
        values.extend((_ended(entry) - _ended(own[0][0]), in_group[index], held_up - own[0][1]))
    return (first, stride, values.tobytes()) if values else None


def _held_up(entries: Sequence[Entry], lines: Sequence[Sequence[int]]) -> list[float]:
    """The running total at each entry.

    DDP, FSDP and their like exchange buckets while the GPU computes. A rank that is ahead then
    waits in each bucket for the same delay again, so only a step's longest wait among them counts.
    """
    seconds = [_seconds(entry) for entry in entries]
    for indices in lines:
        if not (buckets := [index for index in indices if _is_bucket(entries[index])]):
            continue
        calls = [(entries[i].profiling_name, entries[i].input_sizes) for i in buckets]
        # The rarest of the calls that are still being made comes once in a step.
        once_a_step = min(calls[len(calls) // 2 :], key=Counter(calls).__getitem__)
        longest = 0.0
        for index, call in zip(buckets, calls, strict=True):
            longest = 0.0 if call == once_a_step else longest
            seconds[index], longest = max(seconds[index] - longest, 0), max(seconds[index], longest)
    return list(itertools.accumulate(seconds))


def _is_bucket(entry: Entry) -> bool:
    """Parameters and gradients travel as large flat tensors, and activations keep their shape."""
    inputs = entry.input_sizes or ()
    is_flat = not entry.is_p2p and all(len(size) == 1 for size in inputs)
    lengths = [size[0] for size in (*inputs, *(entry.output_sizes or ())) if size]
    # The entry that closes a coalesced batch has no sizes, and is taken for a bucket too.
    return is_flat and max(lengths, default=_MIN_BUCKET_ELEMENTS) >= _MIN_BUCKET_ELEMENTS


def _seconds(entry: Entry) -> float:
    return (entry.duration_ms or 0.0) / 1000


def _ended(entry: Entry) -> float:
    """The CPU enqueues ahead of the GPU, so the time at which the end was noticed is the nearer."""
    return (entry.time_discovered_completed_ns or entry.time_created_ns) / 1e9
