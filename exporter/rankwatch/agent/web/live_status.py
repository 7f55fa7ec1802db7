"""A job as the status page shows it at each refresh. Nothing here reads from a worker."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import questions
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.performance import steps
from rankwatch.agent.workers.view import WorkerView
from rankwatch.catalogue import WAITING_AFTER, State, ThreadActivity
from rankwatch.diagnosis import engine, stuck
from rankwatch.diagnosis.verdict import Cause, Status, Verdict
from rankwatch.ranks import by_reason, in_words
from rankwatch.records.snapshot import Snapshot
from rankwatch.webui.verdicts import Headline, headline
from rankwatch.webui.wording import duration

# However many pages are open, the job's other agents are asked for this many ranks a second.
_RANKS_PER_SECOND = 200
_QUIET_AFTER, _QUIET_STEPS = 10.0, 3
# While the verdict is still healthy, the first of these states that a rank has heads the page.
_NOT_GREEN = {
    State.FAILED: Headline("failing", "bad"),
    State.FROZEN: Headline("unresponsive", "warning"),
    State.GIL: Headline("unresponsive", "warning"),
    State.STUCK: Headline("waiting", "warning"),
    State.EXITED: Headline("ending", "neutral"),
    State.INITIALIZING: Headline("starting", "neutral"),
}


@dataclass(frozen=True)
class LiveStatus:
    verdict: Verdict
    heading: Headline
    size: int
    states: Mapping[int, State]
    hosts: Mapping[int, str] = field(default_factory=dict)
    facts: Sequence[tuple[str, str]] = ()
    is_partial: bool = False
    """Whether the job has other hosts, which were not asked."""
    others_age: float = 0.0
    """Of what is known of the other hosts."""


@dataclass(frozen=True)
class _Survey:
    """What is kept of all ranks' snapshots."""

    at: float
    verdict: Verdict | None
    states: Mapping[int, State]
    waited: float
    time_left: float | None


class JobWatch:
    """What all open pages of one attempt of a job share."""

    def __init__(self, job: JobClient) -> None:
        self._first_pid = _first_pid(job)
        self._survey: _Survey | None = None
        self._asking = asyncio.Lock()
        # Judging with the verdict loop's own debouncer could restart its wait, and delay a page.
        self._debouncer = stuck.Debouncer()
        self._on_request: Verdict | None = None

    def is_of(self, job: JobClient) -> bool:
        return self._first_pid == _first_pid(job)

    def after_read(
        self, monitor: JobMonitor, verdict: Verdict, snapshots: Sequence[Snapshot]
    ) -> LiveStatus:
        """A person has just had the workers read, which shows more than memory does."""
        self._survey, self._on_request = _summed_up(monitor.job, verdict, snapshots), verdict
        return _status(monitor, verdict, self._survey)

    async def refreshed(self, monitor: JobMonitor) -> LiveStatus:
        """For a client with access, from the memory of all the job's agents."""
        max_age = max(1.0, _size(monitor.job) / _RANKS_PER_SECOND)
        async with self._asking:
            if self._survey is None or monitor.job.clock() - self._survey.at >= max_age:
                self._survey = await self._ask(monitor)
        survey, verdict = self._survey, monitor.cached_verdict()
        if survey.verdict and not monitor.verdicts.verdict:
            verdict = survey.verdict
        if verdict.status is Status.HEALTHY and (seen := self._on_request):
            # Only a read of the whole trace finds a mismatch that hangs nothing.
            is_silent = seen.status is Status.FAILED and seen.cause is Cause.MISMATCH
            verdict = seen if is_silent else verdict
        return _status(monitor, verdict, survey)

    async def _ask(self, monitor: JobMonitor) -> _Survey:
        job, verdict = monitor.job, None
        snapshots = list((await job.ask(questions.CACHED_SNAPSHOT)).found.values())
        # An agent whose own ranks do not wait has no verdict, even if all others wait for them.
        if monitor.verdicts.verdict is None:
            found = await asyncio.to_thread(engine.diagnose, snapshots, job.roster.hosts)
            verdict = self._debouncer.judge(found, snapshots, job.clock())
            verdict = monitor.incidents.locate(verdict, snapshots)
        return _summed_up(job, verdict, snapshots)


def from_memory(monitor: JobMonitor) -> LiveStatus:
    """For a client without access, from this agent alone."""
    return _status(monitor, monitor.cached_verdict(), None)


def _summed_up(job: JobClient, verdict: Verdict | None, snapshots: Sequence[Snapshot]) -> _Survey:
    living = [snapshot for snapshot in snapshots if not snapshot.end]
    left = [*(snapshot.time_left for snapshot in living), stuck.time_left(living)]
    return _Survey(
        job.clock(),
        verdict,
        {snapshot.rank: snapshot.state for snapshot in snapshots if snapshot.state},
        max((snapshot.waited_seconds or 0.0 for snapshot in living), default=0.0),
        min((seconds for seconds in left if seconds is not None), default=None),
    )


