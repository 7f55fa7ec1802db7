"""Keeping a long-lived agent small."""

import asyncio
import contextlib
import ctypes
import functools
import gc
from collections.abc import Callable
from typing import TypeVar

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_T = TypeVar("_T")


def configure() -> None:
    # A large job's diagnosis makes millions of objects, so the default would collect far too often.
    gc.freeze()
    gc.set_threshold(20_000)
    # glibc would keep a heap for each thread, and in them the megabytes of every trace once read.
    with contextlib.suppress(AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 512 << 10)


async def one_at_a_time(work: Callable[..., _T], *arguments: object) -> _T:
    """For work on one whole dump, which must not wait for a disk or a worker.

    Python keeps every arena in which one object survives, so parsing several dumps at once would
    raise the agent's memory for good. Under the GIL it would be no quicker either.
    """
    # A lock rather than one dedicated thread, whose results would pile up behind a busy loop.
    async with _turn(asyncio.get_running_loop()):
        return await asyncio.to_thread(work, *arguments)


@functools.lru_cache(maxsize=1)
def _turn(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


def release_soon() -> None:
    """Collect workers that have gone. They hold reference cycles, which Python collects rarely."""
    asyncio.get_running_loop().call_later(1, _release)  # once their cancelled tasks have ended


def _release() -> None:
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
