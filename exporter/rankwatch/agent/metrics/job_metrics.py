"""The samples of a job as a whole, and sums over this host's workers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum

from msgspec.structs import astuple

from rankwatch import catalogue
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.metrics import page_metrics
from rankwatch.agent.metrics.scrapers import Scrapers
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.monitor.performance import PerformanceLoop
from rankwatch.agent.monitor.verdict_loop import VerdictLoop
from rankwatch.agent.recorders.activity import Activity
from rankwatch.agent.recorders.op_totals import Histogram
from rankwatch.agent.workers.view import GroupView, WorkerView
from rankwatch.catalogue import MAX_TEXT, Sample
from rankwatch.diagnosis.stuck import SHORT_WAIT, is_held_back
from rankwatch.diagnosis.verdict import Verdict


def verdict(run: str, found: Verdict) -> Iterator[Sample]:
    named = found.culprits or found.suspects
    cause = named[0].cause if named else found.cause
    status = "suspect" if is_held_back(found) else found.status.value
    summary = found.summary.removeprefix(SHORT_WAIT)[:MAX_TEXT]
    origin, advice = _value(found.origin), (found.advice or "")[:MAX_TEXT]
    yield catalogue.VERDICT, (run, status, _value(cause), summary, origin, advice), 1
    for host in found.hosts[: catalogue.MAX_CULPRITS]:
        yield catalogue.FAULTY_HOST, (run, host, origin), 1
    if not found.will_restart:
        for one in named[: catalogue.MAX_CULPRITS]:
            known = (one.host, one.cause.value, one.group, one.op, one.site, _value(one.origin))
            labels = (run, str(one.rank), *(value or "" for value in known))
            yield catalogue.CULPRIT if found.culprits else catalogue.SUSPECT, labels, 1


def _value(member: Enum | None) -> str:
    return str(member.value) if member else ""


def of_job(monitor: JobMonitor, scrapers: Scrapers) -> Iterator[Sample]:
    job = monitor.job
    yield from info(job)
    yield from of_leader(job.run, monitor.verdicts, job.clock())
    yield from page_metrics.of_job(monitor, scrapers)
    if totals := monitor.lost_time.exported:
        yield catalogue.COUNTED, (job.run, totals.since), totals.counted
        for cause in catalogue.Loss:
            yield catalogue.LOST, (job.run, cause.value), totals.lost.get(cause, 0.0)
    if monitor.performance.is_leader:
        yield from slowness(job.run, monitor.performance)


def slowness(run: str, loop: PerformanceLoop) -> Iterator[Sample]:
    found = loop.findings
    for one in found.stragglers:
        known = str(one.rank), one.host, one.activity, one.site
        yield catalogue.STRAGGLER_REASON, (run, *(value or "" for value in known)), 1
    if found.uneven is not None:
        yield catalogue.UNEVEN_WORK, (run,), found.uneven
    if loop.norm.usual_step is not None:
        yield catalogue.USUAL_STEP, (run,), loop.norm.usual_step
    if found.slowdown:
        yield catalogue.SLOWDOWN, (run, found.slowdown.activity), found.slowdown.ratio


def info(job: JobClient) -> Iterator[Sample]:
    hello, roster = job.workers[min(job.workers)].info.hello, job.roster
    where = hello.host, str(roster.own_address), roster.own_pod_ip, roster.own_pod_key
    yield catalogue.JOB_INFO, (job.run, *where, *astuple(hello.owner)), 1


def of_leader(run: str, loop: VerdictLoop, now: float) -> Iterator[Sample]:
    if loop.exported:
        yield from verdict(run, loop.exported)
    if loop.stalled is not None:
        yield catalogue.JOB_STALLED, (run,), loop.stalled
        if loop.time_left is not None:
            yield catalogue.JOB_TIME_LEFT, (run,), loop.time_left
    if learned := loop.gaps.threshold:
        yield catalogue.LEARNED_THRESHOLD, (run,), learned
    if loop.gaps.leads and (stall := loop.gaps.stall):
        yield catalogue.NO_PROGRESS, (run, stall.warning or ""), stall.seconds
    for rank, pause in loop.excuses.at(now).items():
        yield catalogue.EXCUSED, (run, str(rank), pause), 1


def waits(workers: Sequence[WorkerView]) -> Iterator[Sample]:
    """By group, so that the rules need not read every rank's series to find the few that wait."""
    found: dict[tuple[str, str], list[tuple[Activity, WorkerView, GroupView]]] = defaultdict(list)
    for worker in workers:
        for view in worker.exported_groups:
            if view.activity and view.activity.oldest > catalogue.WAITING_AFTER:
                found[worker.info.run, view.group.name].append((view.activity, worker, view))
    for labels, own in found.items():
        yield catalogue.HOST_IN_FLIGHT, labels, sum(wait.in_flight for wait, _, _ in own)
        yield catalogue.HOST_OLDEST, labels, max(wait.oldest for wait, _, _ in own)
        stalls = [view.stalled(worker.progress.last_progress) for _, worker, view in own]
        yield catalogue.HOST_STALLED, labels, max(stalls)
        if left := [(v.timeout - w.oldest, w.backend or v.backend) for w, _, v in own if v.timeout]:
            seconds, backend = min(left)
            yield catalogue.HOST_TIME_LEFT, (*labels, backend), seconds


def thresholds(workers: Sequence[WorkerView]) -> Iterator[Sample]:
    # A worker without groups does not know the default group's timeout, so the others override it.
    in_order = sorted(workers, key=lambda worker: bool(worker.progress.groups))
    of_run = {worker.info.run: worker.progress.stuck_after for worker in in_order}
    of_group = {
        (worker.info.run, view.group.name): view.stuck_after
        for worker in workers
        for view in worker.exported_groups
        if view.stuck_after != of_run[worker.info.run]
    }
    yield from ((catalogue.STUCK_AFTER, (run,), value) for run, value in of_run.items())
    yield from ((catalogue.GROUP_STUCK_AFTER, key, value) for key, value in of_group.items())


def live_workers(workers: Sequence[WorkerView]) -> Iterator[Sample]:
    live: dict[str, int] = defaultdict(int)
    for worker in workers:
        live[worker.info.run] += not worker.has_ended
    yield from ((catalogue.RUN_LIVE_WORKERS, (run,), count) for run, count in live.items())
    yield catalogue.LIVE_WORKERS, (), sum(live.values())


def durations(workers: Sequence[WorkerView]) -> dict[tuple[str, str], Histogram]:
    """By run and op, added up over the workers: a histogram for each would be 14 series an op."""
    totals: dict[tuple[str, str], Histogram] = defaultdict(Histogram)
    for worker in workers:
        for op, own in worker.op_totals.durations.items():
            total = totals[worker.info.run, op]
            total.counts = [a + b for a, b in zip(total.counts, own.counts, strict=True)]
            total.seconds += own.seconds
    return totals
