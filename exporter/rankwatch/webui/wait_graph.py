"""The picture of a verdict: where the trouble is at the top, and below it who waits behind that.

It is a tree of boxes, which the stylesheet lays out, so that it fits any width.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankwatch.diagnosis.verdict import Cause, Culprit, Link, Verdict
from rankwatch.ranks import from_ranges, in_words

_MAX_WAITS, _MAX_SIDE_BY_SIDE, _MAX_IN_LOOP = 32, 6, 8


@dataclass
class Box:
    ranks: frozenset[int]
    title: str
    lines: list[str]
    is_culprit: bool = False
    behind: list[Box] = field(default_factory=list)
    """The waits for its ranks."""


@dataclass
class Root:
    """What the waits lead to. ``shape`` is ``row``, ``loop`` or ``sides``."""

    shape: str
    boxes: list[Box]
    behind: list[Box] = field(default_factory=list)


@dataclass(frozen=True)
class Picture:
    roots: list[Root]
    left_out: int
    """How many of the waits have no box."""


@dataclass(frozen=True)
class _Wait:
    waiters: frozenset[int]
    awaited: frozenset[int]
    link: Link

    def box(self, named: Sequence[Culprit] = ()) -> Box:
        # The link's own sentence has the group's name as the summary gives it.
        rest = re.sub(r"^ranks? .*? waits? in ", "", self.link.text)
        lines = [f"{'wait' if len(self.waiters) > 1 else 'waits'} in {rest}"]
        own = [found for found in named if found.rank in self.waiters]
        return Box(self.waiters, in_words(self.waiters, limit=4), lines + _places(own), bool(own))


def draw(verdict: Verdict) -> Picture | None:
    named = verdict.culprits or verdict.suspects
    waits = [_Wait(ranks_of(w.waiters), ranks_of(w.awaited), w) for w in verdict.waits[:_MAX_WAITS]]
    by_cause = defaultdict(list)
    for found in named:
        by_cause[found.cause].append(found)
    mismatched, deadlocked = by_cause.pop(Cause.MISMATCH, []), by_cause.pop(Cause.DEADLOCK, [])
    if not (waits or mismatched):
        return None
    roots = [_sides(mismatched, waits)] if mismatched else []
    roots += _loops(deadlocked, waits)
    if by_cause:
        roots.append(Root("row", _culprit_boxes(itertools.chain(*by_cause.values()))))
    shown = frozenset[int]().union(*(box.ranks for root in roots for box in root.boxes))
    rest = [replace(wait, waiters=wait.waiters - shown) for wait in waits if wait.waiters - shown]
    for root in roots:
        _attach(root.behind, frozenset[int]().union(*(box.ranks for box in root.boxes)), rest)
    while rest:  # these lead to no culprit
        ends = (w for w in rest if not any(w.awaited & other.waiters for other in rest))
        rest.remove(end := next(ends, rest[0]))
        roots.append(Root("row", [end.box()]))
        _attach(roots[-1].behind, end.waiters, rest)
    return Picture(roots, len(verdict.waits) - len(waits))


def _attach(behind: list[Box], ranks: frozenset[int], waits: list[_Wait]) -> None:
    """Move out of ``waits`` all that lead to these ranks, each as near to them as it can be."""
    queue = [(behind, ranks)]
    for boxes, awaited in queue:
        for wait in [wait for wait in waits if wait.awaited & awaited]:
            waits.remove(wait)
            boxes.append(wait.box())
            queue.append((boxes[-1].behind, wait.waiters))


def _culprit_boxes(named: Iterable[Culprit]) -> list[Box]:
    alike = defaultdict(list)
    for found in named:
        alike[found.cause, found.site].append(found)
    return _at_most(_MAX_SIDE_BY_SIDE, [_culprit_box(same) for same in alike.values()])


def _culprit_box(alike: Sequence[Culprit], what: str | None = None) -> Box:
    ranks, first = frozenset(found.rank for found in alike), alike[0]
    title = in_words(ranks, limit=4) + ("" if what else f": {first.cause.value}")
    return Box(ranks, title, [*filter(None, [what or first.error]), *_places(alike)], True)


def _sides(named: Sequence[Culprit], waits: Sequence[_Wait]) -> Root:
    """Of the first mismatch. The waits for the ranks of any other are drawn by themselves."""
    first = named[0]
    named = [found for found in named if (found.group, found.seq) == (first.group, first.seq)]
    there = [w for w in waits if (w.link.group, w.link.seq) == (first.group, first.seq)]
    boxes = [wait.box(named) for wait in there]
    unseen = defaultdict(list)  # a call that has finished, or was aborted, is not among the waits
    for found in named:
        if not any(found.rank in wait.waiters for wait in there):
            unseen[f"called {found.op or 'another'} {found.shapes or ''}".strip()].append(found)
    boxes += [_culprit_box(alike, what) for what, alike in unseen.items()]
    if len(boxes) == 1:
        said = re.search(r", where (ranks? .*?) (called [^;]*)", first.evidence)
        title, what = said.groups() if said else ("the other ranks", "made a different call")
        boxes.append(Box(frozenset(), title, [what]))
    boxes.sort(key=lambda box: not box.is_culprit)
    return Root("sides", _at_most(_MAX_SIDE_BY_SIDE, boxes))


def _loops(named: Sequence[Culprit], waits: Sequence[_Wait]) -> list[Root]:
    ranks = frozenset(found.rank for found in named)
    inner = [replace(wait, waiters=wait.waiters & ranks) for wait in waits if wait.waiters & ranks]
    unseen = ranks.difference(*(wait.waiters for wait in inner))
    # Where a call does not say whom it needs, the engine found that it needs all the others.
    inner = [w if w.awaited else replace(w, awaited=ranks - w.waiters) for w in inner]
    roots: list[Root] = []
    while inner:
        is_closed, path = max((_walk(w, inner) for w in inner), key=lambda r: (r[0], len(r[1])))
        boxes = [wait.box(named) for wait in path]
        if not is_closed and (roots or not unseen):
            break
        if not is_closed:  # the verdict lists only some of a long loop's waits
            boxes.append(_more(unseen))
        roots.append(Root("loop", _at_most(_MAX_IN_LOOP, boxes)))
        inner = [wait for wait in inner if wait not in path]
    return roots or ([Root("row", _culprit_boxes(named))] if named else [])


def _walk(start: _Wait, waits: Sequence[_Wait]) -> tuple[bool, list[_Wait]]:
    """Follow the waits from one. Returns whether they lead back to it, and those on the way."""
    path = [start]
    while not (path[1:] and path[-1].awaited & start.waiters):
        further = (wait for wait in waits if wait.waiters & path[-1].awaited)
        following = next((w for w in further if not any(w is seen for seen in path)), None)
        if following is None:
            return False, path
        path.append(following)
    return True, path


def _at_most(limit: int, boxes: list[Box]) -> list[Box]:
    if len(boxes) <= limit:
        return boxes
    rest = frozenset[int]().union(*(box.ranks for box in boxes[limit - 1 :]))
    return [*boxes[: limit - 1], _more(rest)]


def _more(ranks: frozenset[int]) -> Box:
    return Box(ranks, in_words(ranks, limit=4), ["not drawn one by one"], True)


def _places(named: Sequence[Culprit]) -> list[str]:
    sites = sorted({found.site for found in named if found.site})
    hosts = sorted({found.host for found in named if found.host})
    listed = [(word, found) for word, found in (("at", sites), ("on", hosts)) if found]
    parts = [f"{word} {', '.join(all_[:3])}{', ...' * (len(all_) > 3)}" for word, all_ in listed]
    return [" ".join(parts)] if parts else []


def ranks_of(ranges: str) -> frozenset[int]:
    """A group with a stride has more ranges than ``from_ranges`` takes in one text."""
    return frozenset[int]().union(*(from_ranges(part) for part in ranges.split(",") if part))
