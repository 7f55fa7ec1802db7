"""The reads of a recorder, through the probe or through torch's server."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from rankwatch import runtime
from rankwatch.agent import memory
from rankwatch.agent.transport.channels import SLIGHT, Effort, Unavailable
from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.records.dump import Dump, read_dump
from rankwatch.records.replies import ProbeHeader
from rankwatch.records.samples import StackSamples, read_samples
from rankwatch.records.trace import Part

_T = TypeVar("_T")
# For each entry, torch needs 0.03 ms and, with 16 frames, 0.1 ms. These leave room for deeper
# stacks, and for a host that has more ranks than cores.
_SECONDS_PER_ENTRY, _SECONDS_WITH_FRAMES = 0.0002, 0.001
# As JSON, that many entries are 0.5 MB, and all of a host's ranks may send theirs at once.
_LARGE = 1000


class Read(Enum):
    STATUS = auto()
    """The counters alone."""
    UNFINISHED = auto()
    """The unfinished entries too, which are enough to count what is in flight."""
    EVERYTHING = auto()
    """The finished entries too, which name groups and give the figures by op."""


@dataclass(frozen=True)
class Request:
    """Without a ``handler`` it goes to the probe, and so needs the worker's GIL."""

    backend: str
    gives: Read
    handler: str | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)
    frames: bool = False
    calls_device: bool = False
    is_for_status: bool = False
    """Whether it stands in for the heartbeat's status. Its reply is then small, and urgent."""
    entries: int = 0
    """How many the reply is expected to have."""
    is_for_durations: bool = False
    """The worker must then allow it, which it does not during a CUDA graph capture."""

    @property
    def takes(self) -> float:
        """How long the worker may need for it, in seconds."""
        return self.entries * (_SECONDS_WITH_FRAMES if self.frames else _SECONDS_PER_ENTRY)

    async def send(self, worker: WorkerClient) -> Dump:
        if self.is_for_status:
            return read_dump(await self._fetch(worker, SLIGHT))
        return await self.send_for(worker, read_dump)

    async def send_for(self, worker: WorkerClient, use: Callable[[bytes], _T]) -> _T:
        effort = Effort(self.takes, deflate=self.entries > _LARGE)
        reply = await self._fetch(worker, effort)
        is_deflated = effort.deflate and bool(reply)
        return await memory.one_at_a_time(
            lambda: use(zlib.decompress(reply) if is_deflated else reply)
        )

    def as_part(self, reply: bytes) -> Part:
        is_complete = self.gives is Read.EVERYTHING
        return Part.of(self.backend, reply, frames=self.frames, complete=is_complete)

    async def _fetch(self, worker: WorkerClient, effort: Effort) -> bytes:
        permit = runtime.MAY_READ_DURATIONS if self.is_for_durations else None
        if self.handler:
            return await worker.server.call(
                self.handler, self.parameters, self.calls_device, effort, permit
            )
        worker.probe.require(permit)
        if worker.probe_is_late:
            raise Unavailable("Python cannot run in the worker")
        line = f"{'frames' if self.frames else 'entries'} {self.backend}"
        return (await worker.probe.ask(line, effort))[1].get(self.backend, b"")


@dataclass(frozen=True)
class Heartbeat:
    """The probe's reply of every second. ``statuses`` are by backend."""

    header: ProbeHeader
    statuses: Mapping[str, Dump]
    samples: StackSamples | None = None

    @classmethod
    def parse(cls, header: ProbeHeader, parts: Mapping[str, bytes]) -> Heartbeat:
        statuses = {name: read_dump(data) for name, data in parts.items() if " " not in name}
        samples = parts.get(runtime.STACK_SAMPLES)
        return cls(header, statuses, read_samples(samples) if samples else None)
