"""Opening a job's incidents, and handing them to the sinks. One hang is one incident."""

from __future__ import annotations

import asyncio
import math
import socket
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.monitor import policy
from rankwatch.agent.scheduling import Tasks
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis.verdict import Status, Straggler, Verdict
from rankwatch.records import as_text
from rankwatch.records.snapshot import Snapshot

Diagnosis = tuple[Verdict, list[Snapshot]]

# A restarted agent needs a moment to see that a hang is still there.
_WARM_UP = 10.0
# In a hang every host's timers expire. Only this many agents then save the whole job.
_MAX_WHOLE_JOB_SAVERS = 4
_SNAPSHOTS_TAKE = 2.0
_SAME_STRAGGLER_AFTER, _NEXT_STRAGGLER_AFTER = 6 * 3600.0, 600.0


@dataclass(eq=False)
class Incident:
    """Something that is worth acting on. The sink that saves it fills in from ``path`` on."""

    job: JobClient
    trigger: str
    """One of stuck, death, backend, overdue, timer, pause, straggler, periodic and request."""
    diagnosing: asyncio.Future[Diagnosis]
    only_here: bool = False
    """Whether it is about this host's ranks alone, because every host has one like it."""
    follows: Incident | None = None
    """The open incident in whose hang this death or timer happened."""
    notes: dict[object, Any] = field(default_factory=dict)
    """What a sink keeps for its follow-up, under the sink as the key. It goes with the incident."""
    path: Path | None = None
    problem: str | None = None
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once ``path`` is known, or it is certain that there will be none."""
    local_part_saved: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once this host's traces and Python stacks are saved, or cannot be."""
    handled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once every sink is done with it."""

    @property
    def place(self) -> str | None:
        """``HOST:FOLDER``"""
        return f"{socket.gethostname()}:{as_text(self.path)}" if self.path else None

    async def diagnosis(self) -> Diagnosis:
        """The verdict and its snapshots. For some triggers they are still being gathered."""
        return await asyncio.shield(self.diagnosing)


Act = Callable[[Incident], Coroutine[Any, Any, None]]


class IncidentTrigger:
    def __init__(
        self,
        job: JobClient,
        diagnose: Callable[[Question[Snapshot]], Coroutine[Any, Any, Diagnosis]],
        act: Act,
    ) -> None:
        self._job, self._diagnose, self._act = job, diagnose, act
        self._began = self._last_periodic = job.clock()
        self._open: Incident | None = None
        self._pause: Incident | None = None
        self.add_findings: Callable[[Verdict], Verdict] = lambda verdict: verdict
        """Adds what slows the job."""
        self._straggler: tuple[int, float] = -1, -math.inf
        self._has_endings = False
        self._requested: asyncio.Task[Incident] | None = None
        self._tasks = Tasks(job.warn)

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def is_open(self, incident: Incident) -> bool:
        """Whether its problem goes on: the job has neither recovered nor been restarted."""
        return incident is self._open

    def consider(self, verdict: Verdict, snapshots: list[Snapshot]) -> None:
        """The leader calls this with each steady verdict."""
        trigger = policy.incident_trigger(verdict, snapshots)
        if trigger is None:
            if verdict.status is Status.HEALTHY and not verdict.suspects:
                self.all_clear()
            return
        known = asyncio.get_running_loop().create_future()
        known.set_result((verdict, snapshots))
        if trigger == "pause":  # it only warns, and leaves the way open for the hang's own incident
            if not (self._pause or self._open):
                self._pause = Incident(self._job, trigger, known)
                self._tasks.start(self._act(self._pause))
            return
        if self._open is None and not any(snapshot.has_incident for snapshot in snapshots):
            self._open, self._has_endings = Incident(self._job, trigger, known), trigger == "death"
            self._tasks.start(self._act(self._open))
        elif trigger == "death" and self._open and self._open.path and not self._has_endings:
            self._has_endings = True
            self._tasks.start(self._act(Incident(self._job, trigger, known, follows=self._open)))
        self.mark_workers(_place(self._open) or _named_in(snapshots))

    def consider_stragglers(self, found: Sequence[Straggler]) -> None:
        """The reason and the line are saved, since they are gone once the rank has caught up."""
        rank, saved_at = self._straggler
        if not found or self.is_busy:
            return
        is_same = any(one.rank == rank for one in found)
        wait = _SAME_STRAGGLER_AFTER if is_same else _NEXT_STRAGGLER_AFTER
        if self._job.clock() - saved_at >= wait:
            self._straggler = found[0].rank, self._job.clock()
            self._tasks.start(self._act(self._new("straggler", questions.CACHED_SNAPSHOT)))

    def mark_workers(self, place: str | None = None) -> None:
        """The mark travels in their snapshots, so that a new leader opens no second incident."""
        for rank, worker in self._job.workers.items():
            is_first = rank == min(self._job.workers)
            worker.set_incident((is_first and place) or worker.incident or "")

    def locate(self, verdict: Verdict, snapshots: Sequence[Snapshot] = ()) -> Verdict:
        """The verdict with the place of its problem's incident, once there is one."""
        if verdict.status is Status.HEALTHY and not (verdict.cause or verdict.suspects):
            return verdict
        place = _place(self._open) or _named_in([*self._job.workers.values(), *snapshots])
        if not (self._open or any(worker.has_incident for worker in self._job.workers.values())):
            place = place or _place(self._pause)
        return verdict.with_incident(place) if place else verdict

    def all_clear(self) -> None:
        is_sure = self._open or self._job.clock() - self._began > _WARM_UP
        if is_sure and not self.is_busy and not any(map(_is_doomed, self._job.workers.values())):
            self._open = self._pause = None
            for worker in self._job.workers.values():
                worker.set_incident(None)

    def note_restart(self) -> None:
        self._open = None

    async def step(self) -> None:
        """Open the incidents that need no verdict first: periodic ones, and those of timers."""
        job = self._job
        if expired := [worker for worker in job.workers.values() if worker.is_holding_kill]:
            incident = self._for_timers(expired)
            self._tasks.start(self._act(incident))
            await incident.local_part_saved.wait()
            await asyncio.wait([incident.diagnosing], timeout=_SNAPSHOTS_TAKE)
            for worker in expired:
                worker.release_kill()
        every, is_first = job.settings.incident_every, 0 in job.workers
        is_running = not all(worker.has_ended for worker in job.workers.values())
        if every and is_first and is_running and job.clock() - self._last_periodic >= every:
            self._last_periodic = job.clock()
            if not self.is_busy:
                self._tasks.start(self._act(self._new("periodic", questions.SNAPSHOT)))

    async def on_request(self) -> Incident:
        """Requests that overlap share one incident."""

        async def act() -> Incident:
            await self._act(incident := self._new("request", questions.FRESH_SNAPSHOT))
            return incident

        if self._requested is None or self._requested.done():
            self._requested = self._tasks.start(act())
        return await asyncio.shield(self._requested)

    def stop(self) -> None:
        self._tasks.cancel()

    def _for_timers(self, expired: list[Worker]) -> Incident:
        if self._open and self._open.path:
            return Incident(self._job, "timer", self._open.diagnosing, follows=self._open)
        incident = self._new("timer", questions.SNAPSHOT)
        is_far_down = len(self._job.roster.predecessors) >= _MAX_WHOLE_JOB_SAVERS
        incident.only_here = is_far_down or any(worker.has_incident for worker in expired)
        if any(map(_is_doomed, expired)):
            self._open, self._has_endings = incident, False
            self.mark_workers()
        return incident

    def _new(self, trigger: str, question: Question[Snapshot]) -> Incident:
        async def diagnose() -> Diagnosis:
            verdict, snapshots = await self._diagnose(question)
            return self.add_findings(verdict), snapshots

        return Incident(self._job, trigger, self._tasks.start(diagnose()))


def _place(incident: Incident | None) -> str | None:
    return incident.place if incident else None


def _named_in(ranks: Sequence[Worker | Snapshot]) -> str | None:
    return next((rank.incident for rank in ranks if rank.incident), None)


def _is_doomed(worker: Worker) -> bool:
    return worker.expiry is not None and worker.expiry.kills
