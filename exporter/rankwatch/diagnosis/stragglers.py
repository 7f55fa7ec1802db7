"""Who slows a job down.

In a job that moves in step, the rank that the others wait for is the one that waits least. A rank
that is late only because it waited in another group has waited too, so it does not stand out. Each
rank measures its own waiting as a share of its own time, and no two clocks are compared.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

import msgspec

from rankwatch.diagnosis.verdict import HotSpot
from rankwatch.records.snapshot import Site

_MAX_HOT_SPOTS = 3
_MIN_HOT_SHARE = 0.05
_TRIALS_PER_RANK = 20_000
_MIN_SUSPICIOUS_GAP = 0.06


class Window(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The share of time that a rank waited in each third of a window, newest first."""

    waited: tuple[float, ...]
    samples: tuple[float, ...]


Load = tuple[Window, ...]
"""Ever longer windows that end now, since a small gap needs more samples to be certain."""


class Usual(msgspec.Struct, frozen=True):
    waited: tuple[float, ...]
    variance: tuple[float, ...]
    ranks: int


Typical = tuple[Usual, ...]


def typical(loads: Sequence[Load]) -> Typical:
    """Uses the upper median, so that in a small job the straggler itself does not pull it down."""
    found = []
    for of_each_rank in itertools.zip_longest(*loads):
        windows = [window for window in of_each_rank if window]
        if len(windows) < max(2, len(loads) / 2):
            break
        waited = tuple(map(statistics.median_high, zip(*(w.waited for w in windows), strict=True)))
        samples = map(statistics.median_low, zip(*(w.samples for w in windows), strict=True))
        # A median's variance falls with the number of ranks, up to a cap, as real ranks differ too.
        variance = (v / min(len(windows) - 1, 8) for v in map(_variance, waited, samples))
        found.append(Usual(waited, tuple(variance), len(windows)))
    return tuple(found)


def score(own: Load, peers: Typical) -> float:
    """The share of time that the job lost to this rank, or 0 where that may be chance."""
    lost = next(filter(None, map(_lost, own, peers)), 0.0)
    if not lost:
        return 0.0
    recent, error = _gap(own[0], peers[0])
    has_recovered = recent < min(lost / 2, lost - 3 * error)
    return 0.0 if has_recovered else lost


def needs_more_samples(own: Load, peers: Typical) -> bool:
    """Whether the rank has looked slow recently, and the long window has not yet confirmed it."""
    if not own or not peers:
        return False
    gap, error = _gap(own[0], peers[0], thirds=2)
    is_settled = len(own) > 2 and len(peers) > 2 and _lost(own[2], peers[2]) > 0
    return gap > max(_MIN_SUSPICIOUS_GAP, 1.5 * error) and not is_settled


def _lost(own: Window, peers: Usual) -> float:
    lost, error = _gap(own, peers)
    least = min(theirs - ours for ours, theirs in zip(own.waited, peers.waited, strict=True))
    if least <= lost / 4:  # one long stall, such as a checkpoint, is not slowness
        return 0.0
    # The bar rises with the number of ranks, since over weeks some would look slow by chance.
    return lost if lost > error * math.sqrt(2 * math.log(peers.ranks * _TRIALS_PER_RANK)) else 0.0


def _gap(own: Window, peers: Usual, thirds: int = 3) -> tuple[float, float]:
    """How much less it waited in the newest thirds, and the standard error of that."""
    gap = sum(peers.waited[:thirds]) - sum(own.waited[:thirds])
    variance = sum(map(_variance, own.waited[:thirds], own.samples)) + sum(peers.variance[:thirds])
    return gap / thirds, math.sqrt(variance) / thirds


def _variance(share: float, samples: float) -> float:
    return share * (1 - share) / samples


def hot_spots(
    own: Mapping[Site, float], peers: Sequence[Mapping[Site, float]]
) -> tuple[HotSpot, ...]:
    """Where a rank's main thread spends time that its peers' do not. Values are shares of time."""
    if not peers:
        return ()
    theirs = {site: sum(p.get(site, 0.0) for p in peers) / len(peers) for site in own}
    excess = sorted(own, key=lambda site: theirs[site] - own[site])[:_MAX_HOT_SPOTS]
    return tuple(
        HotSpot(site.function, site.short, round(own[site], 2), round(theirs[site], 2))
        for site in excess
        if own[site] - theirs[site] >= _MIN_HOT_SHARE
    )
