"""Snapshots of live ranks, written out by hand. Times are in seconds."""

import msgspec

from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis.engine import diagnose
from rankwatch.diagnosis.stuck import Debouncer
from rankwatch.ranks import to_spans
from rankwatch.records.snapshot import Call, End, LastCall, Pending, Site, Snapshot, Stall, Track

THRESHOLD, PAUSE_LIMIT = 100, 1200


def call(op="all_reduce", size=4, line=20):
    return Call(op, ((size,),), ((size,),), ("Float",), Site("train", "/jobs/train.py", line))


def training(rank):
    """It has just finished the first collective of the default group."""
    track = Track("default_pg", "gloo", entered=1, finished=(1,), finished_calls=(0,))
    track = msgspec.structs.replace(track, calls=(call(),))
    return Snapshot(rank, {"0": track}, state=State.RUNNING)


def still(rank, seconds=150, *, function="load", blocked=False, phase=None, **stall):
    """It has made no progress for ``seconds``, and its stack has been read."""
    return msgspec.structs.replace(
        training(rank),
        state=State.IDLE if seconds >= THRESHOLD else State.RUNNING,
        site=Site(function, "/jobs/train.py", 7),
        blocked=blocked,
        phase=phase,
        waited=seconds / THRESHOLD,
        stall=Stall(seconds, THRESHOLD, PAUSE_LIMIT, **{"is_working": False, **stall}),
    )


def held(rank, held_in, seconds=150, *, awaited=(), **stall):
    """It waits in a call that no recorder shows."""
    stall |= {"held_in": held_in, "awaited": to_spans(list(awaited)), "is_working": None}
    return _waiting(still(rank, seconds, function="train", blocked=True, **stall), seconds)


def in_collective(rank, seconds=150, made=None, **stall):
    """It waits in the second collective of the default group."""
    found, made = still(rank, seconds, function="train", blocked=True, **stall), made or call()
    track = msgspec.structs.replace(found.tracks["0"], entered=2, pending=(Pending(2, made, 2),))
    found = msgspec.structs.replace(found, tracks={"0": track}, last_call=LastCall("0", 2, made))
    return _waiting(found, seconds)


def ended(snapshot, how, **end):
    state = State.FAILED if end.get("reason") else State.EXITED
    return msgspec.structs.replace(snapshot, state=state, stall=None, end=End(how, **end))


def aborted_by_gloo(rank):
    end = {"reason": Reason.DEAD, "is_first": True, "is_abort": True, "is_gloo_abort": True}
    return ended(Snapshot(rank, blind=True), "killed by SIGABRT", **end)


def judged(*snapshots, size=None):
    """The verdict that the agent would give."""
    job = [msgspec.structs.replace(s, world_size=size or len(snapshots)) for s in snapshots]
    return Debouncer().judge(diagnose(job), job, now=0)


def blame(verdict):
    return {culprit.rank: culprit.cause.value for culprit in verdict.culprits}


def _waiting(snapshot, seconds):
    state = State.STUCK if seconds >= THRESHOLD else State.RUNNING
    return msgspec.structs.replace(snapshot, state=state, waited_seconds=seconds)
