"""Keeping a job's lost time: the leader counts, and the other agents hold copies to go on from.

Dashboards add up totals that differ in ``since``, so no two of those may hold the same second.
Therefore only rank 0's host begins a count, and a leader keeps the one that it has exported.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.cluster.roster import store_address
from rankwatch.agent.lost_time.attempt import Attempt
from rankwatch.agent.lost_time.counting import Count
from rankwatch.agent.lost_time.judgement import Judgement
from rankwatch.agent.lost_time.pauses import MAX_KEPT, KnownPauses, Pause, RankPauses
from rankwatch.agent.lost_time.storage import TotalsFile
from rankwatch.agent.lost_time.totals import Totals
from rankwatch.agent.scheduling import in_daemon_thread
from rankwatch.agent.workers.worker import Worker
from rankwatch.options import state_dir

_COUNT_EVERY, _CALL_EVERY, _SAVE_EVERY = 0.9, 1.9, 10.0
# Rank 0's agent and those next in line call often. The rest call at these rates, all together.
_DEPUTIES, _CALLS_WITH_NEWS_PER_SECOND, _CALLS_PER_SECOND = 3, 10, 1
# A new leader waits this long for a copy from a file or another agent, before it counts.
_COPY_COMES_WITHIN = 4.0
_LAST_SAVE_TAKES = 1.0


class Report(msgspec.Struct, frozen=True):
    """Between agents, in both directions. Times are relative, so that no clocks are compared."""

    totals: Totals | None = None
    pauses: Annotated[tuple[Pause, ...], msgspec.Meta(max_length=MAX_KEPT)] = ()


class LostTime:
    def __init__(self, job: JobClient, judge: Callable[[], Judgement]) -> None:
        self._job, self._judge = job, judge
        self._count: Count | None = None
        self._attempt: Attempt | None = None
        self._ranks: dict[Worker, RankPauses] = {}
        self._known = KnownPauses()
        self._news: deque[Pause] = deque(maxlen=MAX_KEPT)
        self._local: TotalsFile | None = None
        self._disk: asyncio.Future[None] | None = None
        self._leads_since: float | None = None
        self._has_loaded = self._has_heard = self._has_counted = False
        self._looked_at, self._suspended_for = job.clock(), 0.0
        self._counted_at = self._saved_at = self._called_at = -math.inf
        self._saved: object = None
        self._spread = random.random()

    @property
    def exported(self) -> Totals | None:
        return self._copy() if self._has_counted else None

    def answer(self, report: Report) -> Report:
        """Another agent has turned to this one."""
        self._merge(report.totals)
        for pause in report.pauses:
            self._add(pause.shifted(self._now()))
        return Report(self._copy())

    async def step(self) -> None:
        """Call often, so that the job's last scrape has its end."""
        living = [worker for worker in self._job.workers.values() if not worker.has_ended]
        self._note_suspension(living)
        has_just_ended = bool(self._ranks) and not living
        if has_just_ended or self._now() - self._counted_at >= _COUNT_EVERY:
            self._update(living)
            self._use_disk()

    async def share(self) -> None:
        job, roster = self._job, self._job.roster
        if len(job.workers) == job.world_size:
            self._set_lead(leads=True)
        elif not roster.everyone:  # until it is known who leads, rank 0's host does if any must
            has_joined = self._attempt is not None and self._attempt.has_joined
            if roster.problem or (has_joined and store_address(job.workers) is None):
                self._set_lead(leads=0 in job.workers)
        elif (self._ranks or self._news) and self._is_call_due():
            now = self._called_at = self._now()
            report = Report(self._copy(), tuple(pause.shifted(-now) for pause in self._news))
            self._news.clear()
            reply = await job.call_leader("lost", report, Report)
            self._set_lead(leads=reply is None and (self._leads or bool(self._ranks)))
            self._has_heard |= reply is not None
            if reply and reply.totals:
                self._count = Count(reply.totals, self._now())
                self._save_locally()

    async def close(self) -> None:
        """Its workers may have been let go, so only their end is still looked at."""
        if all(worker.has_ended for worker in self._job.workers.values()):
            self._update([])
        if self._local:
            self._local.remove_old()

        async def finish() -> None:
            if self._disk:
                await self._disk
            if totals := self.exported:
                await self._save(totals)

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(finish(), _LAST_SAVE_TAKES)

    @property
    def _leads(self) -> bool:
        return self._leads_since is not None

    def _set_lead(self, *, leads: bool) -> None:
        if not leads:
            self._leads_since, self._has_counted = None, False
        elif self._leads_since is None:
            self._leads_since = self._job.clock()

    @property
    def _is_informed(self) -> bool:
        """Whether any earlier totals have had their chance to arrive."""
        job = self._job
        if self._leads_since is None:
            return self._has_loaded and self._has_heard
        if self._has_heard or (self._has_loaded and len(job.workers) == job.world_size):
            return True
        return job.clock() - self._leads_since > _COPY_COMES_WITHIN

    def _now(self) -> float:
        return self._job.clock() - self._suspended_for

    def _note_suspension(self, living: list[Worker]) -> None:
        before, self._looked_at = self._looked_at, self._job.clock()
        if living and living[0].is_suspended:
            self._suspended_for += self._looked_at - before

    def _copy(self) -> Totals | None:
        return self._count.totals(self._now()) if self._count else None

    def _merge(self, totals: Totals | None, age: float = 0.0) -> None:
        own = self._copy()
        if totals and own and self._has_counted and totals.since != own.since:
            return
        if totals and totals.supersedes(own):
            self._count = Count(totals, self._now() - max(age, 0.0))

    def _update(self, living: list[Worker]) -> None:
        job, now = self._job, self._now()
        self._counted_at, workers, judgement = now, list(job.workers.values()), self._judge()
        if self._local is None and workers:
            self._local = TotalsFile(workers[0].journal.directory.parent, job.run, job.incident_dir)
            self._take(self._local.read())
        if living and not (self._attempt and self._attempt.includes_any(living)):
            self._attempt = Attempt(living, now)
        if not (self._local and (attempt := self._attempt)):
            return
        attempt.follow(living, now) if living else attempt.end(workers, now)
        self._find_pauses(living, judgement, now)
        if self._count is None and 0 in job.workers and self._is_informed:
            since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))
            self._count = Count(Totals(since), attempt.launched - _COUNT_EVERY)
        if self._count and self._leads and self._is_informed and job.world_size:
            is_hung, self._has_counted = judgement.is_hung(attempt, now), True
            self._count.advance(
                attempt, job.world_size, now, is_hung=is_hung, shares=judgement.shares
            )
            # A counter that falls looks as if it was reset, so no scrape sees more than is saved.
            self._save_locally()

    def _save_locally(self) -> None:
        if self._local and (totals := self._copy()):
            with contextlib.suppress(OSError):
                self._local.write(totals, time.time())

    def _find_pauses(self, living: list[Worker], judgement: Judgement, now: float) -> None:
        found: list[Pause] = []
        for worker in self._ranks.keys() - living:
            found += self._ranks.pop(worker).finish()
        stragglers = judgement.stragglers
        others = [worker for worker in living if worker.info.rank not in stragglers]
        typical = min(others, key=lambda w: w.info.rank, default=None) if self._leads else None
        for worker in living:
            if worker not in self._ranks:
                self._ranks[worker] = RankPauses()
            # A straggler's score and uneven work hold every wait that is short enough for a step.
            is_scored = worker.info.rank in stragglers or judgement.is_uneven
            spent = worker.time_spent
            is_still = spent.stretches.has_stopped if is_scored else not worker.is_progressing
            found += self._ranks[worker].follow(
                spent.seconds, now, is_still=is_still, is_typical=worker is typical
            )
        for pause in found:
            if self._add(pause) and not self._leads:
                self._news.append(pause)

    def _add(self, pause: Pause) -> bool:
        if (added := self._known.add(pause)) and self._count:
            self._count.add(added)
        return added is not None

    def _is_call_due(self) -> bool:
        waited = self._now() - self._called_at
        is_deputy = len(self._job.roster.predecessors) <= _DEPUTIES
        if self._leads or is_deputy or 0 in self._job.workers:
            return waited >= _CALL_EVERY or not self._ranks
        if self._called_at == -math.inf:
            self._called_at = self._now()
            return False
        rate = _CALLS_WITH_NEWS_PER_SECOND if self._news else _CALLS_PER_SECOND
        since = self._now() - self._news[0].end if self._news else waited
        return since >= self._job.hosts / rate * 2 * self._spread + _CALL_EVERY

    def _use_disk(self) -> None:
        """Where a launch on other hosts finds it. That disk may hang."""
        if not self._job.workers or (self._disk and not self._disk.done()):
            return
        if not self._has_loaded:
            self._disk = asyncio.ensure_future(self._load())
        elif (totals := self.exported) and self._is_save_due(totals):
            self._disk = asyncio.ensure_future(self._save(totals))

    def _is_save_due(self, totals: Totals) -> bool:
        state = totals.next_start, totals.is_hung, bool(self._ranks)
        is_due = state != self._saved or self._job.clock() - self._saved_at >= _SAVE_EVERY
        if is_due:
            self._saved, self._saved_at = state, self._job.clock()
        return is_due

    def _take(self, saved: tuple[Totals, float] | None) -> None:
        if saved:
            self._merge(saved[0], time.time() - saved[1])

    def _shared_file(self) -> TotalsFile:
        job = self._job
        directory = Path(job.settings.lost_time_dir or state_dir() / "lost-time")
        return TotalsFile(directory, job.run, job.incident_dir)

    async def _load(self) -> None:
        self._take(await in_daemon_thread(self._shared_file().read))
        self._has_loaded = True

    async def _save(self, totals: Totals) -> None:
        file, at, is_last = self._shared_file(), time.time(), not self._ranks

        def write() -> None:
            file.write(totals, at)
            if is_last:
                file.remove_old()

        try:
            await in_daemon_thread(write)
        except OSError as error:
            self._job.warn(
                f"cannot save the job's lost time in {file.directory} ({error.strerror}), so a "
                "launch on other hosts would count from 0; set --lost-time-dir to a writable "
                "directory that they share"
            )
