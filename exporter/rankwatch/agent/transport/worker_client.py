"""The ways into one worker, and what its silence says about it."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from rankwatch.agent.transport.channels import ProbeChannel, ServerChannel
from rankwatch.proc import Process

_LATE = 1.0
_SILENT = 2.5


class WorkerClient:
    def __init__(
        self, directory: Path, process: Process | None, clock: Callable[[], float]
    ) -> None:
        self.directory = directory
        self.process = process
        """None where the worker is in another pid namespace."""
        self.probe = ProbeChannel(directory, clock)
        self.server = ServerChannel(directory, clock)
        self.is_suspended: Callable[[], bool] = bool
        """Whether a scheduler holds its job."""
        self.is_paused_by_us = False
        self._resumed_at = -math.inf
        self.dump_file_in_use = asyncio.Lock()
        self._clock = clock

    @property
    def probe_is_late(self) -> bool:
        return self.probe.silence() > _LATE

    @property
    def probe_is_silent(self) -> bool:
        return self.probe.silence() > _SILENT

    def frozen(self) -> str | None:
        """Why nothing at all can run in the process, if that is so."""
        if self.is_suspended():
            return "the job is suspended"
        if self.is_paused_by_us:
            return None
        if self.process and self.process.state in ("T", "t"):
            return "the process is stopped"
        # A request that calls the GPU can block in a process that is otherwise alive.
        if self.probe_is_silent and self.server.silence() > _LATE and not self.server.is_on_device:
            return "neither Python nor torch's C++ threads answer"
        return None

    def was_paused_since(self, then: float) -> bool:
        return self.is_paused_by_us or self._resumed_at >= then

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """While py-spy pauses the worker, neither its state nor its silence counts against it."""
        self.is_paused_by_us, began = True, self._clock()
        try:
            yield
        finally:
            if self.process:
                self.process.refresh()
            self.is_paused_by_us, self._resumed_at = False, self._clock()
            self.probe.excuse_silence(began)
            self.server.excuse_silence(began)

    async def close(self) -> None:
        await asyncio.gather(self.probe.close(), self.server.close())
