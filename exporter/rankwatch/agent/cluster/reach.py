"""Which of a job's agents get no answer when they connect to another."""

from collections.abc import Callable, Iterable

from rankwatch.agent.cluster.roster import Peer, Roster
from rankwatch.diagnosis.network import Pair, Reach

# One lost packet holds a connection up for a second, so a single silence proves nothing.
_LASTS_FOR = 3.0
_FORGOTTEN_AFTER = 20.0


class Silences:
    def __init__(self, roster: Roster, clock: Callable[[], float]) -> None:
        self._roster, self._clock = roster, clock
        self._seen: dict[Pair, tuple[float, float]] = {}
        """When each was first and last seen."""
        self._has_answered: set[str] = set()

    def note_answer(self, peer: Peer) -> None:
        self._has_answered.add(peer.hostname)
        for pair in [pair for pair in self._seen if pair[1] == peer.hostname]:
            del self._seen[pair]

    def note_silence(self, peer: Peer, witness: Peer, *, is_silent_there: bool) -> None:
        """``witness`` has answered us, which shows that no firewall keeps all the agents apart."""
        if peer.hostname not in self._has_answered:
            return  # its own firewall may always have kept the agents out
        own = (one for one in self._roster.everyone if one.id == self._roster.own_id)
        now = self._clock()
        for source in [*own, *[witness] * is_silent_there]:
            pair = source.hostname, peer.hostname
            self._seen[pair] = self._recent().get(pair, (now, now))[0], now

    def reach(self) -> Reach:
        lasting = {p for p, (first, last) in self._recent().items() if last - first >= _LASTS_FOR}
        return Reach(dict(self._addresses()), {pair for pair in lasting if pair[0] != pair[1]})

    def _recent(self) -> dict[Pair, tuple[float, float]]:
        since = self._clock() - _FORGOTTEN_AFTER
        return {pair: times for pair, times in self._seen.items() if times[1] > since}

    def _addresses(self) -> Iterable[tuple[str, str]]:
        return ((self._roster.address(peer).host, peer.hostname) for peer in self._roster.others)
