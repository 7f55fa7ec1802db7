"""The status page at ``/``, for the person who clicked the link in an alert.

Opening it reads the workers once. After that its script fetches ``/live``, which is the part of
the page that comes from memory.
"""

from __future__ import annotations

import asyncio
import base64
import functools
import gzip
import hashlib
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlencode

from aiohttp import web

from rankwatch import webui
from rankwatch.agent.host import Host
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.web import access, incidents, live_status, page_evidence, queries, rank_grid
from rankwatch.agent.web.live_status import JobWatch, LiveStatus
from rankwatch.agent.web.page_evidence import Evidence
from rankwatch.agent.web.replies import PIECE
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.incidents.reader import Shown
from rankwatch.ranks import to_ranges

_MAX_INCIDENTS = 20
_MAX_LISTINGS, _LISTING_TIMEOUT = 4, 3.0


@dataclass
class Content:
    run: str | None = None
    runs: list[str] = field(default_factory=list)
    status: LiveStatus | None = None
    ended: Verdict | None = None
    """The last verdict of the run, if it has left this host."""
    ended_runs: Sequence[str] = ()
    rank: int | None = None
    """The one whose evidence is shown."""
    has_access: bool = False
    has_token: bool = False
    evidence: Evidence | None = None
    sources: Sequence[str] = ()
    incidents: Shown | None = None
    """None if they were not asked for, or if their directory has not answered."""

    def link(self, path: str = "", **query: object) -> str:
        """Relative, so that the page also works behind a proxy's prefix."""
        given = {k: v for k, v in {"run": self.run, **query}.items() if v is not None}
        return f"./{path}?{urlencode(given)}".removesuffix("?")

    @property
    def refresh_seconds(self) -> int:
        return 2 + min((self.status.size if self.status else 0) // 2500, 8)

    @property
    def finding(self) -> str:
        """When this changes, the evidence that was read before is out of date."""
        if self.status is None:
            return ""
        named = self.status.verdict.culprits or self.status.verdict.suspects
        return f"{self.status.verdict.status.value} {to_ranges(found.rank for found in named)}"

    @property
    def profiled(self) -> str:
        """The stragglers, and a few others to compare them with."""
        if self.rank is not None or self.status is None:
            return str(self.rank)
        slow = [found.rank for found in self.status.verdict.stragglers[:2]]
        return to_ranges(list(dict.fromkeys([*slow, *range(min(self.status.size, 4))]))[:4])


class StatusPage:
    def __init__(self, host: Host, saved: incidents.IncidentRoutes) -> None:
        self._host, self._saved = host, saved
        self._watches = weakref.WeakKeyDictionary[JobMonitor, JobWatch]()
        self._listings: set[asyncio.Task[Shown]] = set()

    async def show(self, request: web.Request) -> web.Response:
        content, monitor = self._begin(request)
        if "login" in request.query:
            access.require(request, self._host, content.run)
        await self._list_incidents(request, content)
        if monitor and content.has_access:
            if content.rank is None:
                content.evidence, diagnosis = await page_evidence.of_job(monitor)
                content.status = self._watch(monitor).after_read(monitor, *diagnosis)
            elif monitor.job.has_rank(content.rank):
                content.evidence = await page_evidence.of_rank(monitor, content.rank)
        content.status = content.status or await self._status(content, monitor)
        page = await asyncio.to_thread(render, content)
        return web.Response(text=page, content_type="text/html", headers=_headers())

    async def live(self, request: web.Request) -> web.Response:
        content, monitor = self._begin(request)
        if "incidents" in request.query:
            await self._list_incidents(request, content)
        content.status = await self._status(content, monitor)
        body, headers = (await asyncio.to_thread(render, content, "live.html")).encode(), _headers()
        if len(body) > PIECE and "gzip" in request.headers.get("Accept-Encoding", ""):
            body = await asyncio.to_thread(gzip.compress, body, 3)
            headers["Content-Encoding"] = "gzip"
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=headers)

    def _begin(self, request: web.Request) -> tuple[Content, JobMonitor | None]:
        host = self._host
        query = queries.parse(request, more=("rank", "login"), is_page=True)
        runs = queries.intended_runs(host, query.run)
        monitor = host.jobs[runs[0]] if len(runs) == 1 else None
        ended = host.ended_job(query.run)
        run = ended.run if ended else query.run
        has_access = access.is_allowed(request, host, run)
        return Content(
            run=runs[0] if monitor else run,
            ended=ended.shown(has_access=has_access) if ended else None,
            ended_runs=list(reversed(host.ended.jobs)),
            runs=sorted(host.runs),
            rank=min(query.ranks) if query.ranks else None,
            has_access=has_access,
            has_token=access.has_token(host, run),
            sources=monitor.job.user_sources if monitor else (),
        ), monitor

    async def _list_incidents(self, request: web.Request, content: Content) -> None:
        """Their file system may be what hangs, so few threads are spent on waiting for it."""
        if content.has_access and len(self._listings) < _MAX_LISTINGS:
            listing = asyncio.create_task(self._saved.newest(request, content.run, _MAX_INCIDENTS))
            self._listings.add(listing)
            listing.add_done_callback(self._listings.discard)
            await asyncio.wait([listing], timeout=_LISTING_TIMEOUT)
            content.incidents = listing.result() if listing.done() else None

    async def _status(self, content: Content, monitor: JobMonitor | None) -> LiveStatus | None:
        if monitor and content.has_access:
            return await self._watch(monitor).refreshed(monitor)
        return live_status.from_memory(monitor) if monitor else None

    def _watch(self, monitor: JobMonitor) -> JobWatch:
        if monitor not in self._watches or not self._watches[monitor].is_of(monitor.job):
            self._watches[monitor] = JobWatch(monitor.job)
        return self._watches[monitor]


def render(content: Content, template: str = "status.html") -> str:
    return webui.render(
        template,
        __package__,
        content=content,
        link=content.link,
        status=content.status,
        grid=content.status and rank_grid.of(content.status),
        now=time.strftime("%H:%M:%S UTC", time.gmtime(time.time())),
        script=_script(),
    )


@functools.cache
def _script() -> str:
    return (Path(__file__).parent / "templates/status.js").read_text(encoding="utf-8")


def _headers() -> dict[str, str]:
    """The browser runs our script and no other, whatever a job has named its groups."""
    digest = base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()
    policy = f"; script-src 'sha256-{digest}'; connect-src 'self'"
    name = "Content-Security-Policy"
    return {**webui.HEADERS, name: webui.HEADERS[name] + policy}
