"""One worker's samples, from its view. Their labels are those after ``run`` and ``rank``."""

from collections.abc import Iterator

from rankwatch import catalogue, ranks
from rankwatch.agent.performance import steps
from rankwatch.agent.workers.view import COLLECTIVES, WorkerView
from rankwatch.catalogue import Sample


def state(worker: WorkerView) -> Iterator[Sample]:
    info, condition = worker.info, worker.condition
    local_rank = info.identity and info.identity.local_rank
    version = info.torch and info.torch.version
    known = (info.hello.host, local_rank, version, info.hello.attempt, info.gpu_uuid)
    yield catalogue.WORKER_INFO, tuple("" if value is None else str(value) for value in known), 1
    yield catalogue.WORKER_HEALTHY, (), condition.is_healthy
    for one in catalogue.State:
        yield catalogue.WORKER_STATE, (one.value,), one is condition.state
    yield catalogue.CURRENT_STATE, (condition.state.value,), 1
    if condition.reason:
        yield catalogue.WORKER_UNHEALTHY, (condition.reason.value,), condition.seconds


def phases(worker: WorkerView) -> Iterator[Sample]:
    if worker.progress.rendezvous is not None:
        yield catalogue.RENDEZVOUS, (), worker.progress.rendezvous
    if worker.is_paused:
        yield catalogue.PAUSED, (), 1
    for labels, count in worker.expired.items():
        yield catalogue.EXPIRED, labels, count
    for phase in worker.phases:
        yield catalogue.PHASE, (phase.name, phase.source), 1
        if phase.remaining is not None:
            yield catalogue.PHASE_REMAINING, (phase.name, phase.source), phase.remaining


def collectives(worker: WorkerView) -> Iterator[Sample]:
    if worker.progress.last_progress is not None:
        yield catalogue.LAST_PROGRESS, (), worker.progress.last_progress
    if dropped := len(worker.progress.groups) - len(worker.exported_groups):
        yield catalogue.COLLECTOR_DROPPED, (COLLECTIVES,), dropped
    for view in worker.exported_groups:
        group, activity = view.group, view.activity
        described = group.desc, view.backend, str(group.size), ranks.in_brief(group.spans)
        yield catalogue.GROUP_INFO, (group.name, *described), 1
        if view.timeout:
            yield catalogue.TIMEOUT, (group.name,), view.timeout
        if activity:
            yield catalogue.IN_FLIGHT, (group.name,), activity.in_flight
            yield catalogue.OLDEST, (group.name,), activity.oldest
            if activity.completed is not None:
                yield catalogue.COMPLETED, (group.name,), activity.completed
        if group.name in worker.waited_seconds:
            yield catalogue.WAITED, (group.name,), worker.waited_seconds[group.name]


def performance(worker: WorkerView) -> Iterator[Sample]:
    if worker.steps is not None:
        yield catalogue.STEPS, (), worker.steps
    if timing := steps.time_and_rate(worker.recent_steps):
        yield catalogue.STEP_SECONDS, (), timing[0]
        yield catalogue.STEP_RATE, (), timing[1]
    for activity, seconds in worker.time_spent.items():
        yield catalogue.TIME_SPENT, (activity.value,), seconds
    if isinstance(score := worker.straggler_score, str):
        yield catalogue.UNSCORED, (score,), 1
    elif score is not None:
        yield catalogue.STRAGGLER_SCORE, (), score
    if not worker.has_ended:
        yield catalogue.COLLECTOR_SUPPORTED, ("straggler",), isinstance(score, float)
    if (totals := worker.op_totals).missed is not None:
        yield catalogue.OPS_MISSED, (), totals.missed
        for op, count in totals.ops.items():
            yield catalogue.OPS, (op,), count
            yield catalogue.BYTES, (op,), totals.bytes[op]


def reads(worker: WorkerView) -> Iterator[Sample]:
    """How reading each source went, so that missing data is not taken for good news."""
    for source, status in sorted(worker.reads().items()):
        yield catalogue.COLLECTOR_SUPPORTED, (source,), status.supported
        if status.success is not None:
            yield catalogue.COLLECTOR_SUCCESS, (source,), status.success
        if status.duration is not None:
            yield catalogue.COLLECTOR_DURATION, (source,), status.duration


COLLECTORS = (state, phases, collectives, performance, reads)
