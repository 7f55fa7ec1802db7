"""Who slows a job down.

In a job that moves in step, the rank that the others wait for is the one that waits least. A rank
that is late only because it waited in another group has waited too, so it does not stand out. Each
rank measures its own waiting as a share of its own time, and no two clocks are compared.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import msgspec

from rankwatch.diagnosis.verdict import HotSpot
from rankwatch.records.snapshot import Site

_HOT_SPOTS = 3
_HOT = 0.05


class Load(msgspec.Struct, frozen=True, gc=False):
    """The share of time that a rank waited in each of the last few periods, and the looks taken."""

    waited: tuple[float, ...]
    looks: float


class Typical(msgspec.Struct, frozen=True):
    waited: tuple[float, ...]
    ranks: int


def typical(loads: Sequence[Load]) -> Typical | None:
    """The upper median, so that in a small job the straggler itself does not pull it down."""
    if len(loads) < 2:
        return None
    periods = zip(*(load.waited for load in loads), strict=False)
    return Typical(tuple(map(statistics.median_high, periods)), len(loads))


def score(own: Load, peers: Typical) -> float:
    """The share of time that the job lost to this rank, or 0 where that may be chance."""
    gaps = [theirs - ours for ours, theirs in zip(own.waited, peers.waited, strict=False)]
    lost = statistics.fmean(gaps)
    if min(gaps) < lost / 4:  # one long stall, such as a checkpoint, is not slowness
        return 0.0
    ours, theirs = statistics.fmean(own.waited), statistics.fmean(peers.waited)
    variance = (ours * (1 - ours) + theirs * (1 - theirs) / min(peers.ranks - 1, 4)) / own.looks
    # Among many ranks, some will always look slow by luck.
    sure = 2.0 + math.sqrt(2 * math.log(peers.ranks))
    return lost if lost > sure * math.sqrt(variance) else 0.0


def hot_spots(
    own: Mapping[Site, float], peers: Sequence[Mapping[Site, float]]
) -> tuple[HotSpot, ...]:
    """Where a rank's main thread spends time that its peers' do not. Values are shares of time."""
    theirs = {site: sum(p.get(site, 0.0) for p in peers) / max(len(peers), 1) for site in own}
    excess = sorted(own, key=lambda site: theirs[site] - own[site])[:_HOT_SPOTS]
    return tuple(
        HotSpot(site.function, site.short, round(own[site], 2), round(theirs[site], 2))
        for site in excess
        if own[site] - theirs[site] >= _HOT
    )
