"""Sending a worker the reads that are due. The replies go to the caller, which applies them."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable

from rankwatch import plugins
from rankwatch.agent.recorders.base import Recorder
from rankwatch.agent.recorders.recorder_set import RecorderSet
from rankwatch.agent.recorders.requests import Heartbeat, Read, Request
from rankwatch.agent.sources.base import WorkerSource
from rankwatch.agent.sources.poller import OVERDUE, Poller, ReadStatus
from rankwatch.agent.transport.worker_client import WorkerClient
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.agent.workers.view import COLLECTIVES
from rankwatch.records.dump import Dump

# A library that is imported later adds its handlers.
_LIST_HANDLERS_EVERY = 15.0


class Sampler:
    def __init__(
        self,
        client: WorkerClient,
        info: WorkerInfo,
        recorders: RecorderSet,
        clock: Callable[[], float],
    ) -> None:
        kinds = plugins.subclasses(WorkerSource, "rankwatch.agent.sources")
        self.poller = Poller((kind(client, clock) for kind in kinds), clock)
        self._client, self._info, self._recorders, self._clock = client, info, recorders, clock
        self._handlers_listed_at = -math.inf

    async def heartbeat(self, *, closely: bool, known_functions: int) -> Heartbeat:
        """``closely`` has the probe sample its stack more often, for a straggler's score."""
        words = ["status", f"functions:{known_functions}", *["closely"] * closely]
        words += self._recorders.heartbeat_words()
        with self.poller.timing(COLLECTIVES):
            return Heartbeat.parse(*await self._client.probe.ask(" ".join(words)))

    async def check_server(self) -> frozenset[str] | None:
        """Returns torch's handlers whenever they were listed anew."""
        server, torch, handlers = self._client.server, self._info.torch, None
        if torch and self._clock() - self._handlers_listed_at > _LIST_HANDLERS_EVERY:
            handlers = await server.list_handlers(has_server=torch.has_server)
            self._handlers_listed_at = self._clock()
        elif self._client.probe_is_late and "ping" in (server.handlers or ()):
            await server.call("ping")  # an answer tells a held GIL from a frozen process
        return handlers

    async def read_recorders(self) -> AsyncIterator[tuple[Request, Dump]]:
        """Apply each reply before taking the next, since what is due depends on it."""
        recorders, client = self._recorders, self._client
        for recorder in recorders:
            if client.server.handlers is None or (recorder.has_status and not recorders.groups):
                continue
            can_ask = recorder.server_request(Read.STATUS) is not None
            if can_ask and recorders.status_schedule.is_due_by_server(recorder, self._clock()):
                yield await self._read(recorder, Read.STATUS)
            if read := recorder.next_read(self._clock(), probe_is_late=client.probe_is_late):
                entries = 0
                try:
                    yield (reply := await self._read(recorder, read))
                    entries = len(reply[1].entries)
                finally:
                    recorder.budget.charge(read, entries, self._clock())
            elif timed := recorder.timed_request():
                if (wait := recorder.claim_timed_read(time.time())) is not None:
                    await asyncio.sleep(wait)
                    yield timed, await timed.send(client)
            elif recorder.claim_periodic_read(self._clock()) and not client.probe_is_late:
                yield await self._read(recorder, Read.EVERYTHING)

    def statuses(self) -> dict[str, ReadStatus]:
        found, client = self.poller.statuses(), self._client
        if not self._recorders.by_backend:
            found.pop(COLLECTIVES, None)
            if self._info.switched_off:
                found[COLLECTIVES] = ReadStatus(success=False)
            elif self._info.unrecorded:
                found[COLLECTIVES] = ReadStatus(supported=False)
        elif self._recorders.is_unreadable or (
            client.probe.silence() > OVERDUE
            and (client.server.silence() > OVERDUE or self._recorders.needs_gil)
        ):
            found[COLLECTIVES] = ReadStatus(success=False)
        return found

    async def _read(self, recorder: Recorder, read: Read) -> tuple[Request, Dump]:
        request = recorder.server_request(read) or recorder.probe_request()
        with self.poller.timing(COLLECTIVES):
            return request, await request.send(self._client)
