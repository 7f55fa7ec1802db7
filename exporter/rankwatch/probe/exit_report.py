"""Describing the exception on which a worker ends."""

import sys
import traceback

from rankwatch.probe.secrets import hide

_MAX_TEXT = 16_000
_MAX_FRAMES = 100


def fatal_error() -> BaseException | None:
    """The exception that ends the process. ``mp.spawn`` hides it behind a ``SystemExit``."""
    leaving = sys.exc_info()[1]
    if isinstance(leaving, SystemExit):
        leaving = leaving.__context__ if leaving.code else None
    return leaving or getattr(sys, "last_value", None)


def describe(error: BaseException | None) -> dict[str, object]:
    if error is None:
        return {}
    frames = [
        (frame.f_code.co_name, frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return {
        "error": type(error).__name__,
        "lost_peer": _is_communication_error(error),
        "traceback": hide("".join(traceback.format_exception(error)))[-_MAX_TEXT:],
        "frames": frames[::-1][:_MAX_FRAMES],
    }


def _is_communication_error(error: BaseException | None) -> bool:
    """Whether the rank ended because a peer did not answer, rather than by its own fault."""
    for _ in range(10):
        if error is None:
            break
        if any(kind.__name__ == "DistError" for kind in type(error).__mro__):
            return True
        # Gloo raises a plain RuntimeError that starts with its own source file.
        if isinstance(error, RuntimeError) and "/gloo/" in str(error.args[:1])[:300]:
            return True
        error = error.__cause__ or error.__context__
    return False
