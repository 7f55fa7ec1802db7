"""The verdict of a job in which no wait was found. It claims no more than was seen."""

from collections import Counter
from collections.abc import Sequence

from rankwatch.diagnosis import stuck, whereabouts, young_jobs
from rankwatch.diagnosis.job import JobSnapshot
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.ranks import in_words
from rankwatch.records.snapshot import Snapshot, Unseen

# As a share of the threshold. A rank that made progress more recently is seen not to be held up.
_JUST_NOW = 0.34


def verdict(job: JobSnapshot) -> Verdict:
    status, summary, cause = _finding(job)
    notes = _doubts(job)[:3] if status is Status.HEALTHY and not job.is_live else ()
    no_data = tuple(job.no_data)
    return Verdict(status=status, summary=summary, cause=cause, no_data=no_data, notes=notes)


def has_seen_no_wait(snapshot: Snapshot) -> bool:
    """Either it has just made progress, or its stack shows it somewhere else."""
    if snapshot.held_in or snapshot.in_rendezvous or snapshot.blocked:
        return False
    # A live rank gives its last call only once it has been quiet for a few seconds.
    has_just_moved = snapshot.last_call is None and snapshot.waited < _JUST_NOW
    return has_just_moved or (snapshot.blocked is False and not snapshot.unseen)


def _finding(job: JobSnapshot) -> tuple[Status, str, Cause | None]:
    living = [snapshot for snapshot in job.ranks.values() if not snapshot.end]
    if not living:
        was_stopped = any(s.end and s.end.stopped for s in job.ranks.values())
        return Status.HEALTHY, "the job was stopped" if was_stopped else "the job ended", None
    # A pause may hold the GIL, without which some recorders cannot be read.
    if blind := [s.rank for s in living if s.blind and not (s.stall and s.stall.pause)]:
        return Status.UNKNOWN, f"what {in_words(blind)} did cannot be seen", None
    if not job.is_live and not any(s.last_call or s.tracks for s in living):
        return Status.UNKNOWN, "the dumps hold nothing: was the recorder on?", None
    if direct := [snapshot.rank for snapshot in living if _may_train_unseen(snapshot)]:
        rest = "NCCL is called directly there, which torch does not record"
        return Status.UNKNOWN, f"whether {in_words(direct)} made progress is unseen: {rest}", None
    if job.is_live and all(stuck.is_stuck(s.waited) and s.joined and not s.held_in for s in living):
        if any(snapshot.stall and snapshot.stall.pause for snapshot in living):
            return _paused(living)
        if not job.no_data:
            return _idle(living)
    if job.no_data:
        rest = f"there is no data from {in_words(job.no_data)}"
        return Status.UNKNOWN, f"no wait was seen, but {rest}", None
    if not job.is_live:
        return Status.HEALTHY, "no rank is waiting in a recorded operation", None
    if held := [snapshot for snapshot in living if snapshot.held_in]:
        who = f"{in_words(s.rank for s in held)} {'wait' if held[1:] else 'waits'}"
        return Status.HEALTHY, f"{who} in {held[0].held_in} while others make progress", None
    if unsure := [snapshot.rank for snapshot in living if not has_seen_no_wait(snapshot)]:
        rest = f"whether {in_words(unsure)} {'wait' if unsure[1:] else 'waits'} elsewhere"
        return Status.HEALTHY, f"no recorded operation is pending; {rest} is not known", None
    return Status.HEALTHY, "no rank is waiting for another", None


def _may_train_unseen(snapshot: Snapshot) -> bool:
    stall = snapshot.stall
    is_explained = stall is not None and (stall.is_working is False or stall.pause is not None)
    is_quiet = snapshot.waited >= _JUST_NOW and not snapshot.phase
    return snapshot.unseen == Unseen.DIRECT_CALLS and is_quiet and not is_explained


def _paused(living: Sequence[Snapshot]) -> tuple[Status, str, Cause]:
    paused = [snapshot for snapshot in living if snapshot.stall and snapshot.stall.pause]
    blocked = [snapshot for snapshot in paused if not _is_working(snapshot)]
    name = next(s.stall.pause for s in blocked or paused if s.stall)
    is_over = not any(snapshot.phase for snapshot in living)
    summary = f"the job is in the phase {name}{', which has lasted too long' * is_over}"
    status = Status.STUCK if is_over or len(blocked) == len(paused) else Status.HEALTHY
    return status, summary + _commonest_place(blocked or paused), Cause.PAUSE


def _idle(living: Sequence[Snapshot]) -> tuple[Status, str, Cause | None]:
    if all(snapshot.phase for snapshot in living):
        return Status.HEALTHY, f"the job is in the phase {living[0].phase}", None
    blocked = [snapshot for snapshot in living if not _is_working(snapshot)]
    if not blocked and all(s.stall and s.stall.seconds < s.stall.pause_limit for s in living):
        if any(snapshot.uses_device and not snapshot.unseen for snapshot in living):
            start = "nobody is in a recorded collective, and direct NCCL calls would be unseen"
            return Status.UNKNOWN, start + _commonest_place(living), Cause.IDLE
        return Status.HEALTHY, "nobody is in a collective" + _commonest_place(living), Cause.IDLE
    summary = "the job is idle: nobody is in a collective"
    summary += " and nothing moves" * (len(blocked) == len(living))
    return Status.STUCK, summary + _commonest_place(blocked or living), Cause.IDLE


def _is_working(snapshot: Snapshot) -> bool:
    return bool(snapshot.stall and snapshot.stall.is_working)


def _commonest_place(snapshots: Sequence[Snapshot]) -> str:
    sites = Counter(snapshot.site for snapshot in snapshots if snapshot.site).most_common(1)
    if not sites:
        return ""
    there = [snapshot for snapshot in snapshots if snapshot.site == sites[0][0]]
    place = whereabouts.place(there[0], are_several=len(there) > 1)
    motion = whereabouts.motion(there[0], are_several=len(there) > 1)
    return f"; {in_words(snapshot.rank for snapshot in there)} {place}{motion}"


def _doubts(job: JobSnapshot) -> tuple[str, ...]:
    notes = [young_jobs.CAVEAT] * young_jobs.may_hide_set_up(job)
    for group in job.groups:
        tracks = group.tracks.items()
        entered = {r: t.entered for r, t in tracks if t.entered and t.backend == "gloo"}
        last = max(entered.values(), default=0)
        if behind := [rank for rank, seq in entered.items() if seq < last]:
            notes.append(
                f"{in_words(behind)} had not reached #{last} of {group}. That is normal in a "
                "running job, but Gloo before torch 2.15 also records a timeout as finished"
            )
    return tuple(notes)
