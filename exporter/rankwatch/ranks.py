"""Sets of ranks, written compactly for programs and for people."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence

Spans = tuple[tuple[int, int, int], ...]

MAX_RANKS = 2_000_000
"""Ranks stay below this, so that a number in a file name or a request cannot exhaust memory."""


def to_spans(ranks: Sequence[int]) -> Spans:
    """Ranks as ``range`` arguments. Groups are evenly spaced, so 100,000 ranks take one span."""
    if len(ranks) > 2 and (step := ranks[1] - ranks[0]):
        even = range(ranks[0], ranks[0] + step * len(ranks), step)
        if even[-1] == ranks[-1] and list(even) == list(ranks):  # quicker than the loop below
            return ((even.start, even.stop, step),)
    found = []
    first = 0
    while first < len(ranks):
        last = min(first + 1, len(ranks) - 1)
        step = ranks[last] - ranks[first] or 1
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        found.append((ranks[first], ranks[last] + step, step))
        first = last + 1
    return tuple(found)


def from_spans(spans: Spans) -> list[int]:
    return [rank for span in spans for rank in range(*span)]


def to_ranges(ranks: Iterable[int]) -> str:
    """``2,8-1023``"""
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in _runs(ranks))


@functools.lru_cache(maxsize=1024)
def in_brief(spans: Spans, limit: int = 4) -> str:
    """``2,3``, ``0-1023`` or ``1,9,...,1017``. It is short whatever the number of ranks."""
    parts: list[str] = []
    for span in (range(*span) for span in spans[:limit]):
        if len(span) < 4:
            parts += map(str, span)
        else:
            middle = "-" if span.step == 1 else f",{span[1]},...,"
            parts.append(f"{span[0]}{middle}{span[-1]}")
    return ",".join(parts + ["..."] * (len(spans) > limit))


def from_ranges(text: str) -> frozenset[int]:
    found: set[int] = set()
    for part in text.split(",", 1000):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last < MAX_RANKS or len(found) + last - first > MAX_RANKS:
            raise ValueError("expected global ranks such as 3 or 0-7,16")
        found.update(range(first, last + 1))
    return frozenset(found)


def in_words(ranks: Iterable[int], limit: int = 8) -> str:
    """``rank 2``, ``ranks 2 and 3``, ``ranks 0-5, 7 and 9``"""
    words: list[tuple[str, int]] = []
    for a, b in _runs(ranks):
        words += [(f"{a}-{b}", b - a + 1)] if b - a > 2 else [(str(n), 1) for n in range(a, b + 1)]
    names = [name for name, _ in words[:limit]]
    if words[limit:]:
        names.append(f"{sum(count for _, count in words[limit:])} more")
    if len(names) > 1:
        return f"ranks {', '.join(names[:-1])} and {names[-1]}"
    return f"rank{'s' * (words[0][1] > 1)} {names[0]}" if words else "no rank"


def _runs(ranks: Iterable[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return runs


def by_reason(errors: Mapping[int, str]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, why in errors.items():
        ranks.setdefault(why, []).append(rank)
    return ranks
