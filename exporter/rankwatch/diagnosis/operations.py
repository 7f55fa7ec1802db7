"""What torch's operations mean: which are the same, and what all members must agree on."""

import functools
import math
import re

from rankwatch.records.dump import Sizes
from rankwatch.records.snapshot import Call

Signature = tuple[str | None, int | None, str | None]
"""The op, its number of elements and its dtype, each None where members may differ."""

_SPELLING = re.compile(r"^_+|_(base|oop|single|into_tensor|tensor)\b|_(into_)?tensor(?=_)")
_SAME_SIZE = {"all_reduce", "broadcast", "reduce", "reduce_scatter"}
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
    dtype = ",".join(sorted(set(call.dtypes))) if inputs or outputs else ""
    if op in _SAME_SIZE:
        return op, inputs or outputs or None, dtype or None
    if op == "all_gather":  # when it gathers into a list, the inputs may differ in size
        is_even = call.op != "all_gather" or len(call.outputs) < 2
        return op, (inputs if is_even else outputs) or None, dtype or None
    return op or None, None, (dtype or None) if op in _OWN_SIZE else None


def numbered(op: str, seq: int) -> str:
    """``seq`` is 0, and is left out, if the recorder's numbers do not compare across ranks."""
    return f"{op} #{seq}" if seq else op


def shapes(call: Call) -> str:
    """``Float[8, 16]``"""
    sizes = call.inputs or call.outputs
    shown = [str(list(size)) for size in sizes[:3]] + ["..."] * (len(sizes) > 3)
    return "".join(call.dtypes[:1]) + " ".join(shown)


def _elements(sizes: Sizes) -> int:
    return sum(math.prod(size[:64]) for size in sizes)
