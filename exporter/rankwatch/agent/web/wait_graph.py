"""Laying out the chain of waits: culprits on the right, and each wait left of what it waits for."""

from dataclasses import dataclass

from rankwatch.diagnosis.verdict import Verdict
from rankwatch.ranks import from_ranges, in_words

WIDTH, HEIGHT = 250, 52
_GAP_X, _GAP_Y = 56, 14
_MAX_CULPRITS, _MAX_WAITS = 8, 24
_LONGEST = 36


@dataclass
class Box:
    ranks: frozenset[int]
    title: str
    detail: str
    hint: str
    is_culprit: bool
    column: int = 0
    x: int = 0
    y: int = 0


@dataclass(frozen=True)
class Picture:
    boxes: list[Box]
    arrows: list[str]
    """SVG paths."""
    width: int
    height: int


def draw(verdict: Verdict) -> Picture | None:
    if not verdict.waits:
        return None
    boxes = [
        Box(
            frozenset([c.rank]),
            f"rank {c.rank}: {c.cause.value}",
            _short(c.site or c.host or ""),
            c.evidence,
            True,
        )
        for c in (verdict.culprits or verdict.suspects)[:_MAX_CULPRITS]
    ]
    pairs: list[tuple[Box, Box]] = []
    for link in verdict.waits[:_MAX_WAITS]:  # they come in order, from the culprits outwards
        waiters = from_ranges(link.waiters)
        awaited = from_ranges(link.awaited) if link.awaited else frozenset()
        number = f" #{link.seq}" if link.seq else ""
        detail = _short(f"{link.op}{number}, group {link.group}")
        box = Box(waiters, _short(in_words(waiters, limit=3)), detail, link.text, False)
        blamed = [other for other in boxes if other.is_culprit and other.ranks & awaited]
        targets = blamed or [other for other in boxes if other.ranks & awaited]
        box.column = min((target.column + 1 for target in targets), default=0)
        pairs += [(box, target) for target in targets[:4]]
        boxes.append(box)
    last = max(box.column for box in boxes)
    rows = [0] * (last + 1)
    for box in boxes:
        box.x, box.y = (last - box.column) * (WIDTH + _GAP_X), rows[box.column] * (HEIGHT + _GAP_Y)
        rows[box.column] += 1
    arrows = [_arrow(source, target) for source, target in pairs if source.column > target.column]
    return Picture(boxes, arrows, last * (WIDTH + _GAP_X) + WIDTH, max(rows) * (HEIGHT + _GAP_Y))


def _arrow(source: Box, target: Box) -> str:
    x1, y1, x2, y2 = source.x + WIDTH, source.y + HEIGHT // 2, target.x - 2, target.y + HEIGHT // 2
    middle = (x1 + x2) // 2
    return f"M{x1},{y1} C{middle},{y1} {middle},{y2} {x2},{y2}"


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
