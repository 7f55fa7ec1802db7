"""Which peers have stopped acknowledging what a waiting worker sends them over TCP.

A peer's kernel acknowledges even for a process that is stopped or hung. So silence means that the
peer's host is down, or that the network between the two drops packets.
"""

import asyncio

from rankwatch import proc
from rankwatch.agent.sources.base import WorkerSource
from rankwatch.records.snapshot import Connections

# The kernel doubles its wait from 0.2 s on, so this many tries take 3 s or more.
_UNANSWERED_TRIES = 4
_MAX_ADDRESSES = 64
_SHARED_FOR = 1.0

_tables: dict[str, asyncio.Task[dict[int, proc.TcpConnection]]] = {}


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
        found = await read(process.pid) if process else None
        self.latest = found if self._quiet >= quiet else None


async def read(pid: int) -> Connections | None:
    """None if the process has no connection to another host."""
    owned = await asyncio.to_thread(proc.socket_inodes, pid)
    table = await _table(pid) if owned else {}
    own = (table[inode] for inode in owned & table.keys())
    outward = [one for one in own if one.local != one.remote and not one.remote.is_loopback]
    if not outward:
        return None
    local = sorted({str(one.local) for one in outward})
    silent = sorted({str(one.remote) for one in outward if one.unanswered >= _UNANSWERED_TRIES})
    return Connections(tuple(local[:_MAX_ADDRESSES]), tuple(silent[:_MAX_ADDRESSES]))


async def _table(pid: int) -> dict[int, proc.TcpConnection]:
    """The ranks of a host wait together, so those in one network namespace share one read."""
    key = proc.network_namespace(pid) or str(pid)
    if key not in _tables:
        _tables[key] = asyncio.create_task(asyncio.to_thread(proc.tcp_connections, pid))
        asyncio.get_running_loop().call_later(_SHARED_FOR, _tables.pop, key)
    return await asyncio.shield(_tables[key])
