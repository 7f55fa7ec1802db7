"""Diagnosing a job when something is wrong with it.

An agent that sees trouble asks the agents ahead of it in the roster, and the first that answers
leads: it gathers snapshots and exports the verdict. So nothing is elected and nothing is stored,
and when the leader's host is lost the next agent simply finds nobody ahead of it.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence

import msgspec

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions, snapshots
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.monitor.incident_trigger import Diagnosis, IncidentTrigger
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis import engine
from rankwatch.diagnosis.patience import Patience, longest_wait
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.records.snapshot import Snapshot

_CALL_PATIENCE = 1.2
_LEASE = 3.0
_HOST_TICK = 0.5
_EXPLAINED_WITHIN = 15.0
_HOSTS_PER_SECOND = 200
_SHORTEST_INTERVAL, _LOOKS_TO_CONFIRM = 0.7, 4
# Past this many ranks, even a request makes do with what the agents have already read.
_MOST_AFRESH = 1024
_NEED_STACKS = {Cause.DEADLOCK, Cause.MISMATCH, Cause.DEAD}


class Lead(msgspec.Struct, frozen=True):
    """What an agent tells one that turns to it."""

    verdict: Verdict | None = None
    is_cancelled: bool = False
    is_saving: bool = False
    has_incident: bool = False


class VerdictLoop:
    def __init__(self, job: JobClient) -> None:
        self.verdict: Verdict | None = None
        """The latest, our own or the leader's, for as long as there is trouble."""
        self.exported: Verdict | None = None
        self.states: dict[int, State] = {}
        """Of all ranks, as the latest look found them."""
        self.incidents = IncidentTrigger(job, self.diagnose)
        self._job = job
        self._leader_is_saving = False
        self._patience = Patience()
        self._under_way: dict[Question[Snapshot], asyncio.Task[Diagnosis]] = {}
        self._endings: dict[int, Snapshot] = {}
        self._told: set[tuple[Worker, bool]] = set()
        self._asked_until = -math.inf
        self._next_look, self._quick_looks = 0.0, 0
        self._failure_known_at = -math.inf
        self._wants_stacks = False
        self._is_cancelled = False

    # What the host asks.

    def has_explained(self, worker: Worker) -> bool:
        """Whether the verdict covers a worker's failure, so that both are scraped together."""
        settled = worker.settles_at
        return self._failure_known_at >= settled or self._job.clock() > settled + _EXPLAINED_WITHIN

    @property
    def is_busy(self) -> bool:
        """Whether the workers must stay, though they have all ended."""
        is_saving = self.incidents.is_busy or self._leader_is_saving
        return is_saving or bool(self._job.roster.others and self._untold())

    def start_afresh(self) -> None:
        """The launcher has started the workers again."""
        self._endings, self._told, self._is_cancelled = {}, set(), False
        self.incidents.start_afresh()

    # What other agents ask.

    def lead(self) -> Lead:
        self._asked_until = self._job.clock() + _LEASE + self._interval()
        return Lead(
            self.verdict and _brief(self.verdict),
            self._is_cancelled,
            self.incidents.is_busy,
            any(worker.deadlines.is_covered for worker in self._job.workers.values()),
        )

    def note_endings(self, ended: Sequence[Snapshot]) -> None:
        """Their agent may be gone by the time that we need them."""
        self._endings |= {snapshot.rank: snapshot for snapshot in ended}
        if any(snapshot.end and snapshot.end.cancelled for snapshot in ended):
            self._cancel()

    # Looking.

    async def diagnose(self, question: Question[Snapshot]) -> Diagnosis:
        """Those who ask while one is under way share it."""
        if question is questions.THOROUGH_SNAPSHOT and (self._job.world_size or 0) > _MOST_AFRESH:
            question = questions.SNAPSHOT
        if question not in self._under_way:
            task = self._under_way[question] = asyncio.create_task(self._diagnose(question))
            task.add_done_callback(lambda _: self._under_way.pop(question))
        return await asyncio.shield(self._under_way[question])

    async def _diagnose(self, question: Question[Snapshot]) -> Diagnosis:
        answers = await self._job.ask(question)
        known = {rank: found for rank, found in self._endings.items() if rank in answers.errors}
        taken = list((known | answers.found).values())
        if (
            any(snapshot.end and snapshot.end.cancelled for snapshot in taken)
            and not self._is_cancelled
        ):
            self._cancel()
            await asyncio.sleep(_HOST_TICK)  # our own workers' endings are judged anew
            return await self._diagnose(question)
        found = await asyncio.to_thread(engine.diagnose, taken, self._job.roster.hosts)
        return self._patience.judge(found, taken, self._job.clock()), taken

    async def step(self) -> None:
        await self._tell_endings()
        job, began = self._job, self._job.clock()
        workers = job.workers.values()
        has_failure = any(w.failure and began >= w.settles_at for w in workers)
        is_settling = any(w.failure and began < w.settles_at for w in workers) and not has_failure
        if is_settling:
            return
        if not (has_failure or began < self._asked_until or any(map(_is_troubled, workers))):
            self.verdict = self.exported = None
            self.states, self._wants_stacks, self._leader_is_saving = {}, False, False
            self.incidents.calm()
            return
        if began < self._next_look:
            return
        lead = await job.call_first(job.roster.predecessors, "lead", None, Lead, _CALL_PATIENCE)
        self._leader_is_saving = lead is not None and lead.is_saving
        if lead is None:
            await self._look(has_failure)
        else:
            self.verdict = lead.verdict
            # After a failure, any agent may be the last one that is scraped.
            self.exported = lead.verdict if has_failure and _is_failure(lead.verdict) else None
            if lead.has_incident:
                self.incidents.cover()
            if lead.is_cancelled:
                self._cancel()
        if _is_failure(self.verdict):
            self._failure_known_at = began
        is_confirming = lead is None and not self._patience.is_steady(began)
        # A job that only waits now and then never gives a steady finding.
        self._quick_looks = self._quick_looks + 1 if is_confirming else 0
        is_quick = self._quick_looks % _LOOKS_TO_CONFIRM != 0
        self._next_look = job.clock() + (_SHORTEST_INTERVAL if is_quick else self._interval())

    async def _look(self, has_failure: bool) -> None:
        """Most waits are harmless, so stacks are taken only once they could matter."""
        known = self.verdict
        is_over = has_failure and all(worker.has_ended for worker in self._job.workers.values())
        if is_over and known and _is_failure(known) and known.culprits and not known.will_restart:
            return None  # the other agents are leaving, so a new look would only see less
        self._wants_stacks |= has_failure
        verdict, taken = await self.diagnose(
            questions.SNAPSHOT if self._wants_stacks else questions.GLANCE
        )
        is_long = longest_wait(verdict, taken) >= 0.5
        matters = is_long or verdict.status is not Status.HEALTHY
        if not self._wants_stacks and (
            matters or {c.cause for c in verdict.suspects} & _NEED_STACKS
        ):
            self._wants_stacks = True
            return await self._look(has_failure)
        has_ended = any(snapshot.end and snapshot.end.reason for snapshot in taken)
        if not (has_ended or self._patience.is_steady(self._job.clock())):
            return None
        self.verdict = verdict
        self.states = {snapshot.rank: snapshot.state for snapshot in taken if snapshot.state}
        self.incidents.consider(verdict, taken)
        self.exported = verdict if _is_for_export(verdict, taken, is_long) else None
        return None

    def _interval(self) -> float:
        return max(_SHORTEST_INTERVAL, self._job.hosts / _HOSTS_PER_SECOND)

    def _untold(self) -> list[Worker]:
        """Ended workers that our peers should hear of, since this agent may soon leave."""
        workers = self._job.workers.values()
        all_ended = all(worker.has_ended for worker in workers)
        worth = (w for w in workers if w.has_ended and (all_ended or w.is_cancelled))
        return [worker for worker in worth if (worker, worker.is_cancelled) not in self._told]

    async def _tell_endings(self) -> None:
        job = self._job
        for worker in job.workers.values():
            if worker.has_ended and worker.launcher:
                worker.launcher.poll()  # it may have been signalled only milliseconds earlier
        untold = [w for w in self._untold() if not w.failure or job.clock() >= w.settles_at]
        if untold and job.roster.others:
            told = [(worker, worker.is_cancelled) for worker in untold]
            ended = [snapshots.from_memory(worker) for worker in untold]
            calls = [
                job.call(p, "ended", ended, bool, _CALL_PATIENCE) for p in job.roster.others[:3]
            ]
            await asyncio.gather(*calls, return_exceptions=True)
            self._told.update(told)

    def _cancel(self) -> None:
        """A stop that was signalled on one host explains the lost connections on the others."""
        self._is_cancelled = True
        for worker in self._job.workers.values():
            worker.hear_of_cancellation()


