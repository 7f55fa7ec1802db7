"""The routes that anyone may use. Only a client with access makes them read from the job."""

from __future__ import annotations

import asyncio
import select

import msgspec
from aiohttp import web

from rankwatch.agent.evidence import questions, snapshots
from rankwatch.agent.host import Host
from rankwatch.agent.metrics.encoding import encode
from rankwatch.agent.metrics.exposition import Page
from rankwatch.agent.metrics.scrapers import Scraper
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.web import access, queries
from rankwatch.agent.web.replies import as_json
from rankwatch.diagnosis.verdict import Status, Verdict


class OpenRoutes:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def liveness(self, request: web.Request) -> web.Response:
        return web.Response(text="rankwatch is running\n")

    async def metrics(self, request: web.Request) -> web.Response:
        host, query = self._host, queries.parse(request)
        queries.check_is_here(host, query)
        scraper = Scraper(
            request.remote or "",
            request.headers.get("User-Agent", "")[:200],
            "X-Prometheus-Scrape-Timeout-Seconds" in request.headers,
            query.run,
            query.ranks,
        )
        began = host.clock()
        views = host.views(query.run, query.ranks)
        # Scraped rank by rank, the job's own series go with the host's lowest.
        jobs = {v.run: host.jobs[v.run] for v in views if v.rank == min(host.runs[v.run])}
        body, content_type = encode(Page(views, jobs), request.headers.get("Accept", ""))
        if request.method == "GET" and not _has_given_up(request):
            host.scrapers.record(scraper, began)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def health(self, request: web.Request) -> web.Response:
        host, query = self._host, queries.parse(request)
        queries.check_run(host, query)
        jobs = [found for run, found in sorted(host.jobs.items()) if query.run in (None, run)]
        queries.check_is_in_job(jobs, query)
        parts = await asyncio.gather(*(self._health_of(request, found, query) for found in jobs))
        workers = [worker for found, _ in parts for worker in found]
        healthy = all(worker.healthy for worker in workers)
        errors = {rank: why for _, silent in parts for rank, why in silent.items()}
        body = {"healthy": healthy, "workers": workers, "no_data": sorted(errors), "errors": errors}
        return as_json(body, 200 if healthy else 503)

    async def _health_of(
        self, request: web.Request, found: JobMonitor, query: queries.Query
    ) -> tuple[list[questions.Health], dict[int, str]]:
        job = found.job
        wanted = query.ranks and frozenset(filter(job.has_rank, query.ranks))
        if access.is_allowed(request, self._host, job.run):
            answers = await job.ask(questions.HEALTH, wanted)
            return list(answers.found.values()), answers.errors
        everyone = sorted({*range(job.world_size or 0), *job.workers} if wanted is None else wanted)
        here = [questions.health_of(job.workers[rank]) for rank in everyone if rank in job.workers]
        why = "on another host, which is asked only for a client with access"
        return here, {rank: why for rank in everyone if rank not in job.workers}

    async def diagnosis(self, request: web.Request) -> web.Response:
        query = queries.parse(request)
        found = queries.select(self._host, query)
        if access.is_allowed(request, self._host, found.job.run):
            verdict, _ = await found.diagnose(questions.THOROUGH_SNAPSHOT)
        else:
            verdict = remembered(found)
        if query.ranks:
            verdict = _narrowed(verdict, query.ranks)
        return as_json(verdict)


def remembered(found: JobMonitor) -> Verdict:
    """The last verdict. There is none for as long as this host's ranks give no cause for one."""
    if found.watch.verdict:
        return found.watch.verdict
    if any(snapshots.from_memory(w).blind for w in found.job.workers.values() if not w.has_ended):
        return Verdict(
            status=Status.UNKNOWN, summary="what a rank on this host does cannot be seen"
        )
    calm = Verdict(status=Status.HEALTHY, summary="no rank on this host is waiting for another")
    return found.with_stragglers(calm, found.race.named)


def _has_given_up(request: web.Request) -> bool:
    """After a stall, a request is read before the hang-up that is queued behind it."""
    line = request.transport and request.transport.get_extra_info("socket")
    if not line or line.fileno() < 0:
        return True
    poller = select.poll()
    poller.register(line, select.POLLRDHUP)
    return bool(poller.poll(0))


def _narrowed(verdict: Verdict, ranks: frozenset[int]) -> Verdict:
    """The culprits stay, since they are why these ranks wait."""
    return msgspec.structs.replace(
        verdict,
        victims=tuple(rank for rank in verdict.victims if rank in ranks),
        no_data=tuple(rank for rank in verdict.no_data if rank in ranks),
    )
