"""Warning in the job's own log of a directory that the agent will be unable to write to.

Such a directory is often on a shared file system. If that hangs, it must not hold up the job.
"""

from collections.abc import Callable

from rankwatch import runtime
from rankwatch.options import Options
from rankwatch.probe import service
from rankwatch.probe.supervisor import Warn

_CHECK_TIMEOUT = 0.5


def check_incidents(options: Options, warn: Warn) -> None:
    if options.incident_dir is not None:
        _check("incident-dir", lambda: runtime.incident_dir_problem(options), warn)


def check_targets(options: Options, warn: Warn, *, for_all_users: bool = False) -> None:
    if (path := options.targets_dir) is not None:
        _check(
            "targets-dir",
            lambda: runtime.targets_dir_problem(path, for_all_users=for_all_users),
            warn,
        )


def _check(topic: str, find_problem: Callable[[], str | None], warn: Warn) -> None:
    def warn_of_problem() -> None:
        if problem := find_problem():
            warn(topic, problem)

    service.start_thread(warn_of_problem).join(_CHECK_TIMEOUT)
