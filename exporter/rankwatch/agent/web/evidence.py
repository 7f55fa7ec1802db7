"""The routes that read from the job's workers."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from aiohttp import web

from rankwatch.agent import questions
from rankwatch.agent.gather import Answers, Question
from rankwatch.agent.host import Host
from rankwatch.agent.job.whole import Job
from rankwatch.agent.web import access, queries
from rankwatch.agent.web.replies import as_json, download
from rankwatch.diagnosis.stacks import merge
from rankwatch.ranks import spoken
from rankwatch.records import trace
from rankwatch.records.replies import Stacks

_T = TypeVar("_T")

# A trace is about a megabyte, and the agent holds them all while it answers.
_MOST_TRACES = 1024


@dataclass(frozen=True)
class _Reply(Generic[_T]):
    run: str
    answers: Answers[_T]

    def as_json(self, ranks: Mapping[int, object], **more: object) -> web.Response:
        errors = self.answers.errors
        return as_json(
            {"run": self.run, "ranks": ranks, **more, "no_data": list(errors), "errors": errors}
        )


class EvidenceRoutes:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def trace(self, request: web.Request) -> web.Response:
        job, query = self._admit(request, ["json", "pickle", "tar"])
        if query.format == "pickle" and query.rank is None:
            raise queries.bad("format=pickle is one rank's file: add rank=N, or use format=tar")
        if len(query.ranks or range(job.world_size or 0)) > _MOST_TRACES:
            raise queries.bad(f"ask for at most {_MOST_TRACES} traces, such as rank=0-1023")
        reply = await _ask(request, job, questions.TRACE, query)
        found, rank = reply.answers.found, query.rank
        if query.format == "tar":
            archive = await asyncio.to_thread(trace.to_tar, found)
            return download(archive, "trace.tar", reply.answers.errors)
        if rank is None:
            encoded = {n: await asyncio.to_thread(trace.to_json, one) for n, one in found.items()}
            return reply.as_json({n: msgspec.Raw(data) for n, data in encoded.items()})
        if query.format == "pickle":
            return download(await asyncio.to_thread(trace.to_pickle, found[rank]), f"rank_{rank}")
        return as_json(msgspec.Raw(await asyncio.to_thread(trace.to_json, found[rank])))

    async def stacks(self, request: web.Request) -> web.Response:
        job, query = self._admit(request, ["text", "json"])
        reply = await _ask(request, job, questions.STACKS, query)
        if query.format == "text":
            return web.Response(text=stacks_as_text(reply.answers))
        found = reply.answers.found
        return reply.as_json(found, merged=merge({n: one.threads for n, one in found.items()}))

    async def wait_counters(self, request: web.Request) -> web.Response:
        job, query = self._admit(request, ["json"])
        reply = await _ask(request, job, questions.WAIT_COUNTERS, query)
        return reply.as_json(reply.answers.found)

    def _admit(self, request: web.Request, formats: Sequence[str]) -> tuple[Job, queries.Query]:
        access.require(request, self._host, request.query.get("run"))
        query = queries.parse(request, formats)
        return queries.select(self._host, query).job, query


async def _ask(
    request: web.Request, job: Job, question: Question[_T], query: queries.Query
) -> _Reply[_T]:
    answers = await job.ask(question, query.ranks and frozenset(filter(job.has_rank, query.ranks)))
    if query.rank is not None and (why := answers.errors.get(query.rank)):
        what = request.path.lstrip("/")
        raise web.HTTPServiceUnavailable(text=f"rank {query.rank}: {what} unavailable: {why}\n")
    return _Reply(job.run, answers)


def stacks_as_text(answers: Answers[Stacks]) -> str:
    silent = defaultdict(list)
    for rank, why in answers.errors.items():
        silent[why].append(rank)
    blocks = [f"{spoken(ranks)}: stacks unavailable: {why}" for why, ranks in silent.items()]
    merged = merge({rank: found.threads for rank, found in answers.found.items()})
    return "\n\n".join([*(stack.as_text() for stack in merged), *blocks]) + "\n"
