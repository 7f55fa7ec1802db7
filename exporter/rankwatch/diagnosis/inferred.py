"""Collectives that a rank has called, although no entry shows them as pending.

The older NCCL backend counts a call before it makes or connects the communicator, and also under
blocking wait, where it tracks nothing else. A rank that has called what a peer has not is in it.
"""

import msgspec

from rankwatch.diagnosis.job import Group, JobSnapshot
from rankwatch.diagnosis.operations import UNKNOWN_OP
from rankwatch.records.snapshot import Call, Pending, Snapshot, Track, Unseen

# Other functions can be recorded as a different kind of operation, or as several.
_RECORDED_AS_NAMED = {
    "all_reduce",
    "broadcast",
    "reduce",
    "barrier",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
}


def with_pending(job: JobSnapshot) -> JobSnapshot:
    """The same job, with those collectives among the pending ones."""
    if not any(snapshot.unseen or snapshot.sets_up for snapshot in job.ranks.values()):
        return job
    changed: dict[int, dict[str, Track]] = {}
    for group in job.groups:
        inside = _inside(job, group)
        for rank, track in group.tracks.items() if inside else ():
            if track.issued is not None and not track.pending:
                snapshot, seq = job.ranks[rank], inside.get(rank, 0)
                inferred = Pending(seq, _call(snapshot, track, seq), 0, is_inferred=True)
                known = {"entered": track.issued, "pending": (inferred,) if seq else ()}
                tracks = changed.setdefault(rank, dict(snapshot.tracks))
                tracks[group.name] = msgspec.structs.replace(track, **known)
    replaced = {r: msgspec.structs.replace(job.ranks[r], tracks=t) for r, t in changed.items()}
    return JobSnapshot((job.ranks | replaced).values(), job.hosts) if replaced else job


def _inside(job: JobSnapshot, group: Group) -> dict[int, int]:
    """The number of the collective that each of these ranks is in."""
    issued = {r: t.issued for r, t in group.tracks.items() if t.issued is not None}
    least = min(issued.values(), default=0)
    ahead = {r: n for r, n in issued.items() if n > least and _may_hide_a_wait(job.ranks[r])}
    setting_up = {r: n for r, n in issued.items() if job.ranks[r].sets_up == group.name}
    return dict.fromkeys(ahead, min(ahead.values(), default=0)) | setting_up


def _may_hide_a_wait(snapshot: Snapshot) -> bool:
    """A rank that works is ahead only by a call that did not hold it up."""
    stall = snapshot.stall
    return snapshot.unseen == Unseen.BLOCKING_WAIT and stall is not None and not stall.is_working


def _call(snapshot: Snapshot, track: Track, seq: int) -> Call:
    """The stack shows only the latest call."""
    is_known = snapshot.held_in in _RECORDED_AS_NAMED and track.issued == seq
    return Call(snapshot.held_in if is_known and snapshot.held_in else UNKNOWN_OP)
