"""Who scrapes this agent, so that an ended job's last state can be held until they have seen it."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from rankwatch.agent.monitor.readers import LONGEST_INTERVAL

_FORGET_AFTER = 300.0
_MAX_SCRAPERS = 256
_OVERDUE_AFTER = 1.5  # intervals
_READS_KEPT = 5


@dataclass(frozen=True)
class Scraper:
    address: str
    agent: str
    is_periodic: bool
    """A monitoring system, which will come again, rather than a person with curl."""
    run: str | None = None
    ranks: frozenset[int] | None = None


class Scrapers:
    def __init__(self) -> None:
        self._times: dict[Scraper, deque[float]] = {}
        self._deliveries: deque[float] = deque(maxlen=2)
        self.invited_at: float | None = None
        """When the agent last listed itself for discovery, if it is listed."""

    def record(self, scraper: Scraper, now: float) -> None:
        times = self._times.pop(scraper, None) or deque(maxlen=_READS_KEPT)
        times.append(now)
        self._times[scraper] = times
        if len(self._times) > _MAX_SCRAPERS:
            del self._times[next(iter(self._times))]

    def record_delivery(self, collected_at: float) -> None:
        """The metrics have reached a monitoring system another way, for which no job is held."""
        self._deliveries.append(collected_at)

    @property
    def last_read(self) -> float:
        return max((seen[-1] for seen in self._reads()), default=-math.inf)

    @property
    def interval(self) -> float:
        latest = max(self._reads(), key=lambda seen: seen[-1], default=None)
        return _interval(latest) if latest else LONGEST_INTERVAL

    def are_overdue(self, now: float) -> bool:
        late = [now - seen[-1] > _OVERDUE_AFTER * _interval(seen) + 1 for seen in self._reads()]
        return bool(late) and all(late)

    def _reads(self) -> list[deque[float]]:
        periodic = (seen for scraper, seen in self._times.items() if scraper.is_periodic)
        return [seen for seen in (*periodic, self._deliveries) if seen]

    def is_monitored(self, now: float) -> bool:
        recent = (s for s, seen in self._times.items() if now - seen[-1] < _FORGET_AFTER)
        return any(scraper.is_periodic for scraper in recent)

    def is_awaited(self, now: float) -> bool:
        """Whether a Prometheus that has yet to come can be expected to find the agent."""
        is_fresh = self.invited_at is not None and now - self.invited_at < _FORGET_AFTER
        return is_fresh and not self.is_monitored(now)

    def have_seen(
        self, run: str, rank: int, *, since: float, times: int, now: float, periodic_only: bool
    ) -> bool:
        """Whether those who follow a worker have scraped it often enough since a moment.

        Each Prometheus of a pair must see an ending, or it takes the agent for lost. Where there
        is none, any client's scrapes count.
        """
        following = {
            scraper: [at for at in seen if at >= since]
            for scraper, seen in self._times.items()
            if scraper.run in (None, run)
            and (scraper.ranks is None or rank in scraper.ranks)
            and now - seen[-1] < _FORGET_AFTER
        }
        periodic = [seen for scraper, seen in following.items() if scraper.is_periodic]
        if periodic or periodic_only or not following:
            return all(len(seen) >= times for seen in periodic)
        return sum(map(len, following.values())) >= times


def _interval(seen: deque[float]) -> float:
    """The longest gap, since the replicas behind a proxy look like one uneven scraper."""
    gaps = (later - earlier for earlier, later in pairwise(seen))
    return min(max(gaps, default=0.0), LONGEST_INTERVAL) or LONGEST_INTERVAL
