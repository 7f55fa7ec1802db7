"""Whose mistake it was when Gloo aborts a rank.

Gloo aborts the rank that receives a message which is longer than it expects. That rank leaves no
trace, and may be the one that was right.
"""

from collections.abc import Collection, Sequence

from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.mismatch import Mismatch, call_at
from rankwatch.diagnosis.operations import signature
from rankwatch.diagnosis.roots import Root
from rankwatch.diagnosis.verdict import Cause
from rankwatch.diagnosis.waits import Wait


def with_the_aborted(found: Mismatch, aborted: Collection[int]) -> list[int]:
    """The culprits once the aborted members are counted, who expected less than they were sent."""
    sizes = [signature(found.calls[side[0]]).elements for side in found.sides]
    if len(sizes) != 2 or None in sizes or sizes[0] == sizes[1]:
        return [] if found.is_tie else found.culprits
    shorter, longer = found.sides[:: 1 if (sizes[0] or 0) < (sizes[1] or 0) else -1]
    unseen = [rank for rank in found.group.members if rank in aborted and rank not in found.calls]
    if len(shorter) + len(unseen) == len(longer):
        return []
    return longer if len(shorter) + len(unseen) > len(longer) else shorter


def may_have_been_sent_data(job: JobSnapshot, aborted: Collection[int]) -> bool:
    """Any library's thread can abort a rank. It was not Gloo's if all others are in a barrier."""
    others = [job.ranks.get(rank) for rank in range(job.size) if rank not in aborted]
    calls = [s.last_call.call.op if s and s.last_call else None for s in others]
    return job.size > 1 and set(calls) != {"barrier"}


def is_gloo_in_use(job: JobSnapshot) -> bool:
    """In a job that has other backends too: whether some rank is in Gloo, or was there last."""
    return any(
        track.backend == "gloo" and (track.pending or (s.last_call and s.last_call.group == name))
        for s in job.ranks.values()
        for name, track in s.tracks.items()
    )


def by_elimination(job: JobSnapshot, aborted: Sequence[int]) -> Root | None:
    """If all other members made the same call, the one that was aborted made another."""
    if len(aborted) != 1:
        return None
    (odd,) = aborted
    groups = list({job.group_of(r, s.last_call.group) for r, s in job.ranks.items() if s.last_call})
    if len(groups := [group for group in groups if odd in group.members]) != 1:
        return None
    group = groups[0]
    others = [rank for rank in group.members if rank != odd]
    tracks = [group.tracks[r] for r in others if r in group.tracks and not job.ranks[r].blind]
    if len(others) < 2 or len(tracks) < len(others):
        return None
    seq = min(
        min((p.seq for p in t.pending if not p.is_p2p), default=t.entered or 0) for t in tracks
    )
    calls = [call for track in tracks if (call := call_at(track, seq))]
    if len(calls) < len(others) or len(set(map(signature, calls))) > 1:
        return None
    call = next((call for call in calls if call.site), calls[0])
    wait = Wait(group, seq, call, waiters=others, missing=[odd])
    return Root(odd, Cause.MISMATCH, wait, cannot_heal=True)
