"""Each worker's own series, for the collector in its registry.

A worker sends its journal's name, since only the agent knows for sure what its run is called. The
reply is JSON, which costs the worker far less time under its GIL than the text format. These
requests do not count as scrapes: a registry ends with its worker, so it can never see the ending.
"""

import asyncio
import contextlib
import os
import weakref

import msgspec

from rankwatch import runtime
from rankwatch.agent import logs
from rankwatch.agent.host import Host
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import State

_TIMEOUT = 5.0
# Over two scrapes at an interval of a minute.
_UNSCRAPED_AFTER = 130.0


class RegistrySocket:
    def __init__(self, host: Host, agent_dir: runtime.AgentDir) -> None:
        self._series, self._directory = _Series(host), agent_dir.path
        self._open = contextlib.ExitStack()
        self._is_listening = False

    async def listen(self) -> None:
        """Does nothing while the socket is in its place, from which a cleaner may remove it."""
        if self._is_listening and (self._directory / runtime.SERIES_SOCKET).exists():
            return
        self.close()
        try:
            directory = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
            self._open.callback(os.close, directory)
            path = runtime.socket_path(directory, runtime.SERIES_SOCKET)
            self._open.callback((await asyncio.start_unix_server(self._series.answer, path)).close)
            self._is_listening = True
        except OSError as error:
            why = runtime.unwritable(f"{self._directory} ({error})")
            logs.warn_once(f"collectors get nothing: {why}")

    def close(self) -> None:
        self._is_listening = False
        self._open.close()


class _Series:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._asked: weakref.WeakKeyDictionary[Worker, float] = weakref.WeakKeyDictionary()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        gone = contextlib.suppress(OSError, UnicodeError, asyncio.TimeoutError)
        with contextlib.closing(writer), gone:
            name = (await asyncio.wait_for(reader.readline(), _TIMEOUT)).decode().strip()
            for workers in self._host.runs.values():
                for worker in workers.values():
                    if worker.journal.name == name:
                        writer.write(self._reply(worker))

    def _reply(self, worker: Worker) -> bytes:
        run = worker.info.run
        runs = [run] if self._speaks_for_job(worker) else []
        began = self._host.clock()
        families = [
            (family.name, family.documentation, family.type, [s[:3] for s in family.samples])
            for family in self._host.exposition([worker.view()], runs).collect()
            # The registry has its own process's figures. The count of live workers is left out
            # because it would vanish with the worker, which the rules take for a lost agent.
            if not family.name.startswith("process_") and not family.name.endswith("_live_workers")
        ]
        if runs:
            self._host.scrapers.record_delivery(began)
        return msgspec.json.encode({"run": run, "families": families})

    def _speaks_for_job(self, worker: Worker) -> bool:
        """Whether it is the lowest rank here that can still be scraped, which rank 0 may not be."""
        now = self._asked[worker] = self._host.clock()
        return not any(
            now - self._asked.setdefault(other, now) < _UNSCRAPED_AFTER
            and not other.has_ended
            and other.view().condition.state not in (State.GIL, State.FROZEN)
            for rank, other in self._host.runs[worker.info.run].items()
            if rank < worker.info.rank
        )
