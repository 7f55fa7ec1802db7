"""One job, as this host's agent reaches it: its own workers, and the rest through their agents."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

from rankwatch.agent import logs
from rankwatch.agent.cluster.asking import DEADLINE, TRANSIT_TIME, Asking, RawAnswers, Relay
from rankwatch.agent.cluster.caller import Caller
from rankwatch.agent.cluster.reach import Silences
from rankwatch.agent.cluster.roster import Peer, Roster
from rankwatch.agent.evidence.gather import Answers, Question
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers.worker import Worker
from rankwatch.options import Address, default_incident_dir, read_token
from rankwatch.ranks import from_spans
from rankwatch.records.journal import Settings

_T = TypeVar("_T")

_CALL_TIMEOUT = 1.2


class JobClient:
    def __init__(
        self, run: str, listen: Address, caller: Caller, clock: Callable[[], float]
    ) -> None:
        self.run = run
        self.clock = clock
        self.workers: dict[int, Worker] = {}
        """Those on this host."""
        self.roster = Roster(listen, clock)
        self.silences = Silences(self.roster, clock)
        self._caller = caller

    @property
    def world_size(self) -> int | None:
        identities = [worker.info.identity for worker in self.workers.values()]
        return max((found.world_size or 0 for found in identities if found), default=0) or None

    @property
    def hosts(self) -> int:
        """An estimate, since not every agent knows all the others."""
        return -(-(self.world_size or 1) // max(len(self.workers), 1))

    @property
    def token_files(self) -> set[str]:
        found = (worker.info.settings.token_file for worker in self.workers.values())
        return {path for path in found if path}

    @property
    def settings(self) -> Settings:
        return self.workers[min(self.workers)].info.settings

    @property
    def incident_dir(self) -> Path:
        return Path(self.settings.incident_dir or default_incident_dir())

    def key(self) -> str | None:
        """The job's agents prove themselves with this. It depends on the token, if there is one,
        so that reading the secret from the store is not enough."""
        try:
            tokens = sorted({read_token(Path(path)) for path in self.token_files})
        except ValueError:
            return None
        secret, key = self.roster.secret, "\n".join(tokens).encode()
        return secret and hmac.new(key, secret.encode(), "sha256").hexdigest()

    @property
    def user_sources(self) -> list[str]:
        return sorted({name for worker in self.workers.values() for name in worker.user_sources})

    def pod_key_of(self, rank: int) -> str:
        """Empty outside Kubernetes."""
        if rank in self.workers or not self.roster.own_pod_key:
            return self.roster.own_pod_key
        peers = (peer for peer in reversed(self.roster.others) if rank in from_spans(peer.spans))
        return next((peer.pod_key for peer in peers), "")

    def warn(self, message: str) -> None:
        logs.warn_once(message, self.run)

    def notify(self, level: str, message: str) -> bool:
        """Write a line into the job's own log. That needs a launcher on this host."""
        launcher = next((w.launcher for w in self.workers.values() if w.launcher), None)
        if launcher:
            launcher.notify(level, message, self.run)
        return launcher is not None

    def has_rank(self, rank: int) -> bool:
        return rank in self.workers or rank < (self.world_size or 0)

    async def call(
        self,
        peer: Peer,
        verb: str,
        body: object,
        reply: type[_T],
        timeout: float = _CALL_TIMEOUT,
        key: str = "",
        on_connect: Callable[[], object] = bool,
    ) -> _T:
        address = self.roster.address(peer)
        try:
            key = key or self.key() or ""
            path = f"/peer/{verb}"
            return await self._caller.call(address, path, key, body, reply, timeout, on_connect)
        except Unavailable as error:
            url = f"{self._caller.scheme}://{address}"
            raise Unavailable(f"the agent on {peer.hostname} at {url} {error}") from None

    async def call_leader(self, verb: str, body: object, reply: type[_T]) -> _T | None:
        """None if no agent ahead of this one answers, which makes this one the leader."""
        return await self._call_first(self.roster.predecessors, verb, body, reply, _CALL_TIMEOUT)

    async def _call_first(
        self, peers: Sequence[Peer], verb: str, body: object, reply: type[_T], timeout: float
    ) -> _T | None:
        """The reply of the first in the list that gives one. They are tried a few at a time."""
        start, size = 0, 3
        while batch := peers[start : start + size]:
            calls = [asyncio.create_task(self.call(p, verb, body, reply, timeout)) for p in batch]
            try:
                for call in calls:
                    with contextlib.suppress(Unavailable):
                        return await call
            finally:
                _abandon(calls)
            start, size = start + size, 4 * size
        return None

    async def relay(self, relay: Relay) -> RawAnswers:
        connected = asyncio.Event()
        for peer in (peer for peer in self.roster.others if peer.id == relay.peer):
            limit = min(relay.ask.deadline, DEADLINE) + TRANSIT_TIME / 2
            with contextlib.suppress(Unavailable):
                return await self.call(peer, "ask", relay.ask, RawAnswers, limit, "", connected.set)
            return RawAnswers({}, {}, is_silent=not connected.is_set())
        return RawAnswers({}, {})

    async def ask_here(
        self, question: Question[_T], ranks: Collection[int] | None, deadline: float
    ) -> Answers[_T]:
        ranks = None if ranks is None else set(ranks)
        workers = {n: w for n, w in self.workers.items() if ranks is None or n in ranks}
        return await question.ask(workers, deadline)

    async def ask(
        self,
        question: Question[_T],
        ranks: Collection[int] | None = None,
        deadline: float = DEADLINE,
    ) -> Answers[_T]:
        """Every rank that is asked for ends up among the answers or among the errors."""
        wanted = set(range(self.world_size or 0)).union(self.workers) if ranks is None else ranks
        elsewhere = set(wanted).difference(self.workers)
        here, answers = await asyncio.gather(
            self.ask_here(question, ranks, deadline),
            self._ask_peers(question, elsewhere, deadline, narrow=ranks is not None),
        )
        answers.found |= here.found
        answers.errors |= here.errors
        unknown = self.roster.problem or "no agent has reported this rank; is it run by rankwatch?"
        silent = sorted(set(wanted).difference(answers.found))
        errors = {rank: answers.errors.get(rank, unknown) for rank in silent}
        return Answers(dict(sorted(answers.found.items())), errors)

    async def _ask_peers(
        self, question: Question[_T], ranks: set[int], deadline: float, *, narrow: bool
    ) -> Answers[_T]:
        if not ranks:
            return Answers()
        began = asyncio.get_running_loop().time()
        if not self.roster.is_seed and not ranks <= self.roster.hosts.keys():
            call = self._call_first(self.roster.others, "roster", None, list[Peer], deadline / 3)
            with contextlib.suppress(asyncio.TimeoutError):
                everyone = await asyncio.wait_for(call, deadline / 2)
                self.roster.learn(everyone or ())
        left = round(deadline - (asyncio.get_running_loop().time() - began), 1)
        key = self.key() or ""

        async def send(
            peer: Peer, verb: str, body: object, timeout: float, on_connect: Callable[[], object]
        ) -> RawAnswers:
            return await self.call(peer, verb, body, RawAnswers, timeout, key, on_connect)

        asking = Asking(question, ranks, send, self.silences, narrow=narrow)
        return await asking.run(self.roster.others, self._caller, left)


def _abandon(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        if not task.cancel() and not task.cancelled():
            task.exception()  # or asyncio would log it
