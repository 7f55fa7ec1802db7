"""Diagnosing a job for as long as something is wrong with it.

An agent that sees a problem asks the agents ahead of it in the roster, and the first that answers
leads: it gathers snapshots and exports the verdict. So nothing is elected and nothing is stored,
and when the leader's host is lost the next agent simply finds nobody ahead of it.
"""

import asyncio
import math
from typing import Any

import msgspec

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.cluster.endings import EndingReports
from rankwatch.agent.evidence import questions
from rankwatch.agent.evidence.gather import Question
from rankwatch.agent.monitor import policy
from rankwatch.agent.monitor.attempts import Attempts
from rankwatch.agent.monitor.excuses import ExcusedRanks
from rankwatch.agent.monitor.gaps import Gaps, History
from rankwatch.agent.monitor.incident_trigger import Act, Diagnosis, IncidentTrigger
from rankwatch.agent.monitor.known_hang import KnownHang
from rankwatch.agent.monitor.pager import Pager
from rankwatch.agent.monitor.pages import Page
from rankwatch.agent.monitor.readers import Readers
from rankwatch.agent.workers.journal_reader import Stop
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import Reason, State
from rankwatch.diagnosis import engine, stuck
from rankwatch.diagnosis.verdict import Culprit, Status, Verdict
from rankwatch.records.snapshot import Snapshot

# The leader goes on diagnosing for this long after another agent has turned to it.
_LEASE = 3.0
_REJUDGED_WITHIN = 0.5
_EXPLAINED_WITHIN = _STEADY_WITHIN = 15.0
_HOSTS_PER_SECOND = 200
_MIN_INTERVAL, _ROUNDS_TO_CONFIRM = 0.7, 4
# Above this many ranks, even a request uses each agent's cached data and does not read the workers.
_MAX_RANKS_READ_AFRESH = 1024


class LeaderReply(msgspec.Struct, frozen=True):
    verdict: Verdict | None = None
    is_cancelled: bool = False
    is_saving: bool = False
    has_incident: bool = False
    page: Page | None = None
    decides_pages: bool = False
    gaps: History | None = None


