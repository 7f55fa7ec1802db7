"""Slurm's task epilog: ``python -m rankwatch.cli.epilog DIRECTORY``, for a job's own agent.

Slurm runs it when a task has ended, and kills the agent only afterwards. So it covers the endings
in which no process of the job could stay for a last scrape.
"""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from rankwatch import proc, runtime
from rankwatch.options import Address, Options
from rankwatch.probe import journal, last_scrape

_ORPHANS_END_WITHIN = 2.0


def main(agent_dir: runtime.AgentDir) -> None:
    journals = {path: journal.latest_events(path) for path in agent_dir.path.glob("[lw]*-*")}
    if any(_is_going_on(path) and _has_task(events) for path, events in journals.items()):
        return  # that task's epilog comes later
    settings = [events["settings"] for events in journals.values() if "settings" in events]
    # What has outlived its task may end by itself, as the ranks of mp.spawn do.
    if last_scrape.still(lambda: any(map(_is_going_on, journals)), _ORPHANS_END_WITHIN):
        if pid := agent_dir.agent().pid:  # it reports a cancellation, and leaves
            os.kill(pid, signal.SIGTERM)
            last_scrape.still(lambda: agent_dir.agent().alive, runtime.LAST_SCRAPE_AFTER_STOP)
    elif journals:
        linger = next((chosen.get("linger") for chosen in settings), None)
        last_scrape.wait(list(journals), Options(linger=linger), (agent_dir.slurm_job, None))
    else:  # it may have yet to remove its target file
        last_scrape.still(lambda: agent_dir.agent().alive, _ORPHANS_END_WITHIN)
    if not (agent := agent_dir.agent()).alive and not agent.finished:
        for directory in {chosen.get("targets_dir") for chosen in settings} - {None}:
            _unlist(Address(agent_dir.listen.host, agent.port), Path(directory))


def _is_going_on(directory: Path) -> bool:
    is_alive = runtime.journal_holder(directory) is not None
    return is_alive and not {"farewell", "finished"} & journal.latest_events(directory).keys()


def _has_task(events: dict[str, Any]) -> bool:
    task = events.get("hello", {}).get("slurm_task")
    return task is None or bool(proc.ancestors(task))


def _unlist(listen: Address, directory: Path) -> None:
    """For an agent that was killed. No other will have its port, and take over its file."""
    from rankwatch.agent.metrics import targets  # the agent is slow to import
    from rankwatch.agent.transport import addresses

    name = targets.file_name(socket.gethostname(), addresses.reachable(listen), directory)
    (directory / name).unlink(missing_ok=True)


if __name__ == "__main__":
    signal.alarm(600)  # a hung file system must not hold the node
    with contextlib.suppress(OSError):
        main(runtime.AgentDir.at(Path(sys.argv[1])))
