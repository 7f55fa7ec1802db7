"""Which peers have stopped acknowledging what a waiting worker sends them over TCP.

A peer's kernel acknowledges even for a process that is stopped or hung. So silence means that the
peer's host is down, or that the network between the two drops packets.
"""

import asyncio
import contextlib
import ipaddress
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rankwatch.agent.sources.base import WorkerSource
from rankwatch.records.snapshot import Connections

_ESTABLISHED, _CONNECTING = "01", "02"
# The kernel doubles its wait from 0.2 s on, so this many tries take 3 s or more.
_UNANSWERED_TRIES = 4
_MAX_ADDRESSES = 64


class _Socket(NamedTuple):
    local: str
    remote: str
    unanswered: int


class WorkerConnections(WorkerSource):
    name = "connections"
    interval = 2.0
    is_reported = False
    only_when_quiet = True

    latest: Connections | None = None
    _quiet = 0.0

    def is_supported(self) -> bool:
        return self.worker.process is not None

    def is_due(self, since_read: float) -> bool:
        """The kernel walks all of its sockets for a read, so a long pause gets few."""
        return since_read >= max(self.interval, min(self._quiet / 10, 30.0))

    def note_quiet(self, seconds: float) -> None:
        if seconds < self._quiet:
            self.latest = None
        self._quiet = seconds

    async def read(self) -> None:
        quiet, process = self._quiet, self.worker.process
        found = await asyncio.to_thread(read, Path(f"/proc/{process.pid}")) if process else None
        self.latest = found if self._quiet >= quiet else None


def read(process: Path) -> Connections | None:
    """``process`` is its folder in /proc. None if it has no connection to another host."""
    with contextlib.suppress(OSError):
        if sockets := [one for one in _sockets(process) if one.local != one.remote]:
            silent = {one.remote for one in sockets if one.unanswered >= _UNANSWERED_TRIES}
            own = sorted({one.local for one in sockets})
            return Connections(tuple(own[:_MAX_ADDRESSES]), tuple(sorted(silent)[:_MAX_ADDRESSES]))
    return None


def _sockets(process: Path) -> Iterator[_Socket]:
    owned = set()
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            owned.add(os.readlink(descriptor))
    for table in process.glob("net/tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, _, _, resent, _, probes, inode, *_ = line.split()
            if state in (_ESTABLISHED, _CONNECTING) and f"socket:[{inode}]" in owned:
                # What the host's own firewall drops was never sent, and is counted as probes.
                tries = max(int(resent, 16), int(probes))
                if not (peer := _address(remote)).is_loopback:
                    yield _Socket(str(_address(local)), str(peer), tries)


def _address(field: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel prints an address as 32-bit words in the machine's own byte order."""
    digits = field.partition(":")[0]
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address
