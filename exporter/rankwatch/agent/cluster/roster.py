"""Who the job's other agents are. They meet in its TCPStore, and remember each other.

Every agent adds one line to a list. Only the first few, the seeds, read the whole list, and the
rest read the seeds' lines and ask a seed for more. So the store's traffic grows linearly.
"""

import asyncio
import contextlib
import hashlib
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec

from rankwatch import proc, runtime
from rankwatch.agent.cluster import store
from rankwatch.agent.transport import addresses
from rankwatch.agent.workers.worker import Worker
from rankwatch.options import Address, is_loopback
from rankwatch.ranks import Spans, from_spans, to_spans

PREFIX = b"/rankwatch/"
SEEDS = 32

_TIMEOUT = 3.0
_MAX_WAIT = 8.0
_JUST_ENDED = 5.0


class Peer(msgspec.Struct, frozen=True, gc=False):
    """An empty ``host`` means the store's own host, whose name resolves to loopback there."""

    id: str
    index: int
    host: str
    port: int
    hostname: str
    spans: Spans
    pod_ip: str = ""
    pod_key: str = ""


class _SavedRoster(msgspec.Struct):
    secret: str
    store_host: str
    peers: list[Peer]


class Roster:
    def __init__(self, listen: Address, clock: Callable[[], float]) -> None:
        self.secret: str | None = None
        self.problem: str | None = None
        self.hosts: dict[int, str] = {}
        self.everyone: list[Peer] = []
        """In the order in which they take the lead."""
        self.others: list[Peer] = []
        self.predecessors: list[Peer] = []
        self.own_id = _agent_id(listen)
        self.own_address, self.own_pod_ip = addresses.routed(listen), addresses.pod_ip(listen)
        self.own_pod_key = _pod_key(self.own_id) if self.own_pod_ip else ""
        self._listen = listen
        self._clock = clock
        self._peers: dict[str, Peer] = {}
        self._store_host = ""
        self._registered: object = None
        self._joined = 0
        self._wait, self._next_try = 0.0, 0.0

    @property
    def is_seed(self) -> bool:
        return self.own_id not in self._peers or self._peers[self.own_id].index < SEEDS

    def address(self, peer: Peer) -> Address:
        return Address(peer.host or self._store_host, peer.port)

    def learn(self, peers: Iterable[Peer]) -> None:
        for peer in peers:
            self._peers[peer.id] = peer
            self.hosts |= dict.fromkeys(from_spans(peer.spans), peer.hostname)
        own = self._peers.get(self.own_id)
        self.everyone = sorted(self._peers.values(), key=lambda peer: peer.index)
        self.others = [peer for peer in self.everyone if peer is not own]
        self.predecessors = [peer for peer in self.others if own and peer.index < own.index]

    async def maintain(self, workers: Mapping[int, Worker], world_size: int | None) -> None:
        """Call often. It does nothing once all ranks are accounted for, or on a single host."""
        address = store_address(workers)
        if address is None or len(workers) == world_size:
            return
        if self.secret is None:
            self._load(workers)
        joined = sum(worker.has_joined for worker in workers.values())
        if joined != self._joined:  # the rendezvous is over, so any late host has registered by now
            self._joined, self._wait, self._next_try = joined, 0.0, 0.0
        local = address, {worker.journal.name for worker in workers.values()}
        has_all = not self.is_seed or len(self.hosts) >= (world_size or 0)
        if (has_all and local == self._registered) or self._clock() < self._next_try:
            return
        # A rank can die before its agent has registered. Later, the store may be another job's.
        has_ended = all(worker.has_ended for worker in workers.values())
        if has_ended and (self.secret or not any(map(_has_just_failed, workers.values()))):
            return
        known = dict(self._peers)
        try:
            await asyncio.wait_for(self._register(address, workers, local), _TIMEOUT)
            self.problem = None
        except (store.StoreError, asyncio.TimeoutError) as error:
            why = str(error) or "no answer"
            self.problem = f"cannot reach the job's store at {Address(*address)} ({why})"
        self._wait = 0.25 if self._peers != known else min(1.25 * self._wait + 0.1, _MAX_WAIT)
        self._next_try = self._clock() + self._wait
        self._save(workers)

    async def _register(
        self, address: tuple[str, int], workers: Mapping[int, Worker], local: object
    ) -> None:
        async with store.connect(*address) as client:
            secret = await client.set_if_absent(PREFIX + b"secret", secrets.token_hex(16).encode())
            if secret.decode(errors="replace") != self.secret:  # a new store, after a restart
                self.secret, self._peers, self.hosts = secret.decode(errors="replace"), {}, {}
                self._registered = None
                self.learn(())
            self._store_host = address[0]
            if local != self._registered:
                own = self._peers.get(self.own_id)
                index = own.index if own else await client.add(PREFIX + b"count", 1) - 1
                own = self._describe(index, client.local_address, workers)
                line = msgspec.json.encode(own) + b"\n"
                for key in [b"agents", b"seeds"][: 2 if index < SEEDS else 1]:
                    client.append(PREFIX + key, line)
                self.learn([own])
            lines = await client.get(PREFIX + (b"agents" if self.is_seed else b"seeds")) or b""
            self._registered = local
        self.learn(_read_lines(lines))

    def _describe(self, index: int, local_address: str, workers: Mapping[int, Worker]) -> Peer:
        host = self._listen.host
        if host in ("", "0.0.0.0", "::"):  # the address that the job's network knows us by
            host = "" if is_loopback(local_address) else local_address
        name = next(iter(workers.values())).info.hello.host
        spans = to_spans(sorted(workers))
        pod = self.own_pod_ip, self.own_pod_key
        return Peer(self.own_id, index, host, self._listen.port, name, spans, *pod)

    def _save(self, workers: Mapping[int, Worker]) -> None:
        """Save the roster for an agent that starts again after the store has gone."""
        if self.secret:
            data = msgspec.json.encode(_SavedRoster(self.secret, self._store_host, self.everyone))
            with contextlib.suppress(OSError):
                (workers[min(workers)].journal.directory / runtime.ROSTER).write_bytes(data)

    def _load(self, workers: Mapping[int, Worker]) -> None:
        for worker in workers.values():
            with contextlib.suppress(OSError, msgspec.MsgspecError):
                data = (worker.journal.directory / runtime.ROSTER).read_bytes()
                saved = msgspec.json.decode(data, type=_SavedRoster)
                self.secret, self._store_host = saved.secret, saved.store_host
                self.learn(saved.peers)
                return


def store_address(workers: Mapping[int, Worker]) -> tuple[str, int] | None:
    identities = (worker.info.identity for _, worker in sorted(workers.items()))
    return next((found.store for found in identities if found and found.store), None)


def _has_just_failed(worker: Worker) -> bool:
    ending = worker.outcome and worker.outcome.ending()
    return bool(ending and ending.is_failure and time.monotonic() - ending.at < _JUST_ENDED)


def _read_lines(lines: bytes) -> Iterator[Peer]:
    for line in lines.splitlines():
        with contextlib.suppress(msgspec.MsgspecError, UnicodeError):
            yield msgspec.json.decode(line, type=Peer)


def _pod_key(agent_id: str) -> str:
    """On the host's network, a pod and its replacement have the same host name and address."""
    return hashlib.sha256(f"{agent_id} {proc.first_process_start()}".encode()).hexdigest()[:8]


def _agent_id(listen: Address) -> str:
    """The same after the agent restarts, and different on hosts that share a name."""
    parts = [socket.gethostname(), str(listen), *proc.network_identity()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
