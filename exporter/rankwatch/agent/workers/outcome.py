"""How one worker ended: what the kernel, probe and launcher say, and the judgement of it."""

import time

from rankwatch.agent.workers.endings import Ending
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.agent.workers.launcher import Launcher
from rankwatch.agent.workers.view import Condition, WorkerView
from rankwatch.catalogue import Reason, State
from rankwatch.records.snapshot import End

_SETTLES_IN = 2.0


def stop_requested_at(journal: JournalReader, launcher: Launcher | None) -> float | None:
    return journal.stop_announced_at() or (launcher.stop_requested_at if launcher else None)


class Outcome:
    def __init__(
        self, last_view: WorkerView, journal: JournalReader, launcher: Launcher | None, now: float
    ) -> None:
        self.last_view = last_view
        """From just before it ended."""
        self.failure: Reason | None = None
        self.final_since: float | None = None
        """Since when scrapes show the ending as it is judged now. None while it is held back."""
        self.is_cancelled_elsewhere = self.is_out_of_memory = self.ended_with_step = False
        self.shown: Reason | None = None
        self._journal, self._launcher, self._noticed_at = journal, launcher, now
        self._wall_time = time.time() - (time.monotonic() - self.ending().at)

    @property
    def reason(self) -> Reason | None:
        return Reason.RESTARTING if self.failure and self.ending().may_restart else self.failure

    @property
    def is_stop(self) -> bool:
        ending = self.ending()
        return self.failure is None and (ending.was_cancelled or ending.was_stopped)

    @property
    def settles_at(self) -> float:
        """Until then, other endings and the launcher's report can change what this one means."""
        is_over = self._launcher is not None and not self._launcher.is_running
        return self._noticed_at + (_SETTLES_IN / 2 if is_over else _SETTLES_IN)

    def judge(self, failure: Reason | None, now: float, *, is_explained: bool) -> None:
        """A failure is shown only once the job's verdict explains it, so that they page as one."""
        self.failure = failure
        if self.final_since is None or self.reason is not self.shown:
            if failure is None or is_explained:
                self.shown, self.final_since = self.reason, now
            else:
                self.final_since = None

    def ending(self) -> Ending:
        view, launcher = self.last_view, self._launcher
        hello, shutdown = view.info.hello, view.info.shutdown
        finished = launcher.finished if launcher else None
        gave_up = launcher.gave_up if launcher else None
        signalled_at = launcher.signalled_at if launcher else None
        statuses = dict(gave_up.statuses) if gave_up else {}
        if finished:
            statuses[finished.pid] = finished.status
        if shutdown and shutdown.status is not None:
            statuses[hello.pid] = shutdown.status
        return Ending(
            at=shutdown.at if shutdown else self._journal.gone_at or 0.0,
            status=statuses.get(hello.pid, self._journal.status),
            gone_at=self._journal.gone_at,
            shutdown=shutdown,
            was_stuck=view.progress.may_time_out and not view.is_frozen,
            left_groups=view.has_joined and not view.progress.groups,
            restarts_left=hello.restarts_left,
            stop_requested_at=stop_requested_at(self._journal, launcher),
            signalled_at=signalled_at if hello.at < (signalled_at or 0) else None,
            cancelled_elsewhere=self.is_cancelled_elsewhere,
            timer=view.timer,
            was_waiting=view.progress.is_waiting,
            quiet=view.progress.quiet,
            out_of_memory=self.is_out_of_memory,
            launcher_gave_up=gave_up is not None,
            launcher_saw_it_first=gave_up is not None and gave_up.first == hello.pid,
            launcher_status=finished.status if finished else None,
            ended_with_step=self.ended_with_step,
            had_no_sigterm=self._journal.had_no_sigterm,
            killed_by_us=self._journal.stop is not None,
        )

    def condition(self, now: float) -> Condition:
        detail = self.ending().describe()
        if self.failure is None:
            return Condition(State.EXITED, detail)
        # A stop without a culprit pages as a stuck job, and a reason here would page it again.
        stop = self._journal.stop
        reason = None if stop and not stop.verdict.culprits else self.shown
        return Condition(State.FAILED, detail, reason, now - self._noticed_at)

    def for_snapshot(self, *, has_trace: bool) -> End:
        ending, view, process = self.ending(), self.last_view, self._journal.process
        # A backend aborts from a thread of its own. An abort on the main thread is a plain crash.
        is_abort = ending.was_aborted and not (process and process.main_thread_faulted)
        return End(
            how=ending.describe(),
            at=self._wall_time,
            reason=self.reason,
            stopped=self.is_stop,
            cancelled=ending.was_cancelled and self.failure is None,
            is_abort=is_abort,
            is_first=self.failure is Reason.DEAD,
            has_trace=has_trace,
            doing=_last_step(view) if ending.shutdown else _doing(view),
            error=ending.error,
            has_finished=ending.has_finished,
            is_gloo_abort=is_abort and view.info.has_only_gloo and not ending.shutdown,
        )


def _last_step(view: WorkerView) -> str | None:
    return None if view.steps is None else f"at step {view.steps}"


def _doing(view: WorkerView) -> str | None:
    """For a sudden end. A rank that shuts down leaves a trace, which is newer than this."""
    parts = [f"in the phase {phase.name}" for phase in view.phases[:1]]
    parts += filter(None, [_last_step(view)])
    for found in view.progress.groups[:4]:
        if (activity := found.activity) and activity.completed:
            counts = f"{activity.completed} done and {activity.in_flight} in flight"
            parts.append(f"with {counts} in group {found.group.name}")
    return ", ".join(parts) or None
