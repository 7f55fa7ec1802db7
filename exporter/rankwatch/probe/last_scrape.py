"""Staying until the agent has shown how a job ended, where no ``rankwatch run`` does that.

Slurm and Kubernetes kill the agent with the job's last process. So that process stays: torchrun,
another parent of the ranks, or else the last rank on the host.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rankwatch import log, proc, runtime
from rankwatch.options import DEFAULT_LINGER, Options
from rankwatch.probe import journal

_POLL_INTERVAL = 0.05
_NOTICE_DELAY = 5.0
# The agent lingers only after its last verdict.
_VERDICT_TIMEOUT = 7.0
_LEAVING_TIMEOUT = 3.0


def ended_ranks(options: Options, own: Mapping[Path, str | None]) -> list[Path]:
    """The directories of this process and the ranks below it, once their job is over here.

    ``own`` gives this process's directory and run, since reading its journal would drop the lock.
    """
    ours, going_on = dict(own), set()
    agents = runtime.running_agents(options)
    for directory in {path for agent in agents for path in agent.path.glob("worker-*")} - {*own}:
        events = journal.latest_events(directory)
        run = events.get("identity", {}).get("run")
        if os.getpid() in events.get("hello", {}).get("parents", ()):
            ours[directory] = run
        if "farewell" not in events and runtime.journal_holder(directory) is not None:
            going_on.add(run)
    return [directory for directory, run in ours.items() if run not in going_on]


def wait(directories: Sequence[Path], options: Options, who: tuple[str | None, int | None]) -> None:
    """The agent removes a journal's directory once Prometheus has seen its end."""
    for stream in (sys.stdout, sys.stderr):  # a scheduler may kill us meanwhile
        with contextlib.suppress(Exception):
            stream.flush()
    agent_dir = runtime.AgentDir.at(directories[0].parent)
    linger = DEFAULT_LINGER if options.linger is None else options.linger

    def is_working() -> bool:
        agent = agent_dir.agent()
        return agent.alive and not (agent.pid and proc.is_stopped(agent.pid))

    def is_unseen() -> bool:
        return is_working() and any(map(Path.exists, directories))

    def is_leaving() -> bool:
        """It has yet to remove its target file."""
        has_more = any(agent_dir.path.glob("[lw]*-*")) or agent_dir.agent().standalone
        return is_working() and not has_more

    if still(is_unseen, _NOTICE_DELAY):
        message = f"waiting up to {linger:g} s for a last scrape; see RANKWATCH_LINGER"
        log.write("info", message, *who)
        still(is_unseen, linger + _VERDICT_TIMEOUT - _NOTICE_DELAY)
    still(is_leaving, _LEAVING_TIMEOUT)


def still(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while (holds := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
    return holds
