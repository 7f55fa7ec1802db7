"""Getting a line into the job's own log, also where no ``rankwatch run`` is there to print it."""

import asyncio
import contextlib

from rankwatch import log, runtime
from rankwatch.agent import logs
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.transport.channels import Unavailable

_PROBE_TIMEOUT = 0.5
_MAX_PROBES_ASKED = 2


def is_wrapped(job: JobClient) -> bool:
    """Whether ``rankwatch run`` started this host's workers."""
    return any(w.launcher and w.launcher.journal.hello.is_wrapper for w in job.workers.values())


async def tell(job: JobClient, level: str, message: str) -> None:
    logs.info(message, job.run)
    if is_wrapped(job):
        job.notify(level, message)
        return
    line = (log.line(level, message, job.run) + "\n").encode(errors="replace")
    living = (worker.client for worker in job.workers.values() if not worker.has_ended)
    able = [client for client in living if not (client.probe_is_late or client.frozen())]
    for client in able[:_MAX_PROBES_ASKED]:
        with contextlib.suppress(OSError, Unavailable, asyncio.TimeoutError):
            runtime.write_atomically(client.directory / runtime.NOTICES, line)
            await asyncio.wait_for(client.probe.ask("print-notice"), _PROBE_TIMEOUT)
            return
