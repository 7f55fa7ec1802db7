"""Stragglers in a script that waits for its GPU only every few steps, as when it logs the loss.

In between its CPU runs ahead, so a rank's own work costs nothing while the GPU has work queued. A
rank that cannot keep its GPU busy has one step left queued when it does wait. That wait shows how
long the GPU needs for a step, and so how long all those steps would have taken without the rank.
"""

import collections
import itertools
import math
from collections.abc import Collection

from rankwatch.catalogue import ThreadActivity
from rankwatch.diagnosis.stragglers import Finding, Load, reason

_MIN_GAPS, _MAX_GAPS = 10, 24
_STRAY_GAPS = 2  # an evaluation or a checkpoint may wait in any step
_ERRORS = 2
_MIN_WAIT = 0.02


class GpuWaits:
    """In which steps a rank is seen to wait for its GPU."""

    def __init__(self) -> None:
        self._steps: collections.deque[int] = collections.deque(maxlen=_MAX_GAPS + 1)

    def observe(self, step: int) -> None:
        if not self._steps or step != self._steps[-1]:
            self._steps.append(step)

    def steps_apart(self) -> int:
        gaps = [later - earlier for earlier, later in itertools.pairwise(self._steps)]
        if len(gaps) < _MIN_GAPS:
            return 1
        enough = len(gaps) - _STRAY_GAPS * (len(gaps) == _MAX_GAPS)
        divisors = sorted({1, math.gcd(*gaps), *map(math.gcd, gaps, gaps[1:])}, reverse=True)
        return next(one for one in divisors if sum(gap % one == 0 for gap in gaps) >= enough)


def hides_waits(loads: Collection[Load], usual: Load) -> bool:
    """Whether too few ranks are seen to wait for their GPUs for any to be judged.

    One that never asks for a result waits too, but in whichever call finds the GPU's queue full.
    Beside a rank that logs the loss, that would look like its own work.
    """
    if not usual.can_be_scored:
        return False
    unseen = [one for one in loads if one.windows and one.windows[-1].held < _MIN_WAIT]
    return usual.windows[-1].held < _MIN_WAIT or (
        2 * len(unseen) >= len(loads)
        and max(map(_on_gpu, loads)) >= _MIN_WAIT
        and any(reason(one, usual) is ThreadActivity.OTHER for one in unseen)
    )


def _on_gpu(load: Load) -> float:
    return dict(zip(ThreadActivity, load.activities, strict=False)).get(ThreadActivity.GPU, 0.0)


def correct(
    found: Finding, own: Load, peers: Load, steps_apart: int, *, was_named: bool
) -> Finding:
    """``found`` takes each step to end in a wait."""
    pairs = list(zip(own.windows, peers.windows, strict=False))[1:]
    if steps_apart == 1 or not (pairs and found.needs_more_samples):
        return found
    # A window that reaches back to before the rank was slow has by far the larger variance.
    ours, theirs = min(pairs, key=lambda pair: pair[0].variance)
    loss = theirs.held - ours.held - (steps_apart - 1) * _on_gpu(own)
    margin = _ERRORS * steps_apart * math.sqrt(ours.variance)
    is_proven = found.score > 0 and loss > (0 if was_named else margin)
    return Finding(loss if is_proven else 0.0, needs_more_samples=loss > -margin)
