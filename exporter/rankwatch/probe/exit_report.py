"""Describing the exception on which a worker ends."""

import contextlib
import sys
import traceback
import types
from typing import NamedTuple

from rankwatch.probe.patching import call_before
from rankwatch.probe.secrets import hide

_MAX_TEXT = 16_000
_MAX_MESSAGE = 300
_MAX_FRAMES = 100
_HEADING = "Traceback (most recent call last):"
_PLAIN = (str, bytes, int, float, type(None))


class Exit(NamedTuple):
    error: BaseException | None
    """The exception that ends the process."""
    status: int | None = None
    """Known only of a multiprocessing child that fails without an exception."""


def of_process() -> Exit:
    """``mp.spawn`` hides a rank's exception behind a ``SystemExit``."""
    leaving = sys.exc_info()[1]
    if isinstance(leaving, SystemExit):
        return _exit(leaving.code, leaving.__context__)
    return Exit(leaving or getattr(sys, "last_value", None))


class Child:
    """A child of multiprocessing, whose parent takes the exit status before the agent can read it.

    From Python 3.13 on, its finalizers run only when its exception has been forgotten. The status
    is then left in the frame that ran it, and we note the exception when mp.spawn calls sys.exit.
    """

    def __init__(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self._frame = next((f for f in frames if f.f_code.co_name == "_bootstrap"), None)
        self._handled: BaseException | None = None
        if sys.version_info >= (3, 13):
            call_before(sys, "exit", self._note_exit)

    def exit(self) -> Exit:
        return _exit(status, self._handled) if (status := self._status()) else of_process()

    def _status(self) -> object:
        return self._frame.f_locals.get("exitcode") if self._frame else None

    def _note_exit(self, *_: object) -> None:
        if self._status() is None:  # a spawned child calls it again, with that status
            self._handled = sys.exc_info()[1]


def _exit(code: object, handled: BaseException | None) -> Exit:
    status = int(code or 0) % 256 if code is None or isinstance(code, int) else 1
    return Exit(handled, None if handled else status) if status else Exit(None)


def describe(error: BaseException | None) -> dict[str, object]:
    if error is None:
        return {}
    text, message = "".join(traceback.format_exception(error)), ""
    # torch's DataLoader says how its worker died only in the cause of the error that it raises.
    is_loader = _first_text(error).startswith("DataLoader worker")
    cause = error.__cause__ if is_loader and isinstance(error.__cause__, RuntimeError) else error
    with contextlib.suppress(Exception):
        message = str(cause)
    return _report(error, message, text)


def describe_unfinished(error: BaseException) -> dict[str, object]:
    """For a script that still runs. It reads no source file, and prints no tensor."""
    is_plain = all(isinstance(part, _PLAIN) for part in error.args)
    message = _first_text(error)
    if is_plain and not isinstance(type(error).__str__, types.FunctionType):
        message = str(error)
    lines = [f'  File "{file}", line {line}, in {name}' for name, file, line in _frames(error)]
    last = f"{type(error).__name__}: {message}\n"
    return _report(error, message, "\n".join([_HEADING, *reversed(lines), last]))


def _report(error: BaseException, message: str, text: str) -> dict[str, object]:
    """Secrets are hidden before anything is cut, or a part of one could be left."""
    first, _, rest = hide(message).strip().partition("\n")
    if first.startswith("Caught ") and "DataLoader worker" in first:  # its own message comes last
        first += " " + rest.rpartition("\n")[2]
    return {
        "error": type(error).__name__,
        "message": first.strip()[:_MAX_MESSAGE],
        "lost_peer": _is_communication_error(error),
        "traceback": hide(text)[-_MAX_TEXT:],
        "frames": _frames(error),
    }


def _first_text(error: BaseException) -> str:
    """Printing any other argument would run the script's code, or wait for a GPU."""
    return next((part for part in error.args if isinstance(part, str)), "")


def _frames(error: BaseException) -> list[tuple[str, str, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(f.f_code.co_name, f.f_code.co_filename, line) for f, line in frames][::-1][
        :_MAX_FRAMES
    ]


def _is_communication_error(error: BaseException | None) -> bool:
    """Whether the rank ended because a peer did not answer, rather than by its own fault."""
    for _ in range(10):
        if error is None:
            break
        if any(kind.__name__ == "DistError" for kind in type(error).__mro__):
            return True
        # Gloo raises a plain RuntimeError that starts with its own source file.
        if isinstance(error, RuntimeError) and "/gloo/" in _first_text(error)[:300]:
            return True
        error = error.__cause__ or error.__context__
    return False
