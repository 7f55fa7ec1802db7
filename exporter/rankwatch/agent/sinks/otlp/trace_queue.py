"""The bounded queue of incident traces that the collector has not accepted yet."""

import asyncio
import contextlib
from collections.abc import Callable

from rankwatch.agent.sinks.otlp.incident_trace import IncidentTrace
from rankwatch.agent.sinks.otlp.sender import Sender
from rankwatch.records.incident import ROUTINE

MAX_TRACES = 32
MAX_WAITERS = 25_000
_BATCH_SIZE = 500
_FIRST_RETRY_DELAY = 1.0
_MAX_RETRY_DELAY = 60.0


class TraceQueue:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.last_empty_at = 0.0
        self._clock = clock
        self._traces: dict[IncidentTrace, int] = {}
        """The traces, oldest first, each with the number of its waiters that have been sent."""
        self._wakeup = asyncio.Event()

    def __len__(self) -> int:
        return len(self._traces)

    def add(self, trace: IncidentTrace) -> int:
        """Returns how many were dropped, routine ones first. A single trace stays at any size."""
        traces = self._traces
        if not traces:
            self.last_empty_at = self._clock()
        traces[trace] = 0
        count = len(traces)
        while len(traces) > MAX_TRACES or (
            len(traces) > 1 and sum(len(queued.waiters) for queued in traces) > MAX_WAITERS
        ):
            del traces[min(traces, key=lambda queued: queued.trigger not in ROUTINE)]
        self.retry_now()
        return count - len(traces)

    def retry_now(self) -> None:
        self._wakeup.set()

    async def keep_sending(self, sender: Sender) -> None:
        await sender.open()
        delay = _FIRST_RETRY_DELAY
        while not sender.is_closed:
            self._wakeup.clear()
            if not self._traces:
                await self._wakeup.wait()
            elif await self._send_batch(sender):
                delay = _FIRST_RETRY_DELAY
            else:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._wakeup.wait(), delay)
                delay = min(2 * delay, _MAX_RETRY_DELAY)
        self._traces.clear()

    async def _send_batch(self, sender: Sender) -> bool:
        """Returns False to be retried. The newest trace goes first, as its job may soon leave."""
        trace, start = next(reversed(self._traces.items()))
        stop = start + _BATCH_SIZE
        failure = await sender.send(lambda exporter: exporter.send_spans(trace, start, stop))
        if failure and not failure.is_final:
            return False
        if (failure and not failure.is_partial) or stop >= len(trace.waiters):
            self._traces.pop(trace, None)
        elif trace in self._traces:
            self._traces[trace] = stop
        return True
