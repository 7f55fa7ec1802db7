"""What a job's agents ask of each other. The key that they send also says which job is meant."""

import hmac
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from rankwatch import ranks
from rankwatch.access import bearer
from rankwatch.agent.cluster.asking import Ask, Relay
from rankwatch.agent.cluster.evictions import StopReport
from rankwatch.agent.cluster.stopping import CONSENT, Order
from rankwatch.agent.evidence import questions
from rankwatch.agent.host import Host
from rankwatch.agent.lost_time import loop as lost_time
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.monitor.pages import Page
from rankwatch.agent.performance import released_ranking
from rankwatch.agent.performance.ranking import Report
from rankwatch.agent.web import queries
from rankwatch.records.snapshot import Snapshot

_T = TypeVar("_T")
_MAYBE_PAGE: Any = Page | None


class PeerRoutes:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def answer(self, request: web.Request) -> web.Response:
        found = job_of(request, self._host)
        if found is None:
            text = "this is for the agents of a job that runs here, with the same --token-file\n"
            raise web.HTTPForbidden(text=text)
        reply: object
        match request.match_info["verb"]:
            case "ask":
                reply = await _ask(found, await _body(request, Ask))
            case "relay":
                reply = await found.job.relay(await _body(request, Relay))
            case "lead":
                reply = found.verdicts.lead(await _body(request, _MAYBE_PAGE))
            case "ended":
                found.verdicts.endings.receive(await _body(request, list[Snapshot]))
                reply = True
            case "stopping":
                found.evictions.receive(await _body(request, StopReport))
                reply = True
            case "performance":
                reply = found.performance.answer(await _body(request, Report))
            case "pace":
                report = await _body(request, released_ranking.Report)
                reply = found.performance.answer_released(report)
            case "lost":
                reply = found.lost_time.answer(await _body(request, lost_time.Report))
            case "stop":
                reply = await found.stops.obey(await _body(request, Order))
            case "roster":
                reply = found.job.roster.everyone
            case verb:
                raise queries.not_found(f"this agent does not know {verb!r}; upgrade it")
        return web.Response(body=msgspec.msgpack.encode(reply), content_type="application/msgpack")


def job_of(request: web.Request, host: Host) -> JobMonitor | None:
    offered = bearer(request).encode(errors="replace")
    for found in host.jobs.values():
        if (key := found.job.key()) and hmac.compare_digest(key.encode(), offered):
            return found
    return None


async def _ask(found: JobMonitor, ask: Ask) -> object:
    question = CONSENT if ask.question == CONSENT.name else questions.by_name(ask.question)
    if question is None:
        raise queries.not_found(f"this agent does not know {ask.question!r}; upgrade it")
    try:
        wanted = None if ask.ranks is None else ranks.from_ranges(ask.ranks)
    except ValueError as error:
        raise queries.bad(str(error)) from None
    return await found.job.ask_here(question, wanted, ask.deadline)


async def _body(request: web.Request, shape: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(await request.read(), type=shape)
    except msgspec.MsgspecError as error:
        raise queries.bad(f"cannot read the request: {error}") from None
