"""The host as a witness. docs/host-evidence.md says what is read, and when it counts."""

import asyncio
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable

import msgspec

from rankwatch import proc
from rankwatch.agent.sources.base import HostSource
from rankwatch.agent.sources.host import infiniband, reading
from rankwatch.agent.sources.host.kernel_log import KernelLog, pci_address
from rankwatch.agent.sources.host.nvml import Nvml
from rankwatch.agent.sources.host.reading import Reading
from rankwatch.records.incident import HostEvent, HostState, Port

# The ranks of a host stop together, and share one read.
_SHARED_FOR = 0.4
_MAX_EVENTS, _MAX_SPACES = 100, 512


class HostEvidence(HostSource):
    """What concerns the whole host. It is polled rarely, and only so that each event has a date."""

    name = "host"
    interval = 10.0
    is_reported = False

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self.has_gpus = self._has_workers = self._is_nvml_due = False
        self.ports: dict[str, Port] = {}
        self._log, self._nvml = KernelLog(), Nvml()
        self._events: dict[str, deque[HostEvent]] = {}
        self._read_at: dict[str, float] = {}
        self._log_reading = Reading(clock, functools.partial(self._add, "kernel-log"))
        self._nvml_reading = Reading(clock, functools.partial(self._add, "nvml"))
        self._port_reading = Reading(clock, self._compare_ports)
        self._addresses: Reading[dict[str, str]] = Reading(clock)
        self._spaces: dict[str, Reading[os.statvfs_result]] = {}

    def set_needs(self, *, has_workers: bool, has_gpus: bool) -> None:
        self._is_nvml_due = has_gpus and (self._is_nvml_due or not self.has_gpus)
        self._has_workers, self.has_gpus = has_workers, has_gpus
        if not (has_gpus or self._nvml_reading.is_running):
            self._nvml.close()

    def is_due(self, since_read: float) -> bool:
        return self._is_nvml_due or (self._has_workers and super().is_due(since_read))

    async def read(self) -> None:
        await self.refresh(0.0)

    async def refresh(self, max_age: float = _SHARED_FOR) -> None:
        reads = [
            self._log_reading.take(self._log.read, max_age),
            self._port_reading.take(infiniband.read_ports, max_age),
        ]
        if self.has_gpus:
            self._is_nvml_due = False
            reads.append(self._nvml_reading.take(self._nvml.read, max_age))
            if self._addresses.value is None:
                reads.append(self._addresses.take(lambda: proc.nvidia_gpus(reading.ROOT)))
        await asyncio.gather(*reads)

    def space(self, mount: proc.Mount) -> Reading[os.statvfs_result]:
        """All ranks share it, so that a hung mount holds only one read."""
        key = f"{mount.device} {mount.source}"
        if key not in self._spaces:
            if len(self._spaces) >= _MAX_SPACES:
                self._spaces = {name: one for name, one in self._spaces.items() if one.is_running}
            self._spaces[key] = Reading(self.clock)
        return self._spaces[key]

    def events(self) -> list[HostEvent]:
        """Oldest first, and with the UUID of each GPU where that is known."""
        listed = {gpu.pci: gpu.uuid for gpu in self._nvml.gpus}
        known = (self._addresses.value or {}) | listed | self._log.uuids
        uuids = {pci_address(pci): uuid for pci, uuid in known.items() if "?" not in uuid and uuid}
        found = (
            msgspec.structs.replace(event, gpu=uuids[event.gpu]) if event.gpu in uuids else event
            for events in self._events.values()
            for event in events
        )
        return sorted(found, key=lambda event: event.at)

    def state(self) -> HostState:
        problems = {
            "kernel-log": self._log_reading.problem,
            "nvml": self.has_gpus and (self._nvml_reading.problem or self._nvml.problem),
            "infiniband": self._port_reading.problem,
        }
        ahead = time.time() - self.clock()
        events = tuple(
            msgspec.structs.replace(e, after=e.after and e.after + ahead, at=e.at + ahead)
            for e in self.events()
        )
        unreadable = {name: why for name, why in problems.items() if why}
        return HostState(events, self._nvml.gpus, self.ports, proc.pressure(), unreadable)

    def close(self) -> None:
        self._nvml.close()
        if not self._log_reading.is_running:
            self._log.close()

    def _compare_ports(self, ports: dict[str, Port]) -> None:
        self._add("infiniband", list(infiniband.changes(self.ports, ports)))
        self.ports = ports

    def _add(self, source: str, events: Iterable[HostEvent]) -> None:
        """An event is dated by the reads around it, since the kernel's log has its own clock."""
        after, now = self._read_at.get(source), self.clock()
        self._read_at[source], seen = now, set()
        for event in events:
            # One fault can log the same Xid for each of hundreds of channels.
            key = (event.gpu, event.xid, event.pid) if event.xid else event.text
            if key not in seen:
                seen.add(key)
                # Xids are kept apart, so that a flood of other messages cannot push them out.
                kept = self._events.setdefault("xids" if event.xid else source, deque())
                kept.append(msgspec.structs.replace(event, after=after, at=now))
                if len(kept) > _MAX_EVENTS:
                    kept.popleft()
