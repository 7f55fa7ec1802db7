"""The jobs that have left this host, for whoever follows a page's link after their end."""

import datetime
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.diagnosis.verdict import Status, Verdict
from rankwatch.ranks import in_words
from rankwatch.records.snapshot import End

MAX_JOBS = 32


@dataclass(frozen=True)
class EndedJob:
    run: str
    left_at: float
    """When the agent let go of it, by the host's monotonic clock."""
    verdict: Verdict
    tracebacks: Mapping[int, str | None]
    """Of the culprits on this host."""
    token_files: frozenset[str]

    def shown(self, *, has_access: bool) -> Verdict:
        return self.verdict.with_tracebacks(self.tracebacks) if has_access else self.verdict


class EndedJobs:
    def __init__(self) -> None:
        self.jobs: dict[str, EndedJob] = {}
        """By run, oldest first. None of them is running."""
        self._problems: dict[str, Verdict] = {}

    def find(self, run: str | None) -> EndedJob | None:
        """Without ``run``, the one that ended last."""
        return self.jobs.get(next(reversed(self.jobs), "") if run is None else run)

    def follow(self, monitor: JobMonitor) -> None:
        """Call often. A hang outlasts the cancellation that ends it, but not a recovery."""
        run, workers, verdict = (
            monitor.job.run,
            monitor.job.workers.values(),
            monitor.verdicts.verdict,
        )
        self.jobs.pop(run, None)
        if verdict and verdict.status in (Status.STUCK, Status.FAILED):
            self._problems[run] = monitor.incidents.locate(verdict)
        elif run in self._problems and not monitor.verdicts.endings.is_cancelled:
            is_whole = not any(worker.has_ended for worker in workers)
            if is_whole and any(worker.is_progressing for worker in workers):
                del self._problems[run]

    def add(self, monitor: JobMonitor) -> None:
        job, problem = monitor.job, self._problems.pop(monitor.job.run, None)
        ends = {rank: end for rank, worker in job.workers.items() if (end := worker.end())}
        if not ends:  # its workers were detached, and may still be running
            return
        at = max(end.at for end in ends.values()) or time.time()
        when = datetime.datetime.fromtimestamp(at, datetime.timezone.utc)
        verdict = replace(
            _last_verdict(problem, ends),
            ended=when.isoformat(timespec="seconds"),
            will_restart=False,
        )
        blamed = (job.workers[c.rank].info for c in verdict.culprits if c.rank in job.workers)
        tracebacks = {info.rank: info.shutdown.traceback for info in blamed if info.shutdown}
        self.jobs[job.run] = EndedJob(
            job.run, time.monotonic(), verdict, tracebacks, frozenset(job.token_files)
        )
        if len(self.jobs) > MAX_JOBS:  # those that went wrong are kept longer
            older = list(self.jobs.values())[:-1]
            del self.jobs[min(older, key=lambda one: one.verdict.status is not Status.HEALTHY).run]


def _last_verdict(problem: Verdict | None, ends: Mapping[int, End]) -> Verdict:
    if problem and (problem.status is Status.FAILED or not _have_finished(ends.values())):
        return problem
    if failed := [rank for rank, end in ends.items() if end.reason]:
        summary = f"{in_words(failed)} on this host failed: {ends[failed[0]].how}"
        return Verdict(status=Status.FAILED, summary=summary)
    how = "has finished" if _have_finished(ends.values()) else "was ended from outside"
    return Verdict(status=Status.HEALTHY, summary=f"the job's part on this host {how}")


def _have_finished(ends: Collection[End]) -> bool:
    return all(end.has_finished for end in ends)
