"""Reading a request's parameters, and refusing those that make no sense with the reason."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web

from rankwatch.agent.host import Host
from rankwatch.agent.worker import Worker


@dataclass(frozen=True)
class Query:
    run: str | None
    rank: int | None
    format: str


def parse(request: web.Request, formats: Sequence[str] = ()) -> Query:
    """The first of ``formats`` is the default."""
    accepted = ["run", "rank", *(["format"] if formats else [])]
    for name in request.query:
        if name not in accepted:
            raise bad(f"unknown parameter {name!r}: {request.path} takes {', '.join(accepted)}")
        if len(request.query.getall(name)) > 1:
            raise bad(f"{name} is given more than once; give one value")
    rank = request.query.get("rank")
    if rank is not None and not re.fullmatch(r"[0-9]{1,9}", rank):
        raise bad(f"rank must be a global rank such as 3, not {rank!r}")
    chosen = request.query.get("format", formats[0] if formats else "")
    if formats and chosen not in formats:
        raise bad(f"format must be one of {', '.join(formats)}, not {chosen!r}")
    return Query(request.query.get("run"), None if rank is None else int(rank), chosen)


def check_exists(host: Host, query: Query) -> None:
    if query.run is not None and query.run not in host.runs:
        raise _not_found(f"there is no run {query.run!r} on this host; {_list_runs(host)}")
    runs = [workers for run, workers in host.runs.items() if query.run in (None, run)]
    ranks = sorted({rank for workers in runs for rank in workers})
    if query.rank is not None and query.rank not in ranks:
        here = ", ".join(map(str, ranks)) or "none"
        raise _not_found(f"rank {query.rank} is not on this host; ranks here: {here}")


def intended_runs(host: Host, query: Query) -> list[str]:
    """The runs that a request may mean. One that has ended gives way to one that has not."""
    if query.run is not None:
        return [query.run] if query.run in host.runs else []
    live = [run for run, ws in host.runs.items() if not all(w.has_ended for w in ws.values())]
    return live or list(host.runs)


def select(host: Host, query: Query) -> tuple[str, dict[int, Worker]]:
    """The one run that a request is about, and those of its workers that it asks for."""
    check_exists(host, query)
    runs = intended_runs(host, query)
    if not runs:
        raise _not_found("no worker has reported to this agent yet")
    if len(runs) > 1:
        raise bad(f"several jobs share this host, so choose one with ?run=; {_list_runs(host)}")
    check_exists(host, Query(runs[0], query.rank, query.format))
    return runs[0], {n: w for n, w in host.runs[runs[0]].items() if query.rank in (None, n)}


def bad(why: str) -> web.HTTPBadRequest:
    return web.HTTPBadRequest(text=why + "\n")


def _not_found(why: str) -> web.HTTPNotFound:
    return web.HTTPNotFound(text=why + "\n")


def _list_runs(host: Host) -> str:
    return "runs here: " + (", ".join(map(repr, sorted(host.runs))) or "none")
