"""When a job's incidents are saved. One hang is one incident, whatever it ends in."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import shlex
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from rankwatch.agent import logs
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.sinks.incidents.capture import Capture
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import State
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.records.snapshot import Snapshot

Diagnosis = tuple[Verdict, list[Snapshot]]
Witness = Callable[[JobClient, Capture, Diagnosis], Awaitable[None]]

# A restarted agent needs a moment to see that a hang is still there.
_WARM_UP = 10.0
_MOST_WHOLE = 4


class IncidentTrigger:
    def __init__(
        self, job: JobClient, diagnose: Callable[[Question[Snapshot]], Awaitable[Diagnosis]]
    ) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.problem: str | None = None
        self.witness: Witness | None = None
        """Hears of each incident as soon as it has a verdict, also if it cannot be saved."""
        self._job = job
        self._diagnose = diagnose
        self._began = self._last_periodic = job.clock()
        self._current: Capture | None = None
        self._has_endings = False
        self._requested: asyncio.Task[Capture] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def consider(self, verdict: Verdict, snapshots: list[Snapshot]) -> None:
        """The leader calls this with each verdict."""
        trigger = _trigger(verdict, snapshots)
        if trigger is None:
            if verdict.status is Status.HEALTHY and not verdict.suspects:
                self.calm()
            return
        if self._current is None and not any(snapshot.has_incident for snapshot in snapshots):
            self._has_endings = trigger == "death"
            self._current = self._launch(trigger, asyncio.sleep(0, (verdict, snapshots)))
        self.cover()
        if trigger == "death" and self._current and self._current.name and not self._has_endings:
            self._has_endings = True
            self._start(self._current.add_endings(verdict))

    def cover(self) -> None:
        """This trouble has its incident, here or on another host."""
        for worker in self._job.workers.values():
            worker.deadlines.cover(True)

    def calm(self) -> None:
        workers = self._job.workers.values()
        is_sure = self._current or self._job.clock() - self._began > _WARM_UP
        if is_sure and not self.is_busy and not any(worker.deadlines.doom for worker in workers):
            self._current = None
            for worker in workers:
                worker.deadlines.cover(False)

    def start_afresh(self) -> None:
        self._current = None

    async def step(self) -> None:
        """What needs no verdict first: a timer that has expired here, and the clock."""
        job = self._job
        if waiting := [worker for worker in job.workers.values() if worker.deadlines.is_waiting]:
            capture = self._capture_timers(waiting)
            await capture.local_part_is_saved.wait()
            for worker in waiting:
                worker.deadlines.release()
        every, is_first = job.settings.incident_every, 0 in job.workers
        is_running = not all(worker.has_ended for worker in job.workers.values())
        if every and is_first and is_running and job.clock() - self._last_periodic >= every:
            self._last_periodic = job.clock()
            if not self.is_busy:
                self._launch("periodic", self._diagnose(questions.SNAPSHOT))

    def _capture_timers(self, waiting: Sequence[Worker]) -> Capture:
        """In a hang every host's timers expire, and each must not save the whole job again."""
        if self._current and self._current.name:
            self._current.local_part_is_saved.clear()
            self._start(self._current.add_timers())
            return self._current
        is_large = len(self._job.roster.predecessors) >= _MOST_WHOLE
        only_here = is_large or any(worker.deadlines.is_covered for worker in waiting)
        capture = Capture(self._job, "timer", only_here=only_here)
        self._start(self._save(capture, "timer", self._diagnose(questions.SNAPSHOT)))
        if any(worker.deadlines.doom for worker in waiting):
            self._current, self._has_endings = capture, False
            self.cover()
        return capture

    async def on_request(self) -> Capture:
        """Requests that overlap share one incident."""
        if self._requested is None or self._requested.done():
            capture = Capture(self._job, "request", asked=True)
            diagnosis = self._diagnose(questions.THOROUGH_SNAPSHOT)
            self._requested = self._start(self._save(capture, "request", diagnosis))
        return await asyncio.shield(self._requested)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _launch(self, trigger: str, diagnosis: Awaitable[Diagnosis]) -> Capture:
        capture = Capture(self._job, trigger)
        self._start(self._save(capture, trigger, diagnosis))
        return capture

    async def _save(
        self, capture: Capture, trigger: str, diagnosis: Awaitable[Diagnosis]
    ) -> Capture:
        if self.witness:
            judging = asyncio.ensure_future(diagnosis)
            self._start(self._show(self.witness, capture, judging))
            diagnosis = asyncio.shield(judging)
        await capture.run(diagnosis)
        if capture.name:
            self.counts[trigger] += 1
            self._tell(
                "info",
                f"saved an incident; see: rankwatch diagnose {shlex.quote(str(capture.path))}",
                trigger,
            )
        if capture.problem and capture.problem != self.problem:
            self._tell("warning", capture.problem, "")
        self.problem = capture.problem
        return capture

    async def _show(
        self, witness: Witness, capture: Capture, judging: Awaitable[Diagnosis]
    ) -> None:
        diagnosis = await judging
        await capture.opened.wait()
        await witness(self._job, capture, diagnosis)

    def _tell(self, level: str, message: str, trigger: str) -> None:
        """In the agent's log and, through its launcher, in the job's."""
        (logs.info if level == "info" else logs.warn_once)(message, self._job.run)
        launcher = next((w.launcher for w in self._job.workers.values() if w.launcher), None)
        if launcher and trigger not in ("periodic", "request"):
            with contextlib.suppress(OSError):
                launcher.notify(level, message, self._job.run)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finish)
        return task

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logs.warn_once(f"saving an incident failed: {error!r}", self._job.run)


def _trigger(verdict: Verdict, snapshots: Sequence[Snapshot]) -> str | None:
    """A rank that merely does not answer is none, until others have waited for it too long."""
    if any(snapshot.end and snapshot.end.reason for snapshot in snapshots):
        return "death"
    if any(snapshot.state is State.FAILED for snapshot in snapshots):
        return "backend"
    if any(snapshot.overdue for snapshot in snapshots):
        return "overdue"
    if verdict.status is Status.HEALTHY or verdict.cause is Cause.IDLE:
        return None
    if verdict.culprits and all(culprit.phase for culprit in verdict.culprits):
        return None
    if verdict.cause is Cause.DEAD:
        return "death"
    is_due = any(s.state is State.STUCK or (s.in_rendezvous and s.waited >= 1) for s in snapshots)
    return "stuck" if is_due or verdict.cannot_heal or verdict.cause is Cause.INIT else None
