"""What dump files cannot show: a wait while the older NCCL backend makes a communicator.

It leaves no entry, and its dump does not list the group yet. Live, its sequence number shows it.
"""

from rankwatch.diagnosis.job import JobSnapshot

CAVEAT = (
    "The job had only just begun, so a rank that seems to wait for nobody may be waiting while "
    "NCCL makes a communicator, which leaves no entry. Its stack or a live agent would show that"
)
# A group that has come this far is past the job's first step, in all but the longest steps.
_YOUNG_UNTIL = 100


def may_hide_set_up(job: JobSnapshot) -> bool:
    tracks = [track for group in job.groups for track, _ in group.alike]
    is_young = all((track.entered or track.counted or 0) < _YOUNG_UNTIL for track in tracks)
    return not job.is_live and is_young and any(track.backend == "nccl" for track in tracks)