class VerdictLoop:
    def __init__(self, job: JobClient, act: Act, readers: Readers) -> None:
        self.verdict: Verdict | None = None
        """The latest, our own or the leader's, for as long as there is a problem."""
        self.time_left: float | None = None
        """Until torch times out what has ``stalled``."""
        self.excuses = ExcusedRanks()
        self.gaps = Gaps(job)
        self.states: dict[int, State] = {}
        """Of all ranks, as the latest round found them."""
        self.incidents = IncidentTrigger(job, self.diagnose, act)
        self.endings = EndingReports(job)
        self._pager = Pager(job, readers)
        self.pages, self.reachable = self._pager.pages, self._pager.reachable
        self._job = job
        self._exported: Verdict | None = None
        self._stalled: float | None = None
        self._last_stop: Stop | None = None
        self._shows_stop_until = -math.inf
        self._debouncer = stuck.Debouncer()
        self._attempts = Attempts()
        self._counted: Verdict | None = None
        self._traced: set[int] = set()
        self._verified: set[int] = set()
        self._hang = KnownHang()
        self._under_way: dict[Question[Snapshot], asyncio.Task[Diagnosis]] = {}
        self._leads_until = self._failure_known_at = -math.inf
        self._next_round, self._quick_rounds = 0.0, 0
        self._decided_at = job.clock()
        self._wants_stacks = self._leader_is_saving = self._has_told_of_incident = False

    @property
    def exported(self) -> Verdict | None:
        """What ``/metrics`` shows."""
        return stop.verdict if (stop := self._shown_stop()) else self._exported

    @property
    def stalled(self) -> float | None:
        """How long the job has been held up by something that no worker exports."""
        stop = self._shown_stop()
        return stop.stalled if stop and not stop.verdict.culprits else self._stalled

    @property
    def is_busy(self) -> bool:
        """Whether the workers must be kept, even if they have all ended."""
        if self.incidents.is_busy or self._leader_is_saving or self.endings.unsent():
            return True
        if self._pager.is_busy:
            return True
        # A follower that has not heard of the incident would take over and save a second one.
        is_followed = self._job.clock() < self._leads_until
        return is_followed and self._has_incident() and not self._has_told_of_incident

    def has_explained(self, worker: Worker) -> bool:
        """Whether the verdict covers a worker's failure, or it is no use waiting for that."""
        settled = worker.outcome.settles_at if worker.outcome else math.inf
        return self._failure_known_at >= settled or self._job.clock() > settled + _EXPLAINED_WITHIN

    def note_restart(self) -> None:
        self.endings, self._hang = EndingReports(self._job), KnownHang()
        self.incidents.note_restart()
        self.gaps.note_restart()
        self.pages.note_restart(self._linger())
        if _is_failure(self.verdict) and self.verdict is not self._counted:
            self._attempts.note_restart(self.verdict)
            self._counted = self.verdict

    def lead(self, page: Page | None) -> LeaderReply:
        """Another agent sees a problem, and has turned to this one."""
        self._leads_until = self._job.clock() + _LEASE + self._interval()
        self._has_told_of_incident = self._has_incident()
        return LeaderReply(
            self.verdict and brief(self.incidents.locate(self.verdict)),
            self.endings.is_cancelled,
            self.incidents.is_busy,
            self._has_told_of_incident,
            self.pages.answer(page),
            self._pager.is_judged,
            self.gaps.history,
        )

    async def keep_page(self) -> None:
        """A loop of its own, so that a hang pages even if ``step`` fails or never returns."""
        self._pager.step(self.verdict, is_cancelled=self.endings.is_cancelled)
        if self.verdict and (place := self.incidents.locate(self.verdict).incident_place):
            self.pages.note_incident(place)
        if not (self._pager.is_judged or self._stop()):
            snapshots = [worker.snapshot() for worker in self._job.workers.values()]
            excused = [found.rank for found in _named(self.verdict) if found.phase]
            self._pager.decide(self.verdict, snapshots, excused)

    async def step(self) -> None:
        await self.endings.send()
        job, began = self._job, self._job.clock()
        if stop := self._stop():
            await self._keep_stop(stop)
            return
        failed = [worker for worker in job.workers.values() if worker.failure]
        if failed and all(worker.failure_is_settling for worker in failed):
            return
        is_needed = bool(failed) or began < self._leads_until or self._pager.needs_verdict
        is_needed |= self.gaps.needs_verdict
        if not (is_needed or any(map(policy.needs_verdict, job.workers.values()))):
            self.verdict = self._exported = self._stalled = None
            self._traced, self._verified, self._hang = set(), set(), KnownHang()
            self.states, self._wants_stacks, self._leader_is_saving = {}, False, False
            self.incidents.all_clear()
            self._note_decided()
            return
        if began < self._next_round:
            return
        leader = await self._call_leader()
        self._leader_is_saving = leader is not None and leader.is_saving
        if leader is None:
            await self._make_verdict(has_failure=bool(failed))
        else:
            self._follow(leader, has_failure=bool(failed))
        if _is_failure(self.verdict):
            self._failure_known_at = began
        # A new finding is confirmed in quick rounds, but only a few in a row, since a job that
        # merely waits now and then never gives a steady one.
        is_confirming = leader is None and not self._debouncer.is_steady(began)
        self._quick_rounds = self._quick_rounds + 1 if is_confirming else 0
        is_quick = self._quick_rounds % _ROUNDS_TO_CONFIRM != 0
        self._next_round = job.clock() + (_MIN_INTERVAL if is_quick else self._interval())

    async def diagnose(self, question: Question[Snapshot]) -> Diagnosis:
        """Callers that ask while a diagnosis is under way share it."""
        is_large = (self._job.world_size or 0) > _MAX_RANKS_READ_AFRESH
        if question is questions.FRESH_SNAPSHOT and is_large:
            question = questions.SNAPSHOT
        if question not in self._under_way:
            task = self._under_way[question] = asyncio.create_task(self._diagnose(question))
            task.add_done_callback(lambda _: self._under_way.pop(question))
        return await asyncio.shield(self._under_way[question])

    async def _diagnose(self, question: Question[Snapshot]) -> Diagnosis:
        answers = await self._job.ask(question)
        ended = {n: found for n, found in self.endings.received.items() if n in answers.errors}
        snapshots = list((ended | answers.found).values())
        if stop := self._stop():
            return self._after(stop), snapshots
        if not self.endings.is_cancelled and any(s.end and s.end.cancelled for s in snapshots):
            self.endings.note_cancellation()
            await asyncio.sleep(_REJUDGED_WITHIN)  # until the host has judged its endings anew
            return await self._diagnose(question)
        hosts, reach = self._job.roster.hosts, self._job.silences.reach()
        found = await asyncio.to_thread(engine.diagnose, snapshots, hosts, reach)
        judged = self._debouncer.judge(found, snapshots, self._job.clock())
        verdict = self._attempts.annotate(self._hang.keep(judged, snapshots))
        return self.incidents.locate(verdict, snapshots), snapshots

    async def _call_leader(self) -> LeaderReply | None:
        offered = self.pages.offer() if self._job.roster.predecessors else None
        if leader := await self._job.call_leader("lead", offered, LeaderReply):
            self.pages.merge(leader.page, is_leaders=True)
            if leader.decides_pages:
                self._note_decided()
        return leader

    def _note_decided(self) -> None:
        self._decided_at = self._job.clock()
        self._pager.note_judged(self._interval())

    async def _make_verdict(self, *, has_failure: bool) -> None:
        known, page = self.verdict, self.pages.current
        is_over = has_failure and all(worker.has_ended for worker in self._job.workers.values())
        is_over &= page is not None and page.has_failure
        if is_over and known and _is_failure(known) and known.culprits and not known.will_restart:
            self._note_decided()
            return  # the other agents are leaving, so a new round would only see less
        self._wants_stacks |= has_failure
        wants_stacks = self._wants_stacks or self.gaps.needs_stacks
        if not wants_stacks:
            verdict, snapshots = await self.diagnose(questions.CACHED_SNAPSHOT)
            wants_stacks = self._wants_stacks = policy.needs_stacks(verdict, snapshots)
        if wants_stacks:
            verdict, snapshots = await self.diagnose(questions.SNAPSHOT)
            if await self._look_closer(verdict, self.gaps.as_if_stuck(snapshots)):
                verdict, snapshots = await self.diagnose(questions.SNAPSHOT)
        now = self._job.clock()
        is_steady = any(s.has_failed for s in snapshots) or self._debouncer.is_steady(now)
        if is_steady:
            self.verdict = verdict
            self._hang.note(verdict)
            self.states = {one.rank: one.state for one in snapshots if one.state}
            self.incidents.consider(verdict, snapshots)
            self._exported = verdict if policy.should_export(verdict, snapshots) else None
            self._stalled = stuck.unrecorded_stall(verdict, snapshots) if self._exported else None
            self.time_left = stuck.time_left(snapshots)
            self.excuses.update(verdict, snapshots, now)
            self._decided_at = now
        # A verdict that keeps changing names nobody, but the ranks' own symptoms still page.
        if (is_steady or now - self._decided_at > _STEADY_WITHIN) and not self._stop():
            self._pager.decide(verdict if is_steady else None, snapshots, self.excuses.at(now))
            self._pager.note_judged(self._interval())
        await self.gaps.judge(snapshots, is_excused=bool(self.excuses.at(now)))

    async def _look_closer(self, verdict: Verdict, snapshots: list[Snapshot]) -> bool:
        """Have a few ranks read for what their snapshots lack. Returns whether any was asked."""
        moving = policy.awaited_but_moving(verdict, snapshots)
        # The trace has the line of each call, and shows which threads make the calls.
        untraced = (moving | policy.sides_of_mismatch(verdict)) - self._traced
        self._traced |= untraced
        absent = policy.may_hide_a_message(verdict, snapshots)
        unverified, self._verified = absent - self._verified, absent
        with_frames = questions.INCIDENT_TRACES[False][1]
        asked: list[tuple[Question[Any], set[int]]]
        asked = [(with_frames, untraced), (questions.READ_STACK, moving)]
        asked.append((questions.READ_DEVICE_ENTRIES, unverified))
        await asyncio.gather(*(self._job.ask(what, ranks) for what, ranks in asked if ranks))
        return bool(untraced or unverified)

    def _follow(self, leader: LeaderReply, *, has_failure: bool) -> None:
        self.verdict, self._stalled = leader.verdict, None
        self.gaps.follow(leader.gaps)
        if leader.verdict:  # this agent may have to take over
            self._hang.note(leader.verdict)
        # After a failure any agent may be the last one that is scraped, so each exports it.
        self._exported = leader.verdict if has_failure and _is_failure(leader.verdict) else None
        if leader.has_incident:
            self.incidents.mark_workers(leader.verdict.incident_place if leader.verdict else None)
        if leader.is_cancelled:
            self.endings.note_cancellation()

    def _stop(self) -> Stop | None:
        """The hang for which this attempt's workers are killed. Their deaths explain nothing."""
        return next(filter(None, (w.journal.stop for w in self._job.workers.values())), None)

    def _after(self, stop: Stop) -> Verdict:
        outcomes = (worker.outcome for worker in self._job.workers.values())
        will_restart = any(found and found.reason is Reason.RESTARTING for found in outcomes)
        return msgspec.structs.replace(stop.verdict, will_restart=will_restart)

    async def _keep_stop(self, stop: Stop) -> None:
        if self.pages.current is None:  # a blocked rank's agent may not have heard of it yet
            await self._call_leader()
        self.pages.note_stop(stop)
        self._note_decided()
        now, linger = self._job.clock(), self._linger()
        self.verdict, self._last_stop = self._after(stop), stop
        self._failure_known_at, self._shows_stop_until = now, now + linger
        self._exported = self._stalled = self.time_left = None
        self.states, self._leader_is_saving = {}, False

    def _shown_stop(self) -> Stop | None:
        """A restart can be over between two scrapes, so a stop is shown for ``--linger`` longer.

        Only a new problem that pages by itself takes its place sooner.
        """
        is_replaced = self._exported and self._exported.culprits and not self._exported.will_restart
        is_recent = self._job.clock() < self._shows_stop_until and not is_replaced
        return self._stop() or (self._last_stop if is_recent else None)

    def _linger(self) -> float:
        return max(worker.info.linger for worker in self._job.workers.values())

    def _has_incident(self) -> bool:
        return any(worker.has_incident for worker in self._job.workers.values())

    def _interval(self) -> float:
        return max(_MIN_INTERVAL, self._job.hosts / _HOSTS_PER_SECOND)


def _is_failure(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.status is Status.FAILED


def _named(verdict: Verdict | None) -> tuple[Culprit, ...]:
    return (verdict.culprits or verdict.suspects) if verdict else ()


def brief(verdict: Verdict) -> Verdict:
    """Every agent with a waiting rank asks each second, so a large job's lists are left out."""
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