def _status(monitor: JobMonitor, verdict: Verdict, survey: _Survey | None) -> LiveStatus:
    job = monitor.job
    views = [worker.view() for _, worker in sorted(job.workers.items())]
    living = [view for view in views if not view.has_ended]
    here = _summed_up(job, None, [worker.snapshot() for worker in job.workers.values()])
    states = {**(survey.states if survey else monitor.verdicts.states), **here.states}
    if not stuck.is_held_back(verdict):
        verdict = monitor.performance.add_to(verdict)
    heading, gaps = _heading(verdict, states, living), monitor.verdicts.gaps
    if gaps.stall and verdict.status is Status.HEALTHY:
        heading, summary = Headline("stalled", "warning"), f"{stuck.SHORT_WAIT}{gaps.stall.warning}"
        verdict = msgspec.structs.replace(verdict, summary=summary)
    learned = [("learned threshold", duration(gaps.threshold))] if gaps.threshold and living else []
    has_others = _size(job) > len(job.workers)
    surveys = [here, survey] if survey and has_others else [here]
    is_held_up = bool(verdict.waits) or verdict.status in (Status.STUCK, Status.UNKNOWN)
    waits = _wait_facts(surveys, heading) if is_held_up else []
    time_facts = [] if waits else _time_facts(living)
    return LiveStatus(
        verdict,
        heading,
        _size(job),
        states,
        {**job.roster.hosts, **{view.info.rank: view.info.hello.host for view in views}},
        [*waits, *_progress_facts(living, is_moving=not waits), *learned, *time_facts],
        is_partial=has_others and survey is None,
        others_age=here.at - surveys[-1].at,
    )


def _heading(
    verdict: Verdict, states: Mapping[int, State], living: Sequence[WorkerView]
) -> Headline:
    """Green is a claim, so it needs ranks that are seen to make progress."""
    found, seen = headline(verdict), set(states.values())
    if found.tone != "good":
        return found
    if not living and State.FAILED not in seen:
        return Headline("ended", "neutral")
    if worst := next((heading for state, heading in _NOT_GREEN.items() if state in seen), None):
        return worst
    if all(map(_is_quiet, living)):
        return Headline("paused" if all(view.phases for view in living) else "quiet", "neutral")
    return found


def _is_quiet(view: WorkerView) -> bool:
    step_time, _ = steps.time_and_rate(view.recent_steps) or (0.0, 0.0)
    usual = max(_QUIET_AFTER, _QUIET_STEPS * step_time)
    return view.progress.quiet >= min(usual, view.progress.stuck_after / 2)


def _wait_facts(surveys: Sequence[_Survey], heading: Headline) -> list[tuple[str, str]]:
    """The first survey is this host's, made just now."""
    now = surveys[0].at
    waited = max((one.waited + now - one.at for one in surveys if one.waited), default=0.0)
    left = [one.time_left - (now - one.at) for one in surveys if one.time_left is not None]
    if waited < WAITING_AFTER:
        return []
    facts = [("stuck for" if heading.tone == "bad" else "waiting for", duration(waited))]
    if left and min(left) > 0:
        return [*facts, ("torch times out in", duration(min(left)))]
    return [*facts, ("torch's timeout", "has passed" if left else "not known")]


def _progress_facts(living: Sequence[WorkerView], *, is_moving: bool) -> list[tuple[str, str]]:
    """Of this host's ranks, which in a job that runs are in step with all others."""
    joined = [view for view in living if view.has_joined]
    counting = max(joined, key=lambda view: view.steps or 0, default=None)
    if counting is None:
        return []
    facts = [] if counting.steps is None else [("step", f"{counting.steps:,}")]
    if not is_moving:
        return facts
    timing = steps.time_and_rate(counting.recent_steps)
    if timing and not _is_quiet(counting):
        facts.append(
            ("a step takes", f"{timing[0]:.3g} s" if timing[0] < 60 else duration(timing[0]))
        )
    done = sum(one.activity.completed or 0 for one in counting.progress.groups if one.activity)
    if done and counting.steps is None:
        facts.append((f"operations of {in_words([counting.info.rank])}", f"{done:,}"))
    quiet = min(view.progress.quiet for view in joined)
    return [*facts, ("last progress", "just now" if quiet < 3 else f"{duration(quiet)} ago")]


def _time_facts(living: Sequence[WorkerView]) -> list[tuple[str, str]]:
    """Of this host's ranks."""
    facts = []
    spent = [sum(view.time_spent.get(one, 0.0) for view in living) for one in ThreadActivity]
    if total := sum(spent):
        shares = sorted(zip(spent, ThreadActivity, strict=True), reverse=True)
        words = (f"{one.value} {part / total:.0%}" for part, one in shares if part >= total / 100)
        facts.append(("time so far", ", ".join(words)))
    why = {v.info.rank: v.straggler_score for v in living if isinstance(v.straggler_score, str)}
    for reason, ranks in by_reason(why).items():
        facts.append((f"no straggler score for {in_words(ranks)}", reason))
    return facts


def _size(job: JobClient) -> int:
    return max(job.world_size or 0, max(job.workers) + 1)


def _first_pid(job: JobClient) -> int:
    return job.workers[min(job.workers)].info.hello.pid
