"""Listing the agent in directories that Prometheus's file discovery reads.

The target is the agent, not a job, and has no labels that outlast relabelling. So however many
jobs or files name it, Prometheus scrapes it once.

An agent that is frozen or killed with its job cannot answer a scrape to say so. It leaves a note
instead: a second file, whose target gives no series but an ``up`` with the run and the event.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import random
import re
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent import logs
from rankwatch.agent.metrics.scrapers import Scrapers
from rankwatch.agent.transport import addresses
from rankwatch.agent.workers.launcher import Launcher
from rankwatch.agent.workers.worker import Worker
from rankwatch.catalogue import EVENT_LABEL, Event
from rankwatch.options import Address
from rankwatch.records.journal import Settings

_RENEW_EVERY = 15.0
_ABANDONED_AFTER = 3600.0
_SWEEP_EVERY = 600.0
# A thousand agents that each looked at every file would flood the file server.
_MAX_SWEPT = 32
_REMOVAL_TAKES = 2.0
_NO_METRICS = "/-/healthy"
_OURS = re.compile(r"\.?rankwatch-.*-\d+-[0-9a-f]{12}\.json(\.\w+\.draft)?")

Notes = Mapping[str, Event | None]
"""For each of the agent's runs."""


class Targets:
    """The listings that jobs ask for. This runs on the event loop, so it touches no file."""

    def __init__(
        self, listen: Address, defaults: Settings, scrapers: Scrapers, clock: Callable[[], float]
    ) -> None:
        self.listings: dict[str, Listing] = {}
        self._listen = listen
        self._own = defaults.targets_dir
        self._tls = defaults.tls_cert_file is not None
        self._scrapers = scrapers
        self._clock = clock

    def update(
        self, launchers: Collection[Launcher], workers: Collection[Worker], notes: Notes
    ) -> None:
        jobs = [launcher.settings for launcher in launchers if launcher.is_running]
        jobs += [worker.info.settings for worker in workers]
        named = {self._own, *(settings.targets_dir for settings in jobs)}
        for directory, listing in list(self.listings.items()):
            listing.set_notes(notes)
            listing.is_named = directory in named
            # A listing stays while any job runs here: its Prometheus has seen those jobs too,
            # and would take them for lost.
            if not listing.is_named and not jobs:
                listing.withdraw()
            if listing.is_over:
                del self.listings[directory]
        for directory in filter(None, named - self.listings.keys()):
            listing = Listing(Path(directory), self._listen, self._clock(), self._tls)
            self.listings[directory] = listing
        usable = (each.began for each in self.listings.values() if not each.problem)
        self._scrapers.invited_at = max(usable, default=None)

    @property
    def is_withdrawing(self) -> bool:
        return any(listing.is_withdrawing for listing in self.listings.values())

    async def close(self) -> None:
        for listing in self.listings.values():
            listing.withdraw()
        while self.is_withdrawing:  # noqa: ASYNC110 - threads, which may never end
            await asyncio.sleep(0.01)


class Listing:
    """One file, kept by a thread of its own, which a hung file system may hold for good."""

    def __init__(self, directory: Path, listen: Address, began: float, tls: bool = False) -> None:
        self.directory = directory
        self.began = began
        self.is_named = True
        self.address: Address | None = None
        """What the file says, once it is written."""
        self.problem: str | None = None
        self._listen = listen
        self._labels = {"__scheme__": "https"} if tls else {}
        self._notes: Notes = {}
        self._withdrawn, self._changed = threading.Event(), threading.Event()
        self._withdrawn_at = 0.0
        self._thread = threading.Thread(target=self._keep, name="targets", daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    @property
    def is_withdrawing(self) -> bool:
        is_recent = time.monotonic() - self._withdrawn_at < _REMOVAL_TAKES
        return self._withdrawn.is_set() and is_recent and not self.is_over

    def withdraw(self) -> None:
        if not self._withdrawn.is_set():
            self._withdrawn_at = time.monotonic()
            self._withdrawn.set()
            self._changed.set()

    def set_notes(self, notes: Notes) -> None:
        if notes != self._notes:
            self._notes = notes
            self._changed.set()

    def _keep(self) -> None:
        address, hostname = addresses.reachable(self._listen), socket.gethostname()
        path = self.directory / file_name(hostname, address, self.directory)
        labels = {"__meta_rankwatch_hostname": hostname, **self._labels}
        noted: dict[str, Event | None] = {}

        def write(file: Path, **more: str) -> None:
            group = {"targets": [str(address)], "labels": labels | more}
            runtime.write_atomically(file, f"{json.dumps([group])}\n".encode(), 0o644)

        def keep_notes() -> None:
            """A run's first turn also removes the note of its attempt before a requeue."""
            nonlocal noted
            notes = self._notes
            for run in {*noted, *notes}:
                file = self.directory / file_name(hostname, address, self.directory, run)
                if not (event := notes.get(run)):
                    if noted.get(run, True):
                        file.unlink(missing_ok=True)
                elif noted.get(run) is not event or not _renew(file):
                    write(file, run=run, __metrics_path__=_NO_METRICS, **{EVENT_LABEL: event.value})
            noted = dict(notes)

        next_sweep = 0.0
        while not self._withdrawn.is_set():
            try:
                if not (self.address and _renew(path)):
                    if self.address and not self.is_named:
                        return  # its job is over, and someone has cleared up
                    runtime.make_public_directory(path.parent)
                    write(path)
                    logs.info(f"listed as {address} in {path}")
                self.address, self.problem = address, None
                keep_notes()
            except OSError as error:
                self.problem = runtime.unusable_targets_dir(self.directory, error.strerror)
                logs.warn_once(self.problem)
            if not self.problem and time.monotonic() >= next_sweep:
                next_sweep = time.monotonic() + _SWEEP_EVERY
                _sweep(path)
            self._changed.wait(_RENEW_EVERY)
            self._changed.clear()
        with contextlib.suppress(OSError):
            path.unlink()
        with contextlib.suppress(OSError):
            keep_notes()  # those of runs that are still here outlast the agent


def file_name(hostname: str, address: Address, directory: Path, *run: str) -> str:
    """The same after a restart, so that an agent takes over the file of the one before it.

    It depends on the address because hosts may share a name, on the user because in a sticky
    directory nobody can replace another's file, and on the path because two paths to one directory
    are withdrawn separately.
    """
    key = repr((hostname, str(address), os.getuid(), str(directory), *run)).encode()
    readable = re.sub(r"[^A-Za-z0-9.-]", "_", hostname)
    return f"rankwatch-{readable}-{address.port}-{hashlib.sha256(key).hexdigest()[:12]}.json"


def _renew(path: Path) -> bool:
    try:
        os.utime(path)
    except OSError:
        return False
    return True


def _sweep(own: Path) -> None:
    """Remove what killed agents left. Ages go by our own file, so by the file server's clock."""
    with contextlib.suppress(OSError):
        now = own.stat().st_mtime
        others = [path for path in own.parent.iterdir() if _OURS.fullmatch(path.name)]
        for path in random.sample(others, min(len(others), _MAX_SWEPT)):
            with contextlib.suppress(OSError):
                if now - path.lstat().st_mtime > _ABANDONED_AFTER:
                    path.unlink()