def _is_troubled(worker: Worker) -> bool:
    if worker.has_ended or worker.is_plainly_fine:
        return False
    view = worker.view()
    is_overdue = view.condition.reason is Reason.OVERDUE
    return view.is_waiting or is_overdue or view.condition.state in (State.IDLE, State.FAILED)


def _is_failure(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.status is Status.FAILED


def _is_for_export(verdict: Verdict, taken: Sequence[Snapshot], is_long: bool) -> bool:
    if verdict.status is Status.HEALTHY:
        return any(is_long or suspect.phase for suspect in verdict.suspects)
    if any(snapshot.end and snapshot.end.reason for snapshot in taken):
        return True
    # A mismatch in a finished collective hangs nothing, so it must not page.
    is_silent = verdict.cause is Cause.MISMATCH and verdict.status is Status.FAILED
    is_overdue = any(snapshot.overdue for snapshot in taken) and bool(verdict.culprits)
    return (is_long or is_overdue or verdict.cannot_heal) and not is_silent


def _brief(verdict: Verdict) -> Verdict:
    """Every troubled agent asks each second, so a large job's lists are left out."""
    if len(verdict.victims) + len(verdict.no_data) < 2000:
        return verdict
    return msgspec.structs.replace(
        verdict,
        victims=(),
        no_data=(),
        waits=verdict.waits[:10],
        culprits=verdict.culprits[:16],
        suspects=verdict.suspects[:16],
        notes=("the lists are cut short here; a request with access gets them whole",),
    )
