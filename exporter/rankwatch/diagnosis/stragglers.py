"""Who slows a job down.

In a job that moves in step, the rank that the others wait for is the one that waits least. A rank
that is late only because it waited in another group has waited too, so it does not stand out. Each
rank measures its own waiting as a share of its own time, and no two clocks are compared.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from rankwatch.catalogue import ThreadActivity
from rankwatch.diagnosis.verdict import HotSpot
from rankwatch.records.snapshot import Site

_THIRDS = (4, 8, 24)  # in stretches
LONGEST = 3 * _THIRDS[-1]
_MAX_HOT_SPOTS = 3
_MIN_HOT_SHARE = 0.05
# Over weeks, some rank would look slow by chance. So the bars rise with the number of ranks.
_TRIALS_TO_NAME, _TRIALS_TO_SUSPECT, _TRIALS_FOR_HINT = 200_000, 300, 10
_MIN_GAP = 0.06
_MIN_ERRORS = 7
"""A score of that many standard errors is nearly always right within a fifth."""
_OWN_WORK = ThreadActivity.INPUT, ThreadActivity.GC, ThreadActivity.OTHER


class Stretch(NamedTuple):
    """Whole steps of one rank."""

    seconds: float
    held: float
    """The seconds in which it waited or was in a pause."""
    squares: float
    """The sum of the squares of its samples' seconds, which tells how finely it was sampled."""


