"""Warning in the job's own log if the agent will be unable to write its target file."""

import threading

from rankwatch import runtime
from rankwatch.options import Options
from rankwatch.probe import service
from rankwatch.probe.supervisor import Warn

_CHECK_TIMEOUT = 0.5


def check(options: Options, warn: Warn, *, for_all_users: bool = False) -> None:
    """Check on a thread, so that a hung shared file system cannot hold up the job."""
    if (directory := options.targets_dir) is None:
        return
    done = threading.Event()

    def try_writing() -> None:
        if problem := runtime.targets_dir_problem(directory, for_all_users=for_all_users):
            warn("targets-dir", problem)
        done.set()

    service.start_thread(try_writing)
    done.wait(_CHECK_TIMEOUT)
