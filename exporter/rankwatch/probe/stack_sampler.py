"""Sampling the training thread's stack. The agent works out from it where the time goes.

Time is cut into equal cells, with one sample at a random moment in each, so that samples cannot
fall into step with training. A call that holds the GIL delays a sample until it returns. The
thread is still on that line then, so the sample stands for every cell that has passed.
``records/samples.py`` describes what is sent.
"""

import itertools
import json
import random
import sys
import threading
import time
from types import FrameType

from rankwatch import proc
from rankwatch.probe import cuda_api, gc_times, introspection, optimizer_steps, progress, torch_api

_RATE, _CLOSE_RATE = 3.0, 40.0
_MAX_SAMPLES = _MAX_DEPTH = 256
_MAX_FUNCTIONS, _FUNCTIONS_PER_REPLY = 20_000, 300
_MAX_GROUPS, _MAX_HELPERS = 4, 8
_AWAITS_THREAD = ("join", "result", "wait", "as_completed")
_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
_to_json = json.JSONEncoder(check_circular=False).encode


class StackSampler:
    """Make it on the thread that has made the default group."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._stepping: int | None = None
        self._random = random.Random()  # the script's own sequence must not change
        self._numbers: dict[tuple[str, str], int] = {("", ""): 0}
        self._samples: list[list[object]] = []
        self._interval = self._cell_began = self._due_at = 0.0
        gc_times.watch()

    def sample_if_due(self) -> float:
        """Returns the seconds until the next sample is due."""
        if not self._interval or len(self._samples) >= _MAX_SAMPLES:
            return 1.0
        now, due_at = time.monotonic(), self._due_at
        if now >= due_at:
            seconds = self._advance(now)
            try:
                self._samples.append([seconds, self._in_gc(seconds, due_at, now), *self._look(now)])
            except Exception:  # the thread has ended, or torch is shutting down
                return self._interval
        return max(self._due_at - now, 0.0)

    def drain(self, known: int, *, closely: bool) -> bytes:
        """``known`` is how many functions the agent has been sent. With none, it is a new agent."""
        if not _has_gil():
            return b""  # only the GIL makes it safe to walk another thread's frames
        interval = 1 / (_CLOSE_RATE if closely else _RATE)
        if not (known and self._interval):
            self._samples, self._cell_began = [], time.monotonic()
        if not known or interval < self._interval:
            self._due_at = self._cell_began + interval * self._random.random()
        samples, self._samples, self._interval = self._samples, [], interval
        functions = []
        if known < len(self._numbers):
            functions = list(itertools.islice(self._numbers, known, known + _FUNCTIONS_PER_REPLY))
        is_counted = optimizer_steps.steps and not optimizer_steps.is_hidden
        steps = (optimizer_steps.stepped_at, optimizer_steps.steps) if is_counted else None
        return _to_json([known, functions, steps, samples]).encode()

    def _advance(self, now: float) -> float:
        """Moves on to the first sample that is not due yet. Returns the seconds that it passed."""
        began = self._cell_began
        self._cell_began += self._interval * max((now - began) // self._interval - 1, 0)
        while self._due_at <= now:
            self._cell_began += self._interval
            self._due_at = self._cell_began + self._interval * self._random.random()
        return self._cell_began - began

    def _in_gc(self, seconds: float, due_at: float, now: float) -> float:
        if not (runs := gc_times.since(due_at)):
            return 0.0
        first = self._interval * any(start <= due_at for start, _ in runs)
        share_of_delay = sum(stop - max(start, due_at) for start, stop in runs) / (now - due_at)
        return first + max(seconds - self._interval, 0.0) * min(share_of_delay, 1.0)

    def _look(self, now: float) -> list[object]:
        thread, steps = self._training_thread(), progress.steps
        if steps is None and not optimizer_steps.is_hidden:
            steps = optimizer_steps.steps or None
        phase = progress.phase_of(thread.ident)
        with introspection.WithoutGarbageCollection():
            frames = sys._current_frames()
            innermost = frames.pop(thread.ident or 0)
            file = innermost.f_code.co_filename
            stacks = [self._numbered(innermost)]
            if _may_await_thread(innermost):
                del frames[threading.get_ident()]
                stacks += map(self._numbered, list(frames.values())[:_MAX_HELPERS])
            del frames, innermost  # a frame keeps its tensors alive
        # A backward pass computes and waits on the same line. On a GPU it does so on other threads.
        is_unclear = "/torch/" in file and not file.endswith("/distributed_c10d.py")
        may_wait = is_unclear and not cuda_api.is_in_use()
        is_asleep = may_wait and proc.is_own_thread_asleep(thread.native_id or 0)
        return [now, steps, _calls() if steps is None else 0, phase, is_asleep, stacks]

    def _training_thread(self) -> threading.Thread:
        """The one that makes the steps, unless it is autograd's, which has no Python name."""
        ident, main = progress.thread or optimizer_steps.thread, threading.main_thread()
        if ident != self._stepping:
            named = {t.ident: t for t in threading.enumerate() if not t.name.startswith("Dummy")}
            self._stepping, self._thread = ident, named.get(ident, self._thread)
        is_other = self._thread is not main and self._thread in threading.enumerate()
        return self._thread if is_other else main

    def _numbered(self, innermost: FrameType) -> list[int]:
        numbers, stack = self._numbers, list[int]()
        frame: FrameType | None = innermost
        while frame and len(stack) < 2 * _MAX_DEPTH:
            code = frame.f_code
            function = code.co_name, code.co_filename
            if (number := numbers.get(function)) is None and len(numbers) < _MAX_FUNCTIONS:
                number = numbers[function] = len(numbers)
            stack += number or 0, frame.f_lineno or 0
            frame = frame.f_back
        return stack


def _may_await_thread(innermost: FrameType) -> bool:
    """Such as for a checkpoint in the background. A wait on a queue is not meant."""
    caller = innermost.f_back
    if not (caller and innermost.f_code.co_filename.endswith("/threading.py")):
        return False
    return innermost.f_code.co_name == "join" or caller.f_code.co_name in _AWAITS_THREAD


def _calls() -> int:
    """A number that rises by the same amount in each step."""
    calls = cuda_api.replays
    for group in list(torch_api.live_groups())[:_MAX_GROUPS]:
        try:
            calls += torch_api.sequence_number(group)
        except (AttributeError, RuntimeError):  # this backend has no such number
            continue
    return calls
