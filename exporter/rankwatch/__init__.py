"""A Prometheus and Grafana exporter for PyTorch distributed training.

Every Python process under ``rankwatch run`` imports this module, so it imports next to nothing.
"""

from __future__ import annotations

import os
from datetime import timedelta

from rankwatch.probe import progress as _progress

__version__ = "0.1.0"
__all__ = ["phase", "start", "step"]


def start(
    *,
    listen: str | None = None,
    run: str | None = None,
    stuck_after: str | float | timedelta | None = None,
    linger: str | float | timedelta | None = None,
    token_file: str | os.PathLike[str] | None = None,
    incident_dir: str | os.PathLike[str] | None = None,
    runtime_dir: str | os.PathLike[str] | None = None,
    nccl_entries: str | None = None,
    spawn_agent: bool | None = None,
) -> None:
    """Export this process, or the ranks that it goes on to spawn.

    Starts the host's agent if there is none. Call it before or after ``init_process_group``;
    a second call does nothing. It never raises: a problem costs one warning on standard error.

    Each keyword is the option of ``rankwatch run`` with that name, and falls back to the variable
    ``RANKWATCH_<NAME>``. Under ``rankwatch run`` the command line wins. A duration is a number of
    seconds, a ``timedelta`` or text such as ``"5m"``.
    """
    keywords = dict(locals())
    from rankwatch.probe import session

    session.start(keywords)


def step() -> None:
    """Count one training step. It is exported as ``torch_worker_steps_total``."""
    _progress.steps = (_progress.steps or 0) + 1


def phase(name: str, timeout: str | float | timedelta | None = None) -> _progress.Phase:
    """Declare a pause in which other ranks may wait for this one, as a context or a decorator.

    While it lasts, a wait is a warning and no page. Past ``timeout`` the phase is overdue, which
    pages. Without one, it holds the page back until torch's own timeout nears.
    """
    return _progress.Phase(name, timeout)
