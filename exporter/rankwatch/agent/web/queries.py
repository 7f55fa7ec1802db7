"""Reading a request's parameters, and refusing those that make no sense with the reason."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web

from rankwatch import ranks
from rankwatch.access import is_from_browser
from rankwatch.agent.host import Host
from rankwatch.agent.monitor.job_monitor import JobMonitor


@dataclass(frozen=True)
class Query:
    run: str | None
    ranks: frozenset[int] | None
    format: str

    @property
    def rank(self) -> int | None:
        """If exactly one was asked for."""
        return min(self.ranks) if self.ranks and len(self.ranks) == 1 else None


def parse(
    request: web.Request,
    formats: Sequence[str] = (),
    more: Sequence[str] = ("rank",),
    *,
    is_page: bool = False,
) -> Query:
    """The first of ``formats`` is the default. ``more`` are the route's other parameters.

    Chat tools add parameters to the links that people open, so only a program is refused for an
    unknown one.
    """
    accepted = ["run", *more, *(["format"] if formats else [])]
    is_strict = not (is_page or is_from_browser(request))
    for name in request.query:
        if name in accepted:
            if len(request.query.getall(name)) > 1:
                raise bad(f"{name} is given more than once; give one value")
        elif is_strict and not name.startswith("utm_"):
            raise bad(f"unknown parameter {name!r}: {request.path} takes {', '.join(accepted)}")
    text = request.query.get("rank")
    try:
        wanted = None if text is None else ranks.from_ranges(text)
    except ValueError:
        raise bad(
            f"rank must be a global rank such as 3, not {text!r}; or several: 0-7,16"
        ) from None
    chosen = request.query.get("format", formats[0] if formats else "")
    if formats and chosen not in formats:
        raise bad(f"format must be one of {', '.join(formats)}, not {chosen!r}")
    return Query(request.query.get("run"), wanted, chosen)


def switch(request: web.Request, name: str) -> bool:
    value = request.query.get(name, "0").lower()
    if value not in ("0", "1", "true", "false", ""):
        raise bad(f"{name} must be 1 or 0, not {value!r}")
    return value in ("1", "true", "")


def number(request: web.Request, name: str, default: int, low: int, high: int) -> int:
    text = request.query.get(name, str(default))
    if not (re.fullmatch(r"[0-9]{1,12}", text) and low <= int(text) <= high):
        raise bad(f"{name} must be a whole number from {low} to {high}, not {text!r}")
    return int(text)


def check_run(host: Host, query: Query) -> None:
    if query.run is not None and query.run not in host.runs:
        raise not_found(f"there is no run {query.run!r} on this host; {_list_runs(host)}")


def check_is_here(host: Host, query: Query) -> None:
    check_run(host, query)
    here = {
        rank for run, workers in host.runs.items() if query.run in (None, run) for rank in workers
    }
    if query.ranks and not query.ranks & here:
        listed = ", ".join(map(str, sorted(here))) or "none"
        raise not_found(f"{ranks.in_words(query.ranks)}: not on this host; ranks here: {listed}")


def check_is_in_job(jobs: Sequence[JobMonitor], query: Query) -> None:
    if query.ranks and not any(found.job.has_rank(min(query.ranks)) for found in jobs):
        size = max((found.job.world_size or 0 for found in jobs), default=0)
        raise not_found(f"there is no rank {min(query.ranks)}; the job has {size} ranks")


def intended_runs(host: Host, run: str | None) -> list[str]:
    """The runs that a request may mean. One that has ended gives way to one that has not."""
    if run is not None:
        return [run] if run in host.runs else []
    live = [name for name, ws in host.runs.items() if not all(w.has_ended for w in ws.values())]
    return live or list(host.runs)


def select(host: Host, query: Query) -> JobMonitor:
    """The one job that a request is about."""
    check_run(host, query)
    runs = intended_runs(host, query.run)
    if not runs:
        raise not_found("no worker has reported to this agent yet")
    if len(runs) > 1:
        raise bad(f"several jobs share this host, so choose one with ?run=; {_list_runs(host)}")
    check_is_in_job([host.jobs[runs[0]]], query)
    return host.jobs[runs[0]]


def bad(why: str) -> web.HTTPBadRequest:
    return web.HTTPBadRequest(text=why + "\n")


def not_found(why: str) -> web.HTTPNotFound:
    return web.HTTPNotFound(text=why + "\n")


def _list_runs(host: Host) -> str:
    return "runs here: " + (", ".join(map(repr, sorted(host.runs))) or "none")
