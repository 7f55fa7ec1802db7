"""A live worker's state, from its waits and from whether its process responds."""

from collections.abc import Sequence

from msgspec.structs import replace

from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.agent.workers.view import Condition, Phase, Progress
from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis import stuck
from rankwatch.records.snapshot import Unseen

_MAX_UNINTERRUPTIBLE = 3.0


class Health:
    def __init__(self, worker: WorkerClient) -> None:
        self.fault: Condition | None = None
        """What is wrong with the worker itself. One that only waits for another has no fault."""
        self._worker = worker
        self._fault_since = 0.0
        self._asleep: tuple[bytes, float] | None = None

    def update(self, now: float, failed_backends: Sequence[str]) -> None:
        is_asleep = self._has_slept_too_long(now)
        if self._worker.is_paused_by_us:
            return
        found = None
        if failed_backends:
            detail = f"{', '.join(failed_backends)} reports an error"
            found = Condition(State.FAILED, detail, Reason.BACKEND)
        elif (why := self._worker.frozen()) or is_asleep:
            detail = why or "the main thread is in uninterruptible sleep"
            reason = None if self._worker.is_suspended() else Reason.FROZEN
            found = Condition(State.FROZEN, detail, reason)
        elif self._worker.probe_is_silent:
            found = Condition(State.GIL, "a thread holds the GIL and does not let go", Reason.GIL)
        if found is None or self.fault is None or found.reason is not self.fault.reason:
            self._fault_since = now
        self.fault = found

    def condition(
        self,
        now: float,
        progress: Progress,
        phases: Sequence[Phase],
        has_joined: bool,
        is_working: bool | None,
    ) -> Condition:
        if self.fault:
            found = replace(self.fault, seconds=now - self._fault_since)
        else:
            found = _by_waits(progress, is_working) if has_joined else Condition(State.INITIALIZING)
        for phase in phases:
            if phase.is_overdue and found.state is not State.FAILED:
                detail = f"the phase {phase.name} is past its deadline"
                return Condition(found.state, detail, Reason.OVERDUE, -(phase.remaining or 0))
        return found

    def _has_slept_too_long(self, now: float) -> bool:
        """Heavy disk work is often caught in state D too, but it keeps being scheduled."""
        process = self._worker.process
        if process is None or process.state != "D":
            self._asleep = None
        elif (switches := process.context_switches()) != (self._asleep or (None,))[0]:
            self._asleep = switches, now
        return self._asleep is not None and now - self._asleep[1] > _MAX_UNINTERRUPTIBLE


def _by_waits(progress: Progress, is_working: bool | None) -> Condition:
    waits = progress.group_waits
    for wait in waits:
        if wait.group and stuck.is_stuck(wait.share):
            where = f"{wait.group.group.name} ({wait.group.group.desc})"
            return Condition(State.STUCK, f"waiting in group {where} for {wait.group.oldest:.0f} s")
    if (held := progress.unrecorded_wait) and stuck.is_stuck(held.share):
        return Condition(State.STUCK, f"in a wait that is not recorded for {held.seconds:.0f} s")
    is_long = stuck.is_stuck(progress.quiet / progress.stuck_after)
    if is_long and progress.last_progress and not progress.waits:
        if progress.unseen is Unseen.DIRECT_CALLS and is_working is not False:
            return Condition(State.RUNNING, "it calls NCCL directly, which torch does not record")
        return Condition(State.IDLE, f"in no collective for {progress.last_progress:.0f} s")
    return Condition(State.RUNNING)
