"""Running torch's profiler on request, in the background, and giving way to the script's own."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import time
from pathlib import Path

from rankwatch import proc
from rankwatch.probe import service

_MAX_SECONDS = 600.0
_STOP_TIMEOUT = 10.0
# Recording ends at this much memory, since stopping and saving a larger one hold the GIL too long.
_MAX_GROWTH = 256 << 20
_OPEN_SCOPE_GRACE = 60.0

_is_allowed = _users_is_on = False
_lock = threading.RLock()
_current: _Run | None = None


class _Run:
    def __init__(self, seconds: float, path: Path) -> None:
        self.outcome: dict[str, object] = {}
        self.done = threading.Event()
        self.left_open_at: float | None = None
        """When it stopped, if an operation that it saw begin may still have been running."""
        self._cancelled = threading.Event()
        self._why = ""
        service.start_thread(lambda: self._run(seconds, path))

    def cancel(self, why: str) -> None:
        self._why = why
        self._cancelled.set()
        self.done.wait(_STOP_TIMEOUT)

    def _run(self, seconds: float, path: Path) -> None:
        from rankwatch.probe import torch_api

        try:
            torch_api.start_profiler()
            try:
                self._record(seconds)
            finally:
                result = torch_api.stop_profiler()
                self.left_open_at = time.monotonic()
            result.save(str(path))
            del result
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as saved:
                if saved.find(b'"finished": false') < 0:
                    self.left_open_at = None
        except Exception as error:
            why = f"torch cannot profile all threads here, which needs 2.9: {error}"
            self.outcome = {"error": why[:200]}
        finally:
            if self._cancelled.is_set():
                self.outcome = {"error": f"the profile was cancelled: {self._why}"}
                with contextlib.suppress(OSError):
                    path.unlink()
            self.done.set()

    def _record(self, seconds: float) -> None:
        deadline, limit = time.monotonic() + seconds, proc.own_memory().resident + _MAX_GROWTH
        while (left := deadline - time.monotonic()) > 0 and proc.own_memory().resident < limit:
            if self._cancelled.wait(min(left, 0.1)):
                return


def allow() -> None:
    """Allow profiles, now that the script's own profiler is hooked and ours can yield to it."""
    global _is_allowed
    _is_allowed = True


def begin(seconds: float, path: Path, moved_at: float) -> service.Reply:
    """``moved_at`` is when the recorders' status last changed."""
    global _current
    if not 0 <= seconds <= _MAX_SECONDS:
        return {"error": f"a profile takes from 0 to {_MAX_SECONDS:g} s"}, {}
    with _lock:
        if why := _refusal(moved_at):
            return {"error": why}, {}
        _current = _Run(seconds, path)
    return {}, {}


def is_running() -> bool:
    return _current is not None and not _current.done.is_set()


def _refusal(moved_at: float) -> str | None:
    from rankwatch.probe import torch_api

    if not _is_allowed:
        return "this torch's profiler is not one that rankwatch knows"
    if _users_is_on or torch_api.profiler_is_on():
        return "the script's own profiler is active"
    if is_running():
        return "another profile is running"
    since = _current.left_open_at if _current and not torch_api.profiler_stops_safely() else None
    if since is not None and (moved_at < since or time.monotonic() < since + _OPEN_SCOPE_GRACE):
        return (
            "an operation from the last profile may still be running, and before torch 2.14 its "
            "end would crash a new one; try again after a minute in which the job makes progress"
        )
    return None


def outcome() -> service.Reply:
    """A reply without parts means that it is still running: ask again."""
    if _current is None or not _current.done.is_set():
        return {}, {}
    return dict(_current.outcome), {"done": b""}


def cancel(why: str) -> None:
    with _lock:
        if _current and not _current.done.is_set():
            _current.cancel(why)


def note_users_profiler(*, is_on: bool) -> None:
    """Stop our profiler before the script's starts, as a second one silently cancels the first."""
    global _users_is_on
    with _lock:
        _users_is_on = is_on
        if is_on:
            cancel("the script started its own profiler")


def _before_fork() -> None:
    """Cancel the profile, or the child would go on recording with no thread to stop it."""
    _lock.acquire()
    cancel("the worker forked")


def _forget() -> None:
    global _current, _lock
    _current, _lock = None, threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_forget
)
