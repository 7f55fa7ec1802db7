"""What only the worker itself can tell of a thread that stands still.

Nothing here runs the script's code or opens a file, and no frame is kept after the reply.
"""

import contextlib
import gc
import sys
import traceback
from types import FrameType
from typing import Any

from rankwatch.probe import exit_report

_MAX_TASKS = 100
_MAY_DEADLOCK = sys.version_info < (3, 12)


def current_frames() -> dict[int, FrameType]:
    with WithoutGarbageCollection():
        return sys._current_frames()


def describe(thread: int) -> dict[str, object]:
    """``records/replies.py`` has the fields, in ``Introspection``."""
    from rankwatch.probe import torch_api

    innermost = current_frames().get(thread)
    stack = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    found: dict[str, object] = {"gloo_counts": torch_api.gloo_counts()}
    # The thread may move on meanwhile, so each part is left out if it fails.
    with contextlib.suppress(Exception):
        found |= torch_api.blocking_call(stack)
    with contextlib.suppress(Exception):
        found |= _exception(thread, stack)
    with contextlib.suppress(Exception):
        found["tasks"] = _tasks(stack)
    return found


class WithoutGarbageCollection:
    """Before Python 3.12, a collection while the threads are listed can deadlock the process."""

    def __enter__(self) -> None:
        self._has_paused = _MAY_DEADLOCK and gc.isenabled()
        if self._has_paused:
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._has_paused:
            gc.enable()


def _exception(thread: int, stack: list[FrameType]) -> dict[str, object]:
    """The exception that has ended the script, or else the one that the thread is handling."""
    error = getattr(sys, "last_value", None)
    top = error.__traceback__.tb_frame if error and error.__traceback__ else None
    # Notebooks and test runners set it too, and go on.
    is_script = top is not None and top.f_globals.get("__name__") in ("__main__", "runpy")
    if error and is_script and top not in stack:
        return {"raised": exit_report.describe_unfinished(error)}
    with WithoutGarbageCollection():
        handled: Any = sys._current_exceptions().get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    if not isinstance(error, Exception) or error.__traceback__ is None:
        return {}
    handler = error.__traceback__.tb_frame
    where = handler.f_code.co_name, handler.f_code.co_filename, handler.f_lineno
    return {"raised": exit_report.describe_unfinished(error), "handled_in": where}


def _tasks(stack: list[FrameType]) -> list[list[tuple[str, str, int | None]]]:
    """Where each task of the thread's event loop is suspended, innermost first."""
    loop = next((f.f_locals["self"] for f in stack if f.f_code.co_name == "_run_once"), None)
    tasks = list(sys.modules["asyncio"].all_tasks(loop))[:_MAX_TASKS] if loop else []
    found = []
    for task in sorted(tasks, key=lambda task: (len(task.get_name()), task.get_name())):
        frames, coroutine = [], task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno))
            coroutine = coroutine.cr_await
        found.append(frames[::-1])
    return found