class Window(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The shares of time that a rank was held in each third of a window, newest first.

    ``held`` covers only the newest two, since the slowness may have begun in the oldest.
    """

    held: float
    variance: float
    """Going by the spread between stretches, which holds the samples' noise and the steps' own."""
    noise: float
    """The variance that as many independent samples would have."""
    thirds: tuple[float, ...] = ()


class Load(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Of one rank, or the median of a job's ranks."""

    windows: tuple[Window, ...] = ()
    """Ever longer ones that end now. The first is just a hint, and is there before the others."""
    activities: tuple[float, ...] = ()
    """The recent share of each ``ThreadActivity``."""
    ranks: int = 1

    @property
    def can_be_scored(self) -> bool:
        return len(self.windows) > 1


class Finding(NamedTuple):
    score: float
    """The share of time that the job lost to this rank, or 0 where that may be chance."""
    needs_more_samples: bool


def load(stretches: Sequence[Stretch], activities: tuple[float, ...]) -> Load:
    """``stretches`` are newest first."""
    if len(stretches) < _THIRDS[0]:
        return Load()
    windows = [_window(stretches[: _THIRDS[0]], ())]
    for size in itertools.takewhile(lambda size: 3 * size <= len(stretches), _THIRDS):
        thirds = tuple(_share(stretches[at : at + size]) for at in (0, size, 2 * size))
        windows.append(_window(stretches[: 2 * size], thirds))
    return Load(tuple(windows), activities)


def _share(stretches: Sequence[Stretch]) -> float:
    seconds, held, _ = map(sum, zip(*stretches, strict=True))
    return float(held / seconds)


def _window(stretches: Sequence[Stretch], thirds: tuple[float, ...]) -> Window:
    seconds, held, squares = map(sum, zip(*stretches, strict=True))
    share, count = held / seconds, len(stretches)
    spread = sum((one.held - share * one.seconds) ** 2 for one in stretches) * count / (count - 1)
    noise = squares * max(share * (1 - share), 0.02)
    return Window(share, max(spread, noise / 4) / seconds**2, noise / seconds**2, thirds)


def typical(loads: Sequence[Load]) -> Load:
    """Uses the upper median, so that in a small job the straggler itself does not pull it down."""
    windows = []
    for of_each_rank in itertools.zip_longest(*(one.windows for one in loads)):
        own = [window for window in of_each_rank if window]
        if len(own) < max(2, len(loads) / 2):
            break
        thirds = map(statistics.median_high, zip(*(w.thirds for w in own), strict=False))
        held = statistics.median_high(w.held for w in own)
        variance, noise = (sum(w.variance for w in own), sum(w.noise for w in own))
        windows.append(Window(held, variance / len(own), noise / len(own), tuple(thirds)))
    shares = zip(*(one.activities for one in loads if one.activities), strict=False)
    return Load(tuple(windows), tuple(map(statistics.median_low, shares)), len(loads))


def judge(own: Load, peers: Load, *, was_named: bool, take_hints: bool = True) -> Finding:
    """A rank that was named needs less proof, so that its alert does not come and go.

    With ``take_hints``, less is needed to ask for more samples.
    """
    pairs = list(zip(own.windows, peers.windows, strict=False))
    if all(theirs.held - ours.held < _MIN_GAP for ours, theirs in pairs):
        return Finding(0.0, needs_more_samples=False)
    gaps = [_gap(ours, theirs, peers.ranks) for ours, theirs in pairs]
    to_name, to_suspect = (
        math.sqrt(2 * math.log(peers.ranks * trials))
        for trials in (_TRIALS_TO_NAME, _TRIALS_FOR_HINT if take_hints else _TRIALS_TO_SUSPECT)
    )
    # A longer window counts for as long as it agrees with the latest.
    agreeing = list(itertools.takewhile(lambda gap: gap.agrees_with(gaps[1]), gaps[1:]))
    proven = [gap for gap in agreeing if gap.is_steady and gap.exceeds(max(to_name, _MIN_ERRORS))]
    best = min(proven or (agreeing if was_named else ()), key=lambda gap: gap.error, default=None)
    if best and best.exceeds(0) and gaps[0].size > best.size / 2 - 2 * gaps[0].error:
        return Finding(best.size, needs_more_samples=True)
    return Finding(0.0, any(gap.exceeds(to_suspect) for gap in (gaps[0], *agreeing)))


class _Gap(NamedTuple):
    """How much less of its time a rank was held than its peers."""

    size: float
    error: float
    is_steady: bool
    """One long stall is not slowness."""

    def exceeds(self, errors: float) -> bool:
        return self.size > max(_MIN_GAP, errors * self.error)

    def agrees_with(self, other: "_Gap") -> bool:
        return abs(self.size - other.size) <= 3 * other.error


def _gap(own: Window, peers: Window, ranks: int) -> _Gap:
    size = peers.held - own.held
    # A rank's few stretches can agree by chance, so it is taken to vary at least as its peers do.
    usual = own.noise * min(peers.variance / peers.noise, 1) + max(peers.variance - peers.noise, 0)
    # A median's variance falls with the number of ranks, up to a cap, as real ranks differ too.
    variance = max(own.variance, usual) + peers.variance / min(max(ranks - 1, 1), 16)
    thirds = (theirs - ours for ours, theirs in zip(own.thirds, peers.thirds, strict=False))
    return _Gap(size, math.sqrt(variance), min(thirds, default=0.0) > size / 3)


def reason(own: Load, peers: Load) -> ThreadActivity:
    """The kind of its own work on which it spends most time beyond its peers."""
    shares = zip(ThreadActivity, own.activities, peers.activities, strict=False)
    excess = {activity: ours - theirs for activity, ours, theirs in shares if activity in _OWN_WORK}
    return max(excess, key=excess.__getitem__, default=ThreadActivity.OTHER)


def hot_spots(
    own: Mapping[Site, float], peers: Sequence[Mapping[Site, float]]
) -> tuple[HotSpot, ...]:
    """Where a rank spends time that its peers do not. Values are shares of time."""
    if not peers:
        return ()
    theirs = {site: sum(p.get(site, 0.0) for p in peers) / len(peers) for site in own}
    excess = sorted(own, key=lambda site: theirs[site] - own[site])[:_MAX_HOT_SPOTS]
    return tuple(
        HotSpot(site.function, site.short, round(own[site], 2), round(theirs[site], 2))
        for site in excess
        if own[site] - theirs[site] >= _MIN_HOT_SHARE
    )
