"""Closing the page of a failed attempt, once the job has started again and is seen to train.

A requeue brings new agents, and only an agent that knows a page can close it. So the page is kept
with its incident. The disk may be remote, so it is used in threads.
"""

import contextlib
import os
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.monitor.pages import Page, Pages
from rankwatch.agent.scheduling import on_disk
from rankwatch.catalogue import PAGE_LIMIT
from rankwatch.incidents import folder
from rankwatch.records.incident import slug

_FILE = ".page"
# An attempt that fails sooner is part of a crash loop, which is one page.
_RECOVERED_AFTER = 120.0
# The agents of a failed job serve its page for a while, and it lasts for its limit after that.
_REMEMBERED_FOR = 6 * PAGE_LIMIT
_MAX_GAP = 2.0


class _Kept(msgspec.Struct, frozen=True):
    run: str
    at: float
    page: Page


class PastPages:
    def __init__(self, job: JobClient, pages: Pages) -> None:
        self._job, self._pages = job, pages
        self._kept: Page | None = None
        self._stepped_at, self._trained_for, self._has_looked = job.clock(), 0.0, False

    async def step(self) -> None:
        now, workers = self._job.clock(), self._job.workers.values()
        passed, self._stepped_at = min(now - self._stepped_at, _MAX_GAP), now
        if page := self._pages.current:
            await self._keep(replace(page, summary="", advice="", delay=0.0))
        elif self._has_looked or any(worker.has_ended for worker in workers):
            self._trained_for = 0.0
        elif self._job.roster.is_seed and any(worker.is_progressing for worker in workers):
            self._trained_for += passed
            if self._trained_for >= _RECOVERED_AFTER:
                await self._close_earlier()

    async def _keep(self, page: Page) -> None:
        if page.has_failure and page.incident and self._pages.has_led and page != self._kept:
            self._kept, incident = page, self._job.incident_dir / Path(page.incident).name
            data = msgspec.json.encode(_Kept(self._job.run, time.time(), page))
            with contextlib.suppress(OSError):  # another host's incident may not be on this one
                await on_disk(folder.write, incident, _FILE, data)

    async def _close_earlier(self) -> None:
        """A page from after this host's ranks began is about them, and its own agents close it."""
        self._has_looked, job = True, self._job
        age = time.monotonic() - min(worker.info.hello.at for worker in job.workers.values())
        began = time.time() - age
        with contextlib.suppress(OSError):
            for kept in await on_disk(_read, job.incident_dir, job.run):
                if time.time() - _REMEMBERED_FOR < kept.at < began:
                    self._pages.close_earlier(kept.page)


def _read(incident_dir: Path, run: str) -> list[_Kept]:
    """Users may share the directory, and name their runs alike."""
    found = []
    for path in incident_dir.glob(f"*-{slug(run)}-*"):
        with contextlib.suppress(OSError), folder.Folder(path) as opened:
            if opened.owner() == os.getuid():
                found.append(opened.read(_FILE, _Kept))
    return [kept for kept in found if kept and kept.run == run]
