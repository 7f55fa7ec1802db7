"""Limits on this process's CPU time and memory, for work whose size the input decides."""

import contextlib
import resource
import signal
import threading
from collections.abc import Iterator

from rankwatch import proc
from rankwatch.dumps import Unusable

_BASE_SECONDS, _SECONDS_PER_MB = 20.0, 5.0
_BASE_BYTES, _BYTES_PER_BYTE = 1 << 30, 100


@contextlib.contextmanager
def memory(more: int) -> Iterator[None]:
    """Taking over ``more`` bytes raises ``MemoryError``, where the system can enforce that."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError, ValueError):
        limit = proc.own_memory().virtual + more
        if before[0] == resource.RLIM_INFINITY or limit < before[0]:
            resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextlib.contextmanager
def cpu_time(seconds: float) -> Iterator[None]:
    """Taking longer sends SIGPROF, which ends a process that does not handle it."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextlib.contextmanager
def in_proportion_to(size: int, what: str) -> Iterator[None]:
    """Limit the work on ``size`` bytes of records, since a few bytes can claim a million ranks."""

    def too_much(of: str) -> Unusable:
        return Unusable(
            f"{what} takes far more {of} than for any job with dumps of this size; "
            "name the dumps of one job, and leave out files that torch did not write"
        )

    def interrupt(*_: object) -> None:
        raise too_much("time")

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, interrupt))
            stack.enter_context(cpu_time(_BASE_SECONDS + _SECONDS_PER_MB * size / 1e6))
        try:
            with memory(_BASE_BYTES + _BYTES_PER_BYTE * size):
                yield
        except MemoryError:
            raise too_much("memory") from None
