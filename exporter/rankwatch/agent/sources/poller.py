"""Deciding which sources are due, and recording how each read went."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import msgspec

from rankwatch import runtime
from rankwatch.agent.sources.base import Source
from rankwatch.agent.transport.channels import Unavailable

_S = TypeVar("_S", bound=Source)
_Kind = TypeVar("_Kind", bound=Source)

OVERDUE = 2.0
"""A read that has gone unanswered for this long counts as failed, unless its interval is longer."""


class ReadStatus(msgspec.Struct, frozen=True):
    """How the latest read went. ``success`` is None before the first."""

    supported: bool = True
    success: bool | None = None
    duration: float | None = None


class Poller(Generic[_S]):
    def __init__(self, sources: Iterable[_S], clock: Callable[[], float]) -> None:
        self.sources = list(sources)
        self._clock = clock
        self._latest: dict[str, ReadStatus] = {}
        self._began: dict[str, float] = {}
        self._running: set[str] = set()

    def get(self, kind: type[_Kind]) -> _Kind:
        return next(source for source in self.sources if isinstance(source, kind))

    def due(self) -> Iterator[_S]:
        for source in self.sources:
            since_read = self._clock() - self._began.get(source.name, -math.inf)
            is_free = source.name not in self._running
            if is_free and source.is_supported() and source.is_due(since_read):
                yield source

    async def read(self, source: Source) -> None:
        with self.timing(source.name):
            await source.read()

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = self._began[name] = self._clock()
        self._running.add(name)
        success = False
        try:
            yield
            success = True
        except Unavailable as error:
            success = str(error) == runtime.IS_ENDING  # which is not the source's fault
            raise
        finally:
            self._running.discard(name)
            self._latest[name] = ReadStatus(True, success, self._clock() - began)

    def statuses(self) -> dict[str, ReadStatus]:
        """Also of the reads that were only timed here."""
        found = dict(self._latest)
        for source in self.sources:
            name, supported = source.name, source.is_supported()
            waited = self._clock() - self._began[name] if name in self._running else 0.0
            if supported is None or not source.is_reported:
                found.pop(name, None)
            elif waited > max(OVERDUE, source.interval):
                found[name] = ReadStatus(success=False)
            else:
                found.setdefault(name, ReadStatus(supported))
        return found
