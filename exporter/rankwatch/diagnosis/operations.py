"""What torch's operations mean: which are the same, and what all members must agree on."""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from rankwatch.records.dump import Sizes
from rankwatch.records.snapshot import Call


class Signature(NamedTuple):
    """What the members of a collective must agree on. Each part is None where they may differ."""

    op: str | None
    elements: int | None = None
    dtype: str | None = None
    output_elements: int | None = None
    output_dtype: str | None = None
    parts: tuple[int, ...] | None = None
    """Of a coalesced operation: each tensor's size, or the size and checksum of its batch."""


UNKNOWN_OP = "collective"

_SPELLING = re.compile(r"^_+|_(base|oop|single|into_tensor|tensor)\b|_(into_)?tensor(?=_)")
_SAME_SIZE = {"all_reduce", "broadcast", "reduce", "reduce_scatter"}
_SAME_OUTPUT = {"all_reduce", "all_gather", "reduce_scatter"}
_OWN_SIZE = {"all_to_all", "gather", "scatter"}
_NEEDS_EVERYONE = {"all_reduce", "all_gather", "reduce_scatter", "barrier"}


@functools.lru_cache(maxsize=1024)
def kind(op: str) -> str:
    """``_allgather_base`` and ``all_gather_into_tensor`` are both ``all_gather``."""
    plain = _SPELLING.sub("", op.lower())
    plain = re.sub(r"^all_?(reduce|gather|to)_?", r"all_\1_", plain).rstrip("_")
    return "barrier" if plain.endswith("barrier") else plain


def needs_everyone(op: str) -> bool:
    """Whether a member can finish it only once all have entered. A broadcast's root need not."""
    return kind(op) in _NEEDS_EVERYONE


@functools.lru_cache(maxsize=65536)
def signature(call: Call) -> Signature:
    op, inputs, outputs = kind(call.op), _elements(call.inputs), _elements(call.outputs)
    # An "_oop" is a member of a batch whose closing entry is not in the dump.
    if call.op == UNKNOWN_OP or call.op.endswith("_oop"):
        return Signature(None)
    if call.batch:
        return Signature(op, parts=(call.batch.size, call.batch.checksum))
    plain, dtype = op.removesuffix("_coalesced"), _dtype(call.dtypes) if inputs or outputs else None
    if plain in _SAME_SIZE:
        elements = inputs or outputs
    elif plain == "all_gather":  # when it gathers into a list, the inputs may differ in size
        elements = inputs if call.op != "all_gather" or len(call.outputs) < 2 else outputs
    else:
        return Signature(op or None, dtype=dtype if plain in _OWN_SIZE else None)
    # Only a root has the output of a reduce, and a list may be scattered unevenly.
    is_shared = plain in _SAME_OUTPUT and call.op != "reduce_scatter" and outputs > 0
    return Signature(
        op,
        elements or None,
        dtype,
        outputs if is_shared else None,
        _dtype(call.output_dtypes or call.dtypes) if is_shared else None,
        tuple(_elements((size,)) for size in call.inputs) or None if plain != op else None,
    )


def numbered(op: str, seq: int) -> str:
    """``seq`` is 0, and is left out, if the recorder's numbers do not compare across ranks."""
    return f"{op} #{seq}" if seq else op


def shapes(call: Call) -> str:
    """``Float[8, 16]``"""
    return _tensors(call.dtypes, call.inputs or call.outputs)


def contrast(call: Call, other: Call) -> str:
    """Its shapes, and more where these would not show how it differs from the other call."""
    own, theirs = signature(call), signature(other)
    if own[:3] != theirs[:3] or own == theirs:
        return shapes(call)
    if own.parts == theirs.parts:
        return f"{shapes(call)} into {_tensors(call.output_dtypes or call.dtypes, call.outputs)}"
    parts = _parts(call)
    for number, (part, other_part) in enumerate(zip(parts, _parts(other), strict=False), 1):
        if part != other_part:
            return f"with {part} as part {number}"
    count = call.batch.size if call.batch else len(parts)
    is_same_count = call.batch and other.batch and call.batch.size == other.batch.size
    return f"with {count} part{'s' * (count != 1)}" + " of its own sizes" * bool(is_same_count)


def _parts(call: Call) -> list[str]:
    if call.batch:
        return [f"{member.op} {shapes(member)}".rstrip() for member in call.batch.members]
    return [_tensors(call.dtypes, (size,)) for size in call.inputs]


def _tensors(dtypes: Sequence[str], sizes: Sizes) -> str:
    shown = [str(list(size)) for size in sizes[:3]] + ["..."] * (len(sizes) > 3)
    return "".join(dtypes[:1]) + " ".join(shown)


def _dtype(dtypes: Sequence[str]) -> str | None:
    return ",".join(sorted(set(dtypes))) or None


def _elements(sizes: Sizes) -> int:
    return sum(math.prod(size[:64]) for size in sizes)
