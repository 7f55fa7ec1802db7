"""Running torch's profiler on request, in the background, and giving way to the script's own."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from rankwatch.probe import service

_STOPS_WITHIN = 10.0

_is_allowed = _theirs_is_on = False
_deciding = threading.RLock()
_current: _Run | None = None


class _Run:
    def __init__(self, seconds: float, path: Path) -> None:
        self.outcome: dict[str, object] = {}

        self.done = threading.Event()
        self.thread: int | None = None
        self._cancelled = threading.Event()
        self._why = ""
        service.start_thread(lambda: self._run(seconds, path))

    def cancel(self, why: str) -> None:
        self._why = why
        self._cancelled.set()
        self.done.wait(_STOPS_WITHIN)

    def _run(self, seconds: float, path: Path) -> None:
        from rankwatch.probe import torch_api

        self.thread = threading.get_ident()
        try:
            torch_api.start_profiler()
            try:
                self._cancelled.wait(seconds)
            finally:
                result = torch_api.stop_profiler()
            if self._cancelled.is_set():
                self.outcome = {"error": f"the profile was cancelled: {self._why}"}
            else:
                result.save(str(path))
            del result
        except Exception as error:
            self.outcome = {
                "error": f"torch cannot profile all threads here, which needs 2.9: {error}"[:200]
            }
        finally:
            self.done.set()


def allow() -> None:
    """We will hear of the script's own profiler, and so can give way to it."""
    global _is_allowed
    _is_allowed = True


def begin(seconds: float, path: Path) -> service.Reply:
    global _current
    from rankwatch.probe import torch_api

    with _deciding:
        if not _is_allowed:
            return {"error": "this torch's profiler is not one that rankwatch knows"}, {}
        if _theirs_is_on or torch_api.profiler_is_on():
            return {"error": "the script's own profiler is active"}, {}
        if _current and not _current.done.is_set():
            return {"error": "another profile is running"}, {}
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
        _current = _Run(seconds, path)
    return {}, {}


def outcome() -> service.Reply:
    """A reply without parts means that it is still running: ask again."""
    if _current is None or not _current.done.is_set():
        return {}, {}
    return dict(_current.outcome), {"done": b""}


def cancel(why: str) -> None:
    run = _current
    if run and not run.done.is_set() and run.thread != threading.get_ident():
        run.cancel(why)


def note_theirs(*, is_on: bool) -> None:
    """Starting a second profiler silently cancels the first, so ours is stopped before."""
    global _theirs_is_on
    with _deciding:
        _theirs_is_on = is_on
    if is_on:
        cancel("the script started its own profiler")


def _forget() -> None:
    global _current, _deciding
    _current, _deciding = None, threading.RLock()


# A child would go on recording, with no thread to stop it.
os.register_at_fork(before=lambda: cancel("the worker forked"), after_in_child=_forget)
