"""The agent's HTTP interface."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

from rankwatch.agent import access, queries, stacks, traces
from rankwatch.agent.channels import Unavailable
from rankwatch.agent.exposition import Page
from rankwatch.agent.gather import Answers, Question
from rankwatch.agent.host import Host
from rankwatch.agent.sampler import WAIT_COUNTERS
from rankwatch.agent.scrapers import Scraper
from rankwatch.agent.worker import Worker
from rankwatch.records.replies import WaitCounter
from rankwatch.records.trace import to_tar

_T = TypeVar("_T")

_JOB_DEADLINE = 2.8
_RANK_DEADLINE = 10.0
_ROUTES = "/metrics /health /trace /stacks /wait-counters /-/healthy"


def make_app(host: Host) -> web.Application:
    routes = _Routes(host)
    app = web.Application(middlewares=[_explain_refusals])
    app.router.add_get("/", routes.overview)
    app.router.add_get("/-/healthy", routes.liveness)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/trace", routes.trace)
    app.router.add_get("/stacks", routes.stacks)
    app.router.add_get("/wait-counters", routes.wait_counters)
    return app


@dataclass(frozen=True)
class _Reply(Generic[_T]):
    run: str
    query: queries.Query
    answers: Answers[_T]
    no_data: list[int]

    def as_json(self, ranks: Mapping[int, object]) -> web.Response:
        errors = self.answers.errors
        return _json({"run": self.run, "ranks": ranks, "no_data": self.no_data, "errors": errors})


class _Routes:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._traces = Question(traces.take)
        self._stacks = Question(stacks.take, works_when_frozen=True)
        self._wait_counters = Question(_fresh_wait_counters)

    # Open to anyone, and answered from memory.

    async def liveness(self, request: web.Request) -> web.Response:
        return web.Response(text="rankwatch is running\n")

    async def overview(self, request: web.Request) -> web.Response:
        lines = [
            f"run {view.run}  rank {view.rank}  {view.condition.state.value}  "
            f"{view.condition.detail}".rstrip()
            for view in self._host.views()
        ]
        body = "\n".join(lines) or "No worker has reported to this agent yet."
        return web.Response(text=f"{body}\n\nRoutes: {_ROUTES}\n")

    async def metrics(self, request: web.Request) -> web.Response:
        query = queries.parse(request)
        queries.check_exists(self._host, query)
        scraper = Scraper(
            request.remote or "",
            request.headers.get("User-Agent", "")[:200],
            "X-Prometheus-Scrape-Timeout-Seconds" in request.headers,
            query.run,
            query.rank,
        )
        if request.method == "GET":
            self._host.scrapers.record(scraper, self._host.clock())
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        body = encode(Page(self._host.views(query.run, query.rank)))
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def health(self, request: web.Request) -> web.Response:
        query = queries.parse(request)
        queries.check_exists(self._host, query)
        views = self._host.views(query.run, query.rank)
        workers = [
            {
                "run": view.run,
                "rank": view.rank,
                "host": view.host,
                "state": view.condition.state,
                "healthy": view.condition.is_healthy,
                "reason": view.condition.reason,
                "detail": view.condition.detail or None,
            }
            for view in views
        ]
        healthy = all(view.condition.is_healthy for view in views)
        return _json({"healthy": healthy, "workers": workers}, 200 if healthy else 503)

    # These read from workers.

    async def trace(self, request: web.Request) -> web.Response:
        reply = await self._ask(request, self._traces, ["json", "pickle", "tar"])
        found, rank = reply.answers.found, reply.query.rank
        if reply.query.format == "tar":
            return _download(await asyncio.to_thread(to_tar, found), "trace.tar", reply.no_data)
        if rank is None:
            encoded = {n: await asyncio.to_thread(trace.to_json) for n, trace in found.items()}
            return reply.as_json({n: msgspec.Raw(data) for n, data in encoded.items()})
        if reply.query.format == "pickle":
            return _download(await asyncio.to_thread(found[rank].to_pickle), f"rank_{rank}", [])
        return _json(msgspec.Raw(await asyncio.to_thread(found[rank].to_json)))

    async def stacks(self, request: web.Request) -> web.Response:
        reply = await self._ask(request, self._stacks, ["text", "json"])
        found, errors = reply.answers.found, reply.answers.errors
        if reply.query.format == "json":
            return reply.as_json(found)
        blocks = [f"rank {rank}\n{taken.as_text()}" for rank, taken in found.items()]
        blocks += [f"rank {rank}: stacks unavailable: {why}" for rank, why in errors.items()]
        if elsewhere := len(reply.no_data) - len(errors):
            blocks.append(f"{elsewhere} more ranks are not on this host; ask their own agents")
        return web.Response(text="\n\n".join(blocks) + "\n")

    async def wait_counters(self, request: web.Request) -> web.Response:
        reply = await self._ask(request, self._wait_counters, ["json"])
        return reply.as_json(reply.answers.found)

    async def _ask(
        self, request: web.Request, question: Question[_T], formats: Sequence[str]
    ) -> _Reply[_T]:
        access.require(request, self._token_files(request.query.get("run")))
        query = queries.parse(request, formats)
        if query.format == "pickle" and query.rank is None:
            raise queries.bad("format=pickle is one rank's file: add rank=N, or use format=tar")
        run, workers = queries.select(self._host, query)
        if query.rank is not None:
            answers = await question.ask(workers, _RANK_DEADLINE)
            for rank, why in answers.errors.items():
                what = request.path.lstrip("/")
                raise web.HTTPServiceUnavailable(text=f"rank {rank}: {what} unavailable: {why}\n")
            return _Reply(run, query, answers, [])
        answers = await question.ask(workers, _JOB_DEADLINE)
        sizes = [w.profile.identity.world_size or 0 for w in workers.values() if w.profile.identity]
        no_data = sorted({*range(max(sizes, default=0)), *workers} - answers.found.keys())
        return _Reply(run, query, answers, no_data)

    def _token_files(self, run: str | None) -> set[str]:
        """The agent's own token, and that of the job which the request is about."""
        host = self._host
        runs = queries.intended_runs(host, queries.Query(run, None, ""))
        settings = [w.profile.settings for name in runs for w in host.runs[name].values()]
        settings = settings or [launcher.settings for launcher in host.launchers.values()]
        return {s.token_file for s in [host.defaults, *settings] if s.token_file}


async def _fresh_wait_counters(worker: Worker) -> dict[str, WaitCounter]:
    reading = worker.sampler.readings().get(WAIT_COUNTERS)
    if reading is None:
        raise Unavailable("it has not loaded torch yet")
    if not reading.supported:
        raise Unavailable("this torch does not publish its wait counters; that came in 2.10")
    return await worker.sampler.read_wait_counters()


@web.middleware
async def _explain_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    error = request.match_info.http_exception
    if isinstance(error, web.HTTPNotFound):
        raise web.HTTPNotFound(text=f"there is no route {request.path!r}; routes: {_ROUTES}\n")
    if isinstance(error, web.HTTPMethodNotAllowed):
        text = f"{request.path} answers GET, not {request.method}\n"
        raise web.HTTPMethodNotAllowed(request.method, error.allowed_methods, text=text)
    return await handler(request)


def _json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")


def _download(data: bytes, name: str, no_data: list[int]) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    if no_data:
        headers["X-Rankwatch-No-Data"] = _ranges(no_data)
    return web.Response(body=data, content_type="application/octet-stream", headers=headers)


def _ranges(ranks: list[int]) -> str:
    """``2,8-1023``: a header has no room for each rank of a large job."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
