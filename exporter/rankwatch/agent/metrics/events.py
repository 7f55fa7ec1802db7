"""What a job's scheduler has done to it, and what it is about to do to this agent."""

from collections.abc import Iterator

from rankwatch import catalogue
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.catalogue import Event, Sample


def current(monitor: JobMonitor) -> Event | None:
    workers = monitor.job.workers.values()
    if any(worker.is_suspended for worker in workers):
        return Event.SUSPENDED
    has_failed = any(worker.failure for worker in workers)
    return Event.CANCELLED if not has_failed and any(w.was_told_to_stop for w in workers) else None


def stopping(monitor: JobMonitor) -> Event | None:
    """Why the agent may be frozen or killed with the job, before it is scraped again."""
    living = [worker for worker in monitor.job.workers.values() if not worker.has_ended]
    if living and living[0].scheduler.announced is Event.SUSPENDED:
        return Event.SUSPENDED
    return Event.CANCELLED if current(monitor) is Event.CANCELLED else None


def samples(monitor: JobMonitor) -> Iterator[Sample]:
    run = monitor.job.run
    if event := current(monitor):
        yield catalogue.EVENT, (run, event.value), 1
    for pod in monitor.evictions.recent:
        yield catalogue.EVICTED, (run, pod.hostname, pod.pod_key), 1
    yield catalogue.RUN_STOPPING, (run,), stopping(monitor) is not None
