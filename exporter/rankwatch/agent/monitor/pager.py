"""Who decides about a job's page: the leader, or else each agent from its own ranks."""

import math
from collections.abc import Collection, Sequence

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.monitor.page_policy import Findings
from rankwatch.agent.monitor.pages import Pages
from rankwatch.agent.monitor.reachable import ReachableRanks
from rankwatch.agent.monitor.readers import Readers
from rankwatch.agent.workers import symptoms
from rankwatch.catalogue import Reason
from rankwatch.diagnosis.verdict import Cause, Verdict
from rankwatch.records.snapshot import Snapshot

# A verdict takes a few rounds, and longer where the leader's host has just been lost.
_VERDICT_TAKES, _ROUNDS = 20.0, 3
_LOOKS_AT_ALL_EVERY = 3.0


class Pager:
    def __init__(self, job: JobClient, readers: Readers) -> None:
        self.pages = Pages(job, readers)
        self.reachable = ReachableRanks(job, readers)
        self._job = job
        self._has_symptom = self._was_cancelled = False
        self._valid_for = _VERDICT_TAKES
        self._judged_at, self._looked_at, self._ended_at = job.clock(), -math.inf, math.inf

    @property
    def needs_verdict(self) -> bool:
        return self._has_symptom or self.pages.current is not None

    @property
    def is_judged(self) -> bool:
        """Whether a leader has decided lately, on a steady verdict."""
        return self._job.clock() - self._judged_at < self._valid_for

    @property
    def is_busy(self) -> bool:
        """Whether the job's end may yet open or close a page, which must then be scraped."""
        if page := self.pages.current:
            is_undecided = not page.has_failure
        else:
            reasons = (w.outcome.reason for w in self._job.workers.values() if w.outcome)
            is_undecided = any(reason in (Reason.DEAD, Reason.ABORTED) for reason in reasons)
        is_recent = self._job.clock() - self._ended_at < self._valid_for + _LOOKS_AT_ALL_EVERY
        return (is_undecided and is_recent) or self.pages.is_delayed

    def note_judged(self, interval: float) -> None:
        """``interval`` is the time between two rounds."""
        self._judged_at, self._valid_for = self._job.clock(), _VERDICT_TAKES + _ROUNDS * interval

    def decide(
        self, verdict: Verdict | None, snapshots: Sequence[Snapshot], excused: Collection[int]
    ) -> None:
        self.pages.decide(Findings(verdict, snapshots, self._job.world_size or 0, excused))

    def step(self, verdict: Verdict | None, *, is_cancelled: bool) -> None:
        """Follow this host's own workers. Those that make progress are looked at less often."""
        job, now, workers = self._job, self._job.clock(), self._job.workers.values()
        has_ended = all(worker.has_ended for worker in workers)
        self._ended_at = min(self._ended_at, now) if has_ended else math.inf
        # A hung rank may not act on the signal, and the SIGKILL that follows ends this agent too.
        is_cancelled |= any(w.is_cancelled if w.has_ended else w.was_told_to_stop for w in workers)
        if is_cancelled and not self._was_cancelled:
            self.pages.note_cancellation()
        self._was_cancelled = is_cancelled
        looks_at_all = now - self._looked_at >= _LOOKS_AT_ALL_EVERY
        living = (worker for worker in workers if not worker.has_ended)
        views = [worker.view() for worker in living if looks_at_all or not worker.is_progressing]
        if looks_at_all:
            self._looked_at, self._has_symptom = now, False
        found = map(symptoms.of, views)
        self._has_symptom |= any(one.is_near_timeout or one.unhealthy for one in found)
        page = self.pages.current
        is_apart = page.is_partial if page else verdict is None or _lacks_ranks(verdict)
        self.reachable.update(
            {view.info.rank: view.progress for view in views if view.has_joined},
            is_apart=is_apart and len(job.workers) < (job.world_size or 0),
            has_page=page is not None,
        )
        self.pages.refresh()


def _lacks_ranks(verdict: Verdict) -> bool:
    """A large job's verdict comes without its list of them."""
    named = verdict.culprits or verdict.suspects
    return bool(verdict.no_data) or any(one.cause is Cause.UNREACHABLE for one in named)
