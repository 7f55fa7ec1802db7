"""The reads of a recorder, through the probe or through torch's server."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from rankwatch.agent import memory
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.records.dump import Dump, read_dump, read_status_samples
from rankwatch.records.replies import ProbeHeader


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

    async def send(self, worker: WorkerClient) -> Dump:
        if self.handler:
            data = await worker.server.call(self.handler, self.parameters, self.calls_device)
        elif worker.probe_is_late:
            raise Unavailable("Python cannot run in the worker")
        else:
            detail = "frames" if self.frames else "entries"
            data = (await worker.probe.ask(f"{detail} {self.backend}"))[1].get(self.backend, b"")
        is_small = self.is_for_status
        return read_dump(data) if is_small else await memory.one_at_a_time(read_dump, data)


@dataclass(frozen=True)
class Heartbeat:
    """The probe's reply of every second. ``statuses`` and ``samples`` are by backend."""

    header: ProbeHeader
    statuses: Mapping[str, Dump]
    samples: Mapping[str, list[set[int]]]
    """For each moment at which the probe sampled the status, the ids of the busy groups."""

    @classmethod
    def parse(cls, header: ProbeHeader, parts: Mapping[str, bytes]) -> Heartbeat:
        statuses = {name: read_dump(data) for name, data in parts.items() if " " not in name}
        samples = {
            name.removeprefix("looks "): read_status_samples(data)
            for name, data in parts.items()
            if name.startswith("looks ") and data
        }
        return cls(header, statuses, samples)
