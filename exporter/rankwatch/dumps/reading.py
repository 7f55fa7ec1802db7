"""Parsing files in child processes: on every core, and with limits on time and memory."""

from __future__ import annotations

import collections
import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from rankwatch import ranks
from rankwatch.dumps import Unusable, limits
from rankwatch.dumps.sources import Source
from rankwatch.records import JSON_ERRORS, RecordError, durations, timeline
from rankwatch.records.dump import read_dump, without_byte_order_mark
from rankwatch.records.trace import JobTraces
from rankwatch.records.tracks import Recording, reduce

_MAX_PROCESSES = 8
_BASE_SECONDS, _SECONDS_PER_MB = 3.0, 1.0
_BASE_BYTES, _BYTES_PER_BYTE = 256 << 20, 60
_MAX_MEMORY = 4 << 30
# All files together may take this much time beyond what their sizes explain.
_SPARE_SECONDS, _SECONDS_PER_FILE = 30.0, 0.02
_MAX_GROWTH = 8
_DURATIONS_OF_THE_LAST = 300.0


@dataclass(frozen=True)
class File:
    name: str
    recording: Recording
    stated_rank: int | None = None
    """The rank that the file itself states, as a trace from an agent does."""
    spans: tuple[timeline.Span, ...] = ()
    size: int = 0
    """The size of this record in bytes, as the child process encoded it."""
    times: tuple[int, ...] = ()
    """The first and the last moment that its entries show, by its host's clock."""
    has_lost_entries: bool = False
    timed: durations.Durations | None = None


_Found = list[tuple[str, File | str]]


class _Outcome(NamedTuple):
    result: bytes | str
    excess: float
    """The CPU time that its size does not explain."""


def read_all(
    sources: Iterable[Source], *, with_spans: bool = False
) -> Iterator[tuple[str, File | str]]:
    """Each dump's name, with what it holds or why it is unusable. A source can have several."""
    count = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES) if _IS_LINUX else 2
    pool = _pool(count)
    running: collections.deque[tuple[Source, Future[_Outcome]]] = collections.deque()
    spare = _SPARE_SECONDS

    def oldest() -> _Found:
        nonlocal spare
        source, future = running.popleft()
        try:
            result, excess = future.result()
        except BrokenProcessPool:  # it may have been another file's fault
            result, excess = _parse_alone(source, with_spans)
        if (spare := spare + _SECONDS_PER_FILE - max(excess, 0)) < 0:
            raise Unusable(
                f"too many files, such as {source.name}, take far more time to read than a dump "
                "does; name only the files that torch wrote"
            )
        if isinstance(result, str):
            return [(source.name, result)]
        found = _decoder.decode(result)
        size = len(result) // max(sum(isinstance(one, File) for _, one in found), 1)
        return [(n, replace(one, size=size) if isinstance(one, File) else one) for n, one in found]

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
                yield from oldest()
        while running:
            yield from oldest()
    finally:
        pool.shutdown(cancel_futures=True)


_IS_LINUX = hasattr(os, "sched_getaffinity")
_decoder = msgspec.msgpack.Decoder(_Found)


def _pool(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _prepare)


def _prepare() -> None:
    gc.disable()  # it would spend a third of the time on dumps, which have no cycles
    faulthandler.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _parse_alone(source: Source, with_spans: bool) -> _Outcome:
    with _pool(1) as pool:
        try:
            return pool.submit(_parse, source, with_spans).result()
        except BrokenProcessPool:
            why = "it takes far more time, memory or nesting to read than a dump of its size"
            return _Outcome(why, 2 * _BASE_SECONDS)


def _parse(source: Source, with_spans: bool) -> _Outcome:
    began, data = time.process_time(), b""
    result: bytes | str
    try:
        data = source.read()
        with (
            limits.memory(min(_BASE_BYTES + _BYTES_PER_BYTE * len(data), _MAX_MEMORY)),
            limits.cpu_time(_BASE_SECONDS + _SECONDS_PER_MB * len(data) / 1e6),
        ):
            result = msgspec.msgpack.encode(list(_each_dump(source.name, data, with_spans)))
        if len(result) > _MAX_GROWTH * len(data) + (1 << 16):
            result = "it repeats its own parts far more often than a dump does"
    except RecordError as error:
        result = str(error).encode(errors="backslashreplace").decode()
    except (MemoryError, RecursionError, UnicodeError) as error:
        result = f"it holds values that no dump does ({type(error).__name__})"
    return _Outcome(result, time.process_time() - began - _SECONDS_PER_MB * len(data) / 1e6)


def _each_dump(name: str, data: bytes, with_spans: bool) -> Iterator[tuple[str, File | str]]:
    try:
        job = msgspec.json.decode(without_byte_order_mark(data), type=JobTraces)
    except JSON_ERRORS:
        yield name, _reduce(name, data, with_spans)
        return
    for rank, trace in job.ranks.items():
        yield (own := f"{name} (rank {rank})"), _reduce(own, bytes(trace), with_spans)
    for why, lacking in ranks.by_reason(job.errors).items():
        yield f"{name} ({ranks.in_words(lacking)})", why


def _reduce(name: str, data: bytes, with_spans: bool) -> File:
    dump = read_dump(data, is_confined=True)
    about = dump.raw.get("rankwatch")
    rank = about.get("rank") if isinstance(about, dict) else None
    rank = rank if type(rank) is int and 0 <= rank < ranks.MAX_RANKS else None
    spans = tuple(timeline.spans(dump)) if with_spans else ()
    if not (times := [entry.time_created_ns for entry in dump.entries if entry.time_created_ns]):
        return File(name, reduce(dump), rank, spans)
    # A rank that comes early enqueues long before its peers do, but it finishes with them.
    last = max(*times, *(entry.time_discovered_completed_ns or 0 for entry in dump.entries))
    has_lost_entries = dump.entries[0].record_id != 0
    timed = durations.reduce(dump, _DURATIONS_OF_THE_LAST)
    return File(name, reduce(dump), rank, spans, 0, (min(times), last), has_lost_entries, timed)
