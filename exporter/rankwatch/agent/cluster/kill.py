"""Ending this host's workers and their helpers. No unverified pid is ever signalled."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Collection

from rankwatch import proc
from rankwatch.agent.workers.worker import Worker


def obstacle(worker: Worker) -> str | None:
    """Why a signal from this agent would not end the worker, and the fix."""
    process = worker.journal.process
    if process is None:
        return "the agent cannot see its process; share the pod's process namespace"
    if process.pid == 1:
        return "it is its container's first process, which ignores SIGKILL; use `rankwatch run`"
    try:
        worker.journal.send_signal(0)
    except PermissionError:
        return "the agent may not signal its process; run the agent as the job's user"
    return None


def freeze(workers: Collection[Worker]) -> None:
    """A frozen rank cannot take the others' deaths for a reason to exit with 0."""
    for worker in workers:
        worker.journal.send_signal(signal.SIGSTOP)


async def kill(workers: Collection[Worker]) -> None:
    """There is no SIGTERM first: a handler could exit with 0, or hang in a collective itself."""
    by_pid = {pid: worker for worker in workers if (pid := worker.journal.verified_pid())}
    try:
        found = await asyncio.to_thread(lambda: {pid: proc.descendants(pid) for pid in by_pid})
        for pid, descendants in found.items():
            # Children go before their parents, while their ancestry can still be checked.
            for helper in reversed(descendants):
                if helper not in by_pid:
                    _kill_helper(helper, by_pid[pid])
    finally:
        for worker in workers:
            worker.journal.send_signal(signal.SIGKILL)


def _kill_helper(pid: int, worker: Worker) -> None:
    """A hung DataLoader worker would outlive its rank, and keep the rank's GPU and sockets open.

    A process that has left its rank's process group, as this agent has, is meant to outlive it.
    """
    with contextlib.suppress(OSError), contextlib.closing(proc.Process(pid)) as helper:
        rank_pid = worker.journal.verified_pid()
        if rank_pid not in proc.ancestors(pid) or os.getpgid(pid) != os.getpgid(rank_pid):
            return
        if helper.pidfd is None:
            os.kill(pid, signal.SIGKILL)
        else:
            signal.pidfd_send_signal(helper.pidfd, signal.SIGKILL)
