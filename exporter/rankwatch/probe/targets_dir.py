"""Telling the job, in its own log, that the agent will be unable to list itself."""

from __future__ import annotations

import threading

from rankwatch import runtime
from rankwatch.options import Options
from rankwatch.probe import service
from rankwatch.probe.supervisor import Warn

_CHECK_TIMEOUT = 0.5


def check(options: Options, warn: Warn) -> None:
    """The directory is on a shared file system, which must not hold up the job if it hangs."""
    if (directory := options.targets_dir) is None:
        return
    done = threading.Event()

    def try_writing() -> None:
        if problem := runtime.targets_dir_problem(directory):
            warn("targets-dir", problem)
        done.set()

    service.start_thread(try_writing)
    done.wait(_CHECK_TIMEOUT)
