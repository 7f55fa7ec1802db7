"""What a worker's own host can say towards a page, with no verdict."""

import time

from rankwatch.agent.workers.view import GroupView, WorkerView
from rankwatch.catalogue import WAITING_AFTER, Reason
from rankwatch.diagnosis import stuck
from rankwatch.records.snapshot import Symptoms


def of(view: WorkerView, *, is_settling: bool = False) -> Symptoms:
    progress, condition = view.progress, view.condition
    is_long = stuck.is_stuck(condition.seconds / progress.stuck_after)
    is_unhealthy = condition.reason in (Reason.BACKEND, Reason.OVERDUE) or (
        condition.reason is Reason.FROZEN and is_long
    )
    return Symptoms(
        is_stuck=any(stuck.is_stuck(wait.share) for wait in progress.group_waits),
        is_near_timeout=any(
            is_near_timeout(one, progress.last_progress) for one in progress.groups
        ),
        unhealthy=condition.reason if is_unhealthy else None,
        is_paused=view.is_paused,
        is_settling=is_settling,
        age=round(time.monotonic() - view.info.hello.at),
    )


def is_near_timeout(view: GroupView, last_progress: float | None) -> bool:
    """The older NCCL backend's watchdog counts from the enqueue. The others count from the wait."""
    backend = (view.activity and view.activity.backend) or view.backend
    counted = view.oldest if backend in ("nccl", "xccl") else view.stalled(last_progress)
    return counted > WAITING_AFTER and stuck.is_near_timeout(counted, view.timeout)
