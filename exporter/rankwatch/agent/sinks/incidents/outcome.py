"""What became of a hang after its incident was saved, for whoever reads that later."""

import time
from collections.abc import Collection

from rankwatch.agent.monitor.incident_trigger import Incident
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.workers.worker import Worker
from rankwatch.records.incident import Outcome


def of(incident: Incident, monitor: JobMonitor, workers: Collection[Worker]) -> Outcome | None:
    """``workers`` are this host's at the time of the incident. None while it goes on."""
    ends = [end for worker in workers if (end := worker.end())]
    if len(ends) == len(workers):
        at = max(end.at for end in ends)
        if any(end.reason for end in ends):
            return Outcome(at, "failed")
        if all(end.has_finished for end in ends):
            return Outcome(at, "finished")
        return Outcome(at, "was cancelled" if any(end.cancelled for end in ends) else "was ended")
    is_over = not (monitor.incidents.is_open(incident) or monitor.verdicts.endings.is_cancelled)
    if is_over and not ends and any(worker.is_progressing for worker in workers):
        return Outcome(time.time(), "went on")
    return None
