"""The routes that anyone may use. Only a client with access makes them read from the job."""

import asyncio
import select

import msgspec
from aiohttp import web
from prometheus_client.exposition import choose_encoder

from rankwatch.agent.evidence import questions
from rankwatch.agent.host import Host
from rankwatch.agent.metrics.scrapers import Scraper
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.web import access, queries
from rankwatch.agent.web.replies import as_json
from rankwatch.diagnosis.verdict import Verdict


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
        # Where ranks are scraped one by one, the job's own series go with the host's lowest rank.
        runs = [v.info.run for v in views if v.info.rank == min(host.runs[v.info.run])]
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        body = encode(host.exposition(views, runs))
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
        verdict = await self._verdict(request, query)
        return as_json(_narrowed(verdict, query.ranks) if query.ranks else verdict)

    async def _verdict(self, request: web.Request, query: queries.Query) -> Verdict:
        host = self._host
        if ended := host.ended_job(query.run):
            return ended.shown(has_access=access.is_allowed(request, host, ended.run))
        found = queries.select(host, query)
        if access.is_allowed(request, host, found.job.run):
            return (await found.diagnose(questions.FRESH_SNAPSHOT))[0]
        return found.cached_verdict()


def _has_given_up(request: web.Request) -> bool:
    """Whether the client has hung up. After a stall, we read its request before we notice that."""
    sock = request.transport and request.transport.get_extra_info("socket")
    if not sock or sock.fileno() < 0:
        return True
    poller = select.poll()
    poller.register(sock, select.POLLRDHUP)
    return bool(poller.poll(0))


def _narrowed(verdict: Verdict, ranks: frozenset[int]) -> Verdict:
    """The culprits stay, since they are why these ranks wait."""
    return msgspec.structs.replace(
        verdict,
        victims=tuple(rank for rank in verdict.victims if rank in ranks),
        no_data=tuple(rank for rank in verdict.no_data if rank in ranks),
    )
