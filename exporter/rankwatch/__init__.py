"""A Prometheus and Grafana exporter for PyTorch distributed training.

Every Python process under ``rankwatch run`` imports this module, so it imports next to nothing.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta

from rankwatch.probe import progress as _progress

TYPE_CHECKING = False  # without importing typing
if TYPE_CHECKING:
    from prometheus_client.registry import Collector

__version__ = "0.1.0"
__all__ = ["capture_expired_timers", "collector", "phase", "register_source", "start", "step"]


def start(
    *,
    listen: str | None = None,
    run: str | None = None,
    stuck_after: str | float | timedelta | None = None,
    pause_limit: str | float | timedelta | None = None,
    pause_in: str | list[str] | tuple[str, ...] | None = None,
    on_stuck: str | None = None,
    user_code: str | list[str] | tuple[str, ...] | None = None,
    linger: str | float | timedelta | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls_cert_file: str | os.PathLike[str] | None = None,
    tls_key_file: str | os.PathLike[str] | None = None,
    tls_ca_file: str | os.PathLike[str] | None = None,
    incident_dir: str | os.PathLike[str] | None = None,
    incident_group: str | int | None = None,
    incident_every: str | float | timedelta | None = None,
    incident_keep: int | None = None,
    incident_bytes: int | str | None = None,
    lost_time_dir: str | os.PathLike[str] | None = None,
    targets_dir: str | os.PathLike[str] | None = None,
    runtime_dir: str | os.PathLike[str] | None = None,
    nccl_entries: str | None = None,
    entry_reads: str | None = None,
    gpu_timing: bool | None = None,
    spawn_agent: bool | None = None,
) -> None:
    """Export this process, or the ranks that it goes on to spawn.

    Starts the host's agent if there is none. Call it before or after ``init_process_group``;
    a second call does nothing. It never raises: a problem costs one warning on standard error.

    Each keyword is the option of ``rankwatch run`` with that name, and falls back to the variable
    ``RANKWATCH_<NAME>``. Under ``rankwatch run`` the command line wins. A duration is a number of
    seconds, a ``timedelta`` or text such as ``"5m"``. ``stuck_after`` may also be ``"auto"``.
    """
    keywords = dict(locals())
    from rankwatch.probe import session

    session.start(keywords)


def step() -> None:
    """Count one training step, in place of the optimizer's steps. It also counts as progress."""
    _progress.step()


def phase(name: str, timeout: str | float | timedelta | None = None) -> _progress.Phase:
    """Declare a pause in which other ranks may wait for this one, as a context or a decorator.

    While it lasts, a wait warns instead of paging. Past ``timeout`` the phase is overdue, which
    pages. Without a timeout, nothing pages until torch's own timeout is near.
    """
    return _progress.Phase(name, timeout)


def register_source(name: str, function: Callable[[], object]) -> None:
    """Serve what ``function`` returns at ``/sources/<name>``, and save it in incidents.

    It is called on a thread of its own, and has 2 s to return up to 1 MB. What is not JSON is
    shown by its ``repr``.
    """
    from rankwatch.probe import session

    session.register_source(name, function)


def collector() -> Collector:
    """This worker's series, for a prometheus-client registry that it already serves.

    Use it as ``REGISTRY.register(rankwatch.collector())``, before or after ``init_process_group``.
    It calls ``start()`` unless you have. A scrape never fails for it, and waits for the agent for
    half a second at most. Have Prometheus scrape either the workers or the agent, not both.
    """
    from rankwatch import registry
    from rankwatch.probe import session

    session.start_for_collector()
    return registry.WorkerCollector()


def capture_expired_timers(run_id: str, expired_timers: Mapping[int, Iterable[object]]) -> None:
    """Save the traces and stacks of workers whose elastic timers have expired, by their pids.

    It takes the arguments of torch's ``log_debug_info_for_expired_timers``, and can stand in its
    place for your own ``FileTimerServer``. It returns within 4 s and never raises.
    """
    if expired_timers:
        from rankwatch.probe import session

        session.capture_expired_timers(run_id, expired_timers)
