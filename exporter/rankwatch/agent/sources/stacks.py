"""A quiet worker's Python stacks, which show its line of code and whether it is in a pause."""

import asyncio
import contextlib
import itertools
import math
import os
from dataclasses import dataclass

from rankwatch.agent.sources.base import WorkerSource
from rankwatch.agent.transport import py_spy
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.records import RecordError, frames
from rankwatch.records.replies import Frame, Stacks, read_threads
from rankwatch.records.snapshot import Site

_PROBE_TIMEOUT = 1.5


@dataclass(frozen=True)
class StackSummary:
    at: float
    site: Site | None
    blocked: bool | None
    pause: str | None


class StackSource(WorkerSource):
    name = "stacks"
    is_reported = False
    only_when_quiet = True

    latest: StackSummary | None = None
    """Forgotten as soon as the worker makes progress."""
    _read_at = -math.inf

    @property
    def is_stale(self) -> bool:
        return self.clock() - self._read_at > self.interval

    def is_due(self, since_read: float) -> bool:
        return self.is_stale  # which counts the reads on demand too

    def note_quiet(self, seconds: float) -> None:
        # The longer nothing has moved, the less often it is worth reading again.
        self.interval = min(max(seconds / 8, 2.0), 30.0)
        if self.latest and self.latest.at < self.clock() - seconds - 0.01:
            self.latest, self._read_at = None, -math.inf

    def pause(self) -> str | None:
        return self.latest.pause if self.latest else None

    async def read(self) -> None:
        with contextlib.suppress(RecordError):
            await self.take()

    async def take(self) -> Stacks:
        began = self._read_at = self.clock()
        found = await self._all_threads()
        main = found.threads[0].frames if found.threads else ()
        line = await asyncio.to_thread(self._source_line, main[0]) if main else ""
        site, pause = frames.site_of(main), frames.recognise_pause(found.threads)
        self.latest = StackSummary(began, site, frames.is_blocked(main, line), pause)
        return found

    async def _all_threads(self) -> Stacks:
        worker = self.worker
        try:
            if worker.process is None:
                fix = "share the pod's process namespace"
                raise Unavailable(f"the agent cannot see its process; {fix}")
            return Stacks("py-spy", await py_spy.dump(worker.process.pid))
        except Unavailable as error:
            why = str(error)
        if not worker.probe_is_late and not worker.frozen():
            with contextlib.suppress(asyncio.TimeoutError):
                _, parts = await asyncio.wait_for(worker.probe.ask("stacks"), _PROBE_TIMEOUT)
                threads = py_spy.main_first(read_threads(parts.get("stacks", b"")))
                return Stacks("probe", threads, f"only its own Python frames: {why}")
        raise Unavailable(f"Python cannot run in the worker, and {why}")

    def _source_line(self, frame: Frame) -> str:
        """A call of ``wait`` is C++ and has no frame, so only the line's text shows it."""
        process, name = self.worker.process, frame.filename
        for path in [process.path_to(name), name] if process else [name]:
            if name.endswith(".py") and frame.line and os.path.isfile(path):
                with contextlib.suppress(OSError), open(path, errors="replace") as file:
                    return next(itertools.islice(file, max(frame.line - 1, 0), None), "")
        return ""
