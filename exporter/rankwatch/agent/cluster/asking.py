"""Putting one question to the job's other agents, and going round a link that is cut."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import msgspec

from rankwatch.agent.cluster.caller import Caller
from rankwatch.agent.cluster.reach import Silences
from rankwatch.agent.cluster.roster import Peer
from rankwatch.agent.evidence.gather import Answers, Question
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.ranks import from_spans, to_ranges

_T = TypeVar("_T")

DEADLINE = 2.7
# A peer gets this much less time, so that its partial answer arrives before the asker gives up.
TRANSIT_TIME = 0.4
_CONNECTS_WITHIN, _MAX_RELAYED = 0.7, 4
# Calls are made one after another, so a large job gets longer.
_TIME_PER_HOST = {"http": 0.002, "https": 0.008}


class Ask(msgspec.Struct, frozen=True):
    question: str
    ranks: str | None = None
    deadline: float = DEADLINE


class Relay(msgspec.Struct, frozen=True):
    """Asks an agent to pass a question on to another, which the asker cannot connect to."""

    peer: str
    ask: Ask


class RawAnswers(msgspec.Struct):
    found: dict[int, msgspec.Raw]
    errors: dict[int, str]
    is_silent: bool = False
    """In the reply to a ``Relay``: whether that agent got no answer to its connection either."""


Send = Callable[[Peer, str, object, float, Callable[[], object]], Awaitable[RawAnswers]]
"""It takes the peer, the verb, the body, the timeout, and what to call once the host answers."""


class Asking(Generic[_T]):
    """With ``narrow``, a peer is asked only about those of its ranks that are in ``ranks``."""

    def __init__(
        self,
        question: Question[_T],
        ranks: set[int],
        send: Send,
        silences: Silences,
        *,
        narrow: bool,
    ) -> None:
        self._question, self._ranks, self._narrow = question, ranks, narrow
        self._send, self._silences = send, silences
        self._answers: Answers[_T] = Answers()
        self._unanswered: dict[str, tuple[Peer, set[int]]] = {}
        self._connected: dict[str, Peer] = {}
        self._over, self._has_tried_detours = asyncio.Event(), asyncio.Event()

    async def run(self, peers: list[Peer], caller: Caller, left: float) -> Answers[_T]:
        shares = ((peer, self._ranks.intersection(from_spans(peer.spans))) for peer in peers)
        asked = [share for share in shares if share[1]]
        self._unanswered = {peer.id: (peer, own) for peer, own in asked}
        if asked:
            limit = left + TRANSIT_TIME + len(asked) * _TIME_PER_HOST[caller.scheme]
            calls = [functools.partial(self._ask, *share, left) for share in asked]
            await caller.fan_out([functools.partial(self._detour, left), *calls], self._over, limit)
        for peer, own in self._unanswered.values():
            self._fail(own, f"the agent on {peer.hostname} was not reached in time")
        return self._answers

    async def _ask(self, peer: Peer, own: set[int], limit: float) -> None:
        def on_connect() -> None:
            self._connected[peer.id] = peer
            self._silences.note_answer(peer)

        try:
            self._take(await self._send(peer, "ask", self._about(own, limit), limit, on_connect))
        except (Unavailable, msgspec.MsgspecError) as error:
            self._fail(own, str(error))
            if peer.id not in self._connected:
                await self._has_tried_detours.wait()
        del self._unanswered[peer.id]
        if not self._unanswered:
            self._over.set()

    async def _detour(self, left: float) -> None:
        """Ask those that have not taken the connection through one that has."""
        await asyncio.sleep(_CONNECTS_WITHIN)
        silent = [share for id_, share in self._unanswered.items() if id_ not in self._connected]
        if self._connected and len(silent) <= _MAX_RELAYED:
            witness, limit = next(iter(self._connected.values())), left - _CONNECTS_WITHIN
            await asyncio.gather(*(self._ask_through(witness, *share, limit) for share in silent))
        self._has_tried_detours.set()

    async def _ask_through(self, witness: Peer, peer: Peer, own: set[int], limit: float) -> None:
        with contextlib.suppress(Unavailable, msgspec.MsgspecError):
            relay = Relay(peer.id, self._about(own, limit))
            raw = await self._send(witness, "relay", relay, limit, bool)
            if peer.id not in self._connected:
                self._silences.note_silence(peer, witness, is_silent_there=raw.is_silent)
            self._take(raw)

    def _about(self, own: set[int], limit: float) -> Ask:
        ranks = to_ranges(own) if self._narrow else None
        return Ask(self._question.name, ranks, limit - TRANSIT_TIME)

    def _take(self, raw: RawAnswers) -> None:
        decode, answers = self._question.decode, self._answers
        answers.found |= {n: decode(found) for n, found in raw.found.items() if n in self._ranks}
        answers.errors |= raw.errors
        # Stop once all ranks have answered: an elastic job may have dropped a listed host.
        if len(answers.found) == len(self._ranks):
            self._over.set()

    def _fail(self, ranks: set[int], why: str) -> None:
        self._answers.errors |= {n: why for n in ranks if n not in self._answers.errors}
