"""torch's wait counters."""

import re
from collections.abc import Callable, Iterator

from rankwatch import catalogue
from rankwatch.agent.sources.base import WorkerSource
from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.cardinality import CardinalityLimiter
from rankwatch.records.replies import WaitCounter, read_wait_counters

# Each request to torch's server costs the worker about as much as a heartbeat does.
_INTERVAL, _INTERVAL_WHILE_TRAINING = 2.0, 8.0
# torch never forgets a counter and reads them all each time, so more are read less often.
_USUAL_COUNT = 200
_MIN_EXPORTED, _MAX_EXPORTED = 8, 20
_SERIES_EACH = 4
_STORE = re.compile("TCPStore__wait$")
_COMPILING = re.compile(r"compile(?!d)")


class WaitCounters(WorkerSource):
    name = "wait_counters"
    handler = "wait_counter_values"
    interval = _INTERVAL

    def __init__(self, worker: WorkerClient, clock: Callable[[], float]) -> None:
        super().__init__(worker, clock)
        self.counters: dict[str, WaitCounter] = {}
        """Those that changed most recently come last."""
        self._limiter = CardinalityLimiter(clock())
        self._exported: list[str] = []
        self._is_training = False

    def note_quiet(self, seconds: float) -> None:
        self._is_training = seconds < _INTERVAL and not self.pause()

    def is_due(self, since_read: float) -> bool:
        return since_read >= max(self.interval, _INTERVAL_WHILE_TRAINING * self._is_training)

    async def read(self) -> None:
        found = read_wait_counters(await self.worker.server.call(self.handler))
        changed = {name: now for name, now in found.items() if self.counters.get(name) != now}
        unchanged = {name: old for name, old in self.counters.items() if name not in changed}
        counters = self.counters = unchanged | changed
        self.interval = _INTERVAL * max(len(counters) / _USUAL_COUNT, 1)
        # Where not all fit, the active counters come first, and then those that changed last.
        ranked = sorted(counters, key=lambda name: bool(counters[name].active_count))[::-1]
        self._exported = self._limiter.admit(ranked, _MAX_EXPORTED, self.clock())

    def extra_samples(self, room: int) -> Iterator[catalogue.Sample]:
        names = self._exported[: max((room - 1) // _SERIES_EACH, _MIN_EXPORTED)]
        if dropped := len(self.counters) - len(names):
            yield catalogue.COLLECTOR_DROPPED, (self.name,), dropped
        for name in names:
            counter = self.counters[name]
            yield catalogue.WAIT_ACTIVE, (name,), counter.active_count
            yield catalogue.WAIT_CALLS, (name,), counter.total_calls
            yield catalogue.WAIT_SECONDS, (name,), counter.total_time_us / 1e6
            yield catalogue.WAIT_MAX, (name,), counter.max_time_us / 1e6

    def store_calls(self) -> int | None:
        """While a thread waits for the store, how many such waits have begun."""
        counter = next((c for name, c in self.counters.items() if _STORE.search(name)), None)
        return counter.total_calls if counter and counter.active_count else None

    def pause(self) -> str | None:
        active = (name for name, counter in self.counters.items() if counter.active_count)
        return "compile" if any(map(_COMPILING.search, active)) else None
