"""The routes that read from the job's workers."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar

import msgspec
from aiohttp import web

from rankwatch.access import is_from_browser
from rankwatch.agent import memory
from rankwatch.agent.cluster import store_keys
from rankwatch.agent.cluster.asking import DEADLINE
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.evidence import profiles, questions, stacks, traces
from rankwatch.agent.evidence.gather import Answers, Question
from rankwatch.agent.host import Host
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.web import doctor, queries
from rankwatch.agent.web.replies import InParts, as_json, download, download_headers, too_many
from rankwatch.diagnosis.stacks import merge
from rankwatch.options import SOURCE_NAME
from rankwatch.ranks import by_reason, in_words, to_ranges
from rankwatch.records import RecordError, timeline, trace
from rankwatch.records.dump import read_dump

_T = TypeVar("_T")

# A trace is about a megabyte, and the agent holds them all while it answers.
_MAX_TRACES = 1024


class EvidenceRoutes:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._profiling: set[str] = set()

    async def trace(self, request: web.Request) -> web.StreamResponse:
        job, query = self._select(request, ["json", "pickle", "tar", "perfetto"])
        if query.format == "pickle" and query.rank is None:
            raise queries.bad("format=pickle is one rank's file: add rank=N, or use format=tar")
        if len(query.ranks or range(job.world_size or 0)) > _MAX_TRACES:
            raise queries.bad(f"ask for at most {_MAX_TRACES} traces, such as rank=0-1023")
        deadline = DEADLINE + traces.deadline(job.workers.values())
        answers = await _ask(request, job, questions.TRACE, query, deadline)
        found, errors, rank = answers.found, answers.errors, query.rank
        held = sum(map(len, found.values()))
        if query.format in ("tar", "perfetto") and not found:
            lines = [
                f"{in_words(ranks)}: no trace: {why}\n" for why, ranks in by_reason(errors).items()
            ]
            raise web.HTTPServiceUnavailable(text="".join(lines))
        if query.format == "tar":
            return InParts(_tar(found), held, download_headers("trace.tar", errors))
        if query.format == "perfetto":
            return download(await asyncio.to_thread(_timeline, found), "collectives.json", errors)
        if rank is None:
            return InParts(_whole_job(job.run, answers), held, {"Content-Type": "application/json"})
        if query.format == "pickle":
            return download(
                await memory.one_at_a_time(trace.to_pickle, found[rank]), f"rank_{rank}"
            )
        return as_json(msgspec.Raw(await memory.one_at_a_time(trace.to_json, found[rank])))

    async def stacks(self, request: web.Request) -> web.Response:
        job, query = self._select(request, ["text", "json"], ["rank", "native", "subprocesses"])
        more = {name: queries.switch(request, name) for name in ("native", "subprocesses")}
        deadline = stacks.SLOW_DEADLINE if any(more.values()) else DEADLINE
        answers = await _ask(request, job, questions.stacks_with(**more), query, deadline)
        if query.format == "text":
            return web.Response(text=stacks.as_text(answers.found, answers.errors))
        merged = merge({rank: found.threads for rank, found in answers.found.items()})
        return _as_json(job, answers, merged=merged)

    async def wait_counters(self, request: web.Request) -> web.Response:
        job, query = self._select(request, ["json"])
        return _as_json(job, await _ask(request, job, questions.WAIT_COUNTERS, query))

    async def profile(self, request: web.Request) -> web.Response:
        job, query = self._select(request, ["perfetto"], ["rank", "seconds"])
        text, longest = request.query.get("seconds", "2"), profiles.MAX_SECONDS
        is_number = re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6})?", text)
        if not (is_number and 0.01 <= float(text) <= longest):
            raise queries.bad(f"seconds must be from 0.01 to {longest:g}, not {text!r}")
        if len(query.ranks or range(job.world_size or 0)) > profiles.MAX_RANKS:
            raise queries.bad(f"profile at most {profiles.MAX_RANKS} ranks, such as rank=0-3,17")
        if job.run in self._profiling:
            raise too_many("another profile is running", 5)
        self._profiling.add(job.run)
        try:
            question, ranks = questions.profile(round(1000 * float(text))), _wanted(job, query)
            answers = await job.ask(question, ranks, float(text) + profiles.SAVE_TIMEOUT)
            if not answers.found:
                lines = [f"rank {n}: no profile: {why}\n" for n, why in answers.errors.items()]
                raise web.HTTPConflict(text="".join(lines))
            merged, empty = await asyncio.to_thread(_merged_profiles, answers)
        except RecordError as error:
            raise web.HTTPBadGateway(text=f"{error}\n") from None
        finally:
            self._profiling.remove(job.run)
        if len(empty) == len(answers.found) and is_from_browser(request):
            lacking = by_reason(dict.fromkeys(empty, timeline.EMPTY_PROFILE) | answers.errors)
            lines = [f"{in_words(ranks)}: {why}\n" for why, ranks in lacking.items()]
            raise web.HTTPConflict(text="".join(lines))
        reply = download(merged, "profile.json", answers.errors)
        reply.headers.update({"X-Rankwatch-Empty": to_ranges(empty)} if empty else {})
        return reply

    async def store(self, request: web.Request) -> web.Response:
        job, _ = self._select(request, ["json"], ["prefix", "offset", "limit"])
        offset = queries.number(request, "offset", 0, 0, 10**9)
        limit = queries.number(request, "limit", 100, 1, 1000)
        prefix = request.query.get("prefix", "")
        try:
            return as_json(await store_keys.list_keys(job, prefix, offset, limit))
        except Unavailable as error:
            raise web.HTTPServiceUnavailable(text=f"{error}\n") from None

    async def sources(self, request: web.Request) -> web.Response:
        job, query = self._select(request, ["json"])
        known = job.user_sources
        name = request.match_info.get("name")
        if name is None:
            return as_json({"run": job.run, "sources": known})
        # A name that is unknown here may still have been registered on another host.
        if not (SOURCE_NAME.fullmatch(name) and (name in known or job.roster.others)):
            listed = ", ".join(known) or "none"
            raise queries.not_found(f"there is no source {name!r}; sources: {listed}")
        return _as_json(job, await _ask(request, job, questions.user_source(name), query))

    async def doctor(self, request: web.Request) -> web.Response:
        query = queries.parse(request, more=())
        queries.check_run(self._host, query)
        runs = queries.intended_runs(self._host, query.run)
        return as_json(await doctor.examine(self._host, runs))

    def _select(
        self, request: web.Request, formats: Sequence[str], more: Sequence[str] = ("rank",)
    ) -> tuple[JobClient, queries.Query]:
        query = queries.parse(request, formats, more)
        return queries.select(self._host, query).job, query


async def _ask(
    request: web.Request,
    job: JobClient,
    question: Question[_T],
    query: queries.Query,
    deadline: float = DEADLINE,
) -> Answers[_T]:
    answers = await job.ask(question, _wanted(job, query), deadline)
    if query.rank is not None and (why := answers.errors.get(query.rank)):
        what = request.path.lstrip("/")
        raise web.HTTPServiceUnavailable(text=f"rank {query.rank}: {what} unavailable: {why}\n")
    return answers


def _as_json(job: JobClient, answers: Answers[_T], **more: object) -> web.Response:
    found, errors = {"run": job.run, "ranks": answers.found, **more}, answers.errors
    return as_json(found | {"no_data": list(errors), "errors": errors})


def _wanted(job: JobClient, query: queries.Query) -> frozenset[int] | None:
    return query.ranks and frozenset(filter(job.has_rank, query.ranks))


async def _tar(found: Mapping[int, bytes]) -> AsyncIterator[bytes]:
    for rank, packed in found.items():
        yield await memory.one_at_a_time(trace.to_tar_member, rank, packed)
    yield trace.END_OF_TAR


async def _whole_job(run: str, answers: Answers[bytes]) -> AsyncIterator[bytes]:
    """In the shape of ``_as_json``."""
    about = {"run": run, "no_data": list(answers.errors), "errors": answers.errors}
    yield msgspec.json.encode(about).removesuffix(b"}") + b',"ranks":{'
    for index, (rank, packed) in enumerate(answers.found.items()):
        yield b'%s"%d":' % (b"," if index else b"", rank)
        yield await memory.one_at_a_time(trace.to_json, packed)
    yield b"}}\n"


def _timeline(found: Mapping[int, bytes]) -> bytes:
    spans = {rank: timeline.spans(read_dump(trace.to_pickle(one))) for rank, one in found.items()}
    return timeline.of_collectives(spans, is_live=True)


def _merged_profiles(answers: Answers[bytes]) -> tuple[bytes, set[int]]:
    unpacked = {rank: zlib.decompress(packed) for rank, packed in answers.found.items()}
    return timeline.of_profiles(unpacked, answers.errors)
