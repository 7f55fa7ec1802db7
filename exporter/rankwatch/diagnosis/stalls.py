"""Whether a job that has stood still for its learned threshold is stalled, and how certainly.

That threshold can be a tenth of the default, so more speaks for the job here than against a page:
any rank's pause, any suspect's work, and all that cannot be seen.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from rankwatch.catalogue import State
from rankwatch.diagnosis.verdict import Status, Verdict
from rankwatch.records.snapshot import Cue, Snapshot

# Ranks wait in these while one does something that is no part of a step, such as an upload.
_BETWEEN_STEPS = re.compile("barrier|destroy_process_group")


def is_training(snapshots: Sequence[Snapshot]) -> bool:
    """False at the job's start and end, in a pause, and while all of it is suspended."""
    return not all(s.state is State.FROZEN for s in snapshots) and not any(
        s.end or s.in_rendezvous or not s.tracks or s.phase or (s.stall and s.stall.pause)
        for s in snapshots
    )


def at_threshold(snapshots: Sequence[Snapshot], learned: float) -> list[Snapshot]:
    """Ranks that have all been quiet for ``learned``, as if that were their threshold."""
    found = []
    for one in snapshots:
        if (stall := one.stall) and stall.is_working:
            has_worked = stall.without_work is not None and stall.without_work < learned
            stall = replace(stall, is_working=has_worked)
        found.append(replace(one, waited=max(one.waited, 1.0), stall=stall))
    return found


def is_stalled(found: Verdict, snapshots: Sequence[Snapshot]) -> bool:
    """``found`` is the engine's verdict on what ``at_threshold`` gives."""
    if found.culprits:
        return found.status is Status.STUCK and not any(one.phase for one in found.culprits)
    is_held_up = found.status is Status.STUCK or (found.status is Status.UNKNOWN and found.waits)
    return bool(is_held_up) and not any(s.stall and s.stall.is_working for s in snapshots)


def may_page(found: Verdict, snapshots: Sequence[Snapshot]) -> bool:
    """Whether a stall is certain enough for ``--stuck-after auto``. Otherwise it only warns."""
    if found.status is not Status.STUCK or any(_BETWEEN_STEPS.search(w.op) for w in found.waits):
        return False
    named = {one.rank for one in found.culprits}
    return all(_is_seen_blocked(s) for s in snapshots if s.rank in named or not named)


def _is_seen_blocked(snapshot: Snapshot) -> bool:
    """One long call that computes has a stack as still as a hang's. CUDA spins while it waits."""
    if snapshot.blocked or snapshot.held_in or snapshot.state is State.FROZEN:
        return True
    stall = snapshot.stall
    if stall is None or stall.is_working is None:
        return False
    return not stall.uses_cpu or stall.waits_for == Cue.GPU
