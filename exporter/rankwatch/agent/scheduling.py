"""The agent's clock, and its background tasks."""

import asyncio
import errno
import functools
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_MAX_GAP = 2.0
_DISK_TIMEOUT = 60.0


class Clock:
    """Monotonic seconds, less the time in which the agent itself was not running.

    When a scheduler suspends a job and its agent for an hour, both wake up together. Counting that
    hour would make every collective look stuck and every worker look silent.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._last = monotonic()
        self._missed = 0.0

    def __call__(self) -> float:
        now = self._monotonic()
        if now - self._last > _MAX_GAP:
            self._missed += now - self._last
        self._last = now
        return now - self._missed


def next_tick(interval: float) -> asyncio.Future[None]:
    """Done at a multiple of ``interval``. Waking is costly, so all loops share one timer."""
    loop = asyncio.get_running_loop()
    due, sleepers = (loop.time() // interval + 1) * interval, _sleepers(loop)
    if due not in sleepers:
        sleepers[due] = []
        loop.call_at(due, lambda: _wake(sleepers.pop(due)))
    sleepers[due].append(tick := loop.create_future())
    return tick


@functools.lru_cache(maxsize=1)
def _sleepers(_: asyncio.AbstractEventLoop) -> dict[float, list[asyncio.Future[None]]]:
    return {}


def _wake(ticks: list[asyncio.Future[None]]) -> None:
    for tick in ticks:
        if not tick.cancelled():
            tick.set_result(None)


class _DaemonThreads(Executor):
    """Python waits for a pool's threads at exit, so one hung read would keep the agent alive."""

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future: Future[_T] = Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future


def in_daemon_thread(work: Callable[[], _T]) -> asyncio.Future[_T]:
    """For work that may never return, as on a file system that hangs."""
    return asyncio.get_running_loop().run_in_executor(_DaemonThreads(), work)


async def on_disk(work: Callable[..., _T], *arguments: object, within: float = _DISK_TIMEOUT) -> _T:
    """For work on a shared file system. If that hangs, this raises an ``OSError`` in the end."""
    running = in_daemon_thread(lambda: work(*arguments))
    try:
        await asyncio.wait([running], timeout=within)  # before 3.12, wait_for can lose a cancel
    finally:
        running.cancel()
    if running.cancelled():
        raise TimeoutError(errno.ETIMEDOUT, "its file system does not answer")
    return running.result()


class Tasks:
    """Tasks that are stopped together. An exception in one is passed to ``warn``."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._running: set[asyncio.Task[Any]] = set()

    def __bool__(self) -> bool:
        return bool(self._running)

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._running.add(task)
        task.add_done_callback(self._finish)
        return task

    def repeat(
        self, step: Callable[[], Awaitable[None]], interval: float | Callable[[], float]
    ) -> None:
        async def loop() -> None:
            while True:
                try:
                    await step()
                except Exception as error:
                    self._warn(f"{step.__qualname__} failed: {error!r}")
                await next_tick(interval() if callable(interval) else interval)

        self.start(loop())

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wait(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._warn(f"{task.get_name()} failed: {error!r}")
