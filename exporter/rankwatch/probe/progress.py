"""Steps and phases, as the script declares them. These work whether or not a probe is running.

Phases go into a small file, since a checkpoint may hold the GIL from its first moment on.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import time

_MAX_ACTIVE = 8
_MAX_NAME_LENGTH = 100

steps: int | None = None
stepped_at = 0.0
thread: int | None = None
_active: list[tuple[Phase, int, float | None]] = []
_ended = 0
_path: os.PathLike[str] | None = None
_lock = _thread.RLock()


class Phase(contextlib.ContextDecorator):
    def __init__(self, name: object, timeout: object) -> None:
        self.name = str(name)[:_MAX_NAME_LENGTH]
        self._timeout = None if timeout is None else _seconds(self.name, timeout)

    def __enter__(self) -> None:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        with _lock:
            _active.append((self, _thread.get_ident(), deadline))
            _publish()

    def __exit__(self, *_: object) -> None:
        global _ended
        with _lock:
            own = [entry for entry in _active if entry[0] is self]
            # A decorated function can run on several threads at once.
            for entry in ([e for e in own if e[1] == _thread.get_ident()] or own)[-1:]:
                _active.remove(entry)
            _ended += 1
            _publish()


def step() -> None:
    global steps, stepped_at, thread
    steps, stepped_at, thread = (steps or 0) + 1, time.monotonic(), _thread.get_ident()


def phase_of(ident: int | None) -> str | None:
    """The innermost phase that a thread is in."""
    for phase, owner, _ in _active[::-1]:
        if owner == ident:
            return phase.name
    return None


def publish_to(path: os.PathLike[str]) -> None:
    global _path
    with _lock:
        _path = path
        _publish()  # create the file now, as the disk may be full by the first phase


def forget() -> None:
    """Reset the state in a forked child, which does not share its parent's steps and phases."""
    global _path, _lock, steps, thread
    _path, steps, thread, _lock = None, None, None, _thread.RLock()
    _active.clear()


def _publish() -> None:
    if _path is None:
        return
    import json

    # If there are too many phases, those with the earliest deadlines are kept.
    due = sorted(_active, key=lambda entry: entry[2] or float("inf"))[:_MAX_ACTIVE]
    active = [{"name": phase.name, "deadline": deadline} for phase, _, deadline in due]
    line = json.dumps({"active": active, "ended": _ended}, ensure_ascii=False) + "\n"
    with contextlib.suppress(OSError):
        fd = os.open(_path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(fd, line.encode(errors="replace"))  # the reader stops at the line's end
        finally:
            os.close(fd)


def _seconds(name: str, timeout: object) -> float | None:
    from rankwatch import log, options
    from rankwatch.probe import identity

    try:
        return options.parse_duration(timeout)
    except ValueError as error:
        message = f"phase({name!r}, timeout={timeout!r}): {error}. It runs without a deadline"
        log.warn_once("phase", message, *identity.for_log(os.environ.get(options.variable("run"))))
        return None
