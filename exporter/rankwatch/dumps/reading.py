"""Parsing files in child processes: on every core, and with limits on time and memory.

A pickle without globals runs no code, but a few bytes of one can still ask for gigabytes, or
overflow the C stack.
"""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import msgspec

from rankwatch import ranks
from rankwatch.dumps.sources import Source
from rankwatch.records import RecordError, timeline
from rankwatch.records.dump import read_dump
from rankwatch.records.tracks import Recording, reduce

_MOST_PROCESSES = 8
_BASE_SECONDS, _SECONDS_PER_MB = 3.0, 1.0
_BASE_BYTES, _BYTES_PER_BYTE = 256 << 20, 60


@dataclass(frozen=True)
class File:
    name: str
    recording: Recording
    told_rank: int | None = None
    """A trace from an agent says whose it is."""
    spans: tuple[timeline.Span, ...] = ()


def read_all(
    sources: Iterable[Source], *, with_spans: bool = False
) -> Iterator[tuple[str, File | str]]:
    """Each source's name, with what it holds or why it is unusable."""
    count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES) if _IS_LINUX else 2
    pool = _pool(count)
    running: collections.deque[tuple[Source, Future[bytes | str]]] = collections.deque()

    def oldest() -> tuple[str, File | str]:
        source, future = running.popleft()
        try:
            result = future.result()
        except BrokenProcessPool:  # it may have been another file's fault
            result = _parse_alone(source, with_spans)
        return source.name, result if isinstance(result, str) else _decoder.decode(result)

    try:
        for source in sources:
            while True:
                try:
                    running.append((source, pool.submit(_parse, source, with_spans)))
                    break
                except BrokenProcessPool:
                    pool.shutdown()
                    pool = _pool(count)
            if len(running) > 2 * count:
                yield oldest()
        while running:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


_IS_LINUX = hasattr(os, "sched_getaffinity")
_decoder = msgspec.msgpack.Decoder(File)


def _pool(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _prepare)


def _prepare() -> None:
    gc.disable()  # it would spend a third of the time on dumps, which have no cycles
    faulthandler.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _parse_alone(source: Source, with_spans: bool) -> bytes | str:
    with _pool(1) as pool:
        try:
            return pool.submit(_parse, source, with_spans).result()
        except BrokenProcessPool:
            return "it takes far more time, memory or nesting to read than a dump of its size"


def _parse(source: Source, with_spans: bool) -> bytes | str:
    try:
        data = source.read()
        with _limits(len(data)):
            dump = read_dump(data)
            about = dump.raw.get("rankwatch")
            told = about.get("rank") if isinstance(about, dict) else None
            told = told if type(told) is int and 0 <= told < ranks.MOST else None
            spans = tuple(timeline.spans(dump)) if with_spans else ()
            return msgspec.msgpack.encode(File(source.name, reduce(dump), told, spans))
    except RecordError as error:
        return str(error)
    except (MemoryError, OverflowError, UnicodeError) as error:
        return f"it holds values that no dump does ({type(error).__name__})"


@contextlib.contextmanager
def _limits(size: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
        limit = used + _BASE_BYTES + _BYTES_PER_BYTE * size
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    signal.setitimer(signal.ITIMER_PROF, _BASE_SECONDS + _SECONDS_PER_MB * size / 1e6)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)
