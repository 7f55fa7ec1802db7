"""The status page at ``/``, for the person who clicked the link in an alert."""

from __future__ import annotations

import asyncio
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from aiohttp import web

import rankwatch
from rankwatch.agent.cluster import store_keys
from rankwatch.agent.evidence import questions
from rankwatch.agent.evidence.gather import Answers, by_reason
from rankwatch.agent.host import Host
from rankwatch.agent.monitor.job_monitor import JobMonitor
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.web import access, incidents, queries, wait_graph
from rankwatch.diagnosis.stacks import merge
from rankwatch.diagnosis.tables import Table, tables
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.ranks import in_words, to_ranges
from rankwatch.records.replies import WaitCounter

if TYPE_CHECKING:
    import jinja2

# Past this many ranks, a page view reads evidence only from the ranks that matter.
_SMALL = 64
_MAX_CELLS = 20_000
_MAX_ROWS = 100
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_NO_DATA = "unknown"
_WORST_FIRST = [
    "failed",
    "frozen",
    "gil",
    _NO_DATA,
    "idle",
    "stuck",
    "initializing",
    "exited",
    "running",
]


@dataclass
class Content:
    run: str | None = None
    runs: list[str] = field(default_factory=list)
    verdict: Verdict | None = None
    size: int = 0
    states: Mapping[int, str] = field(default_factory=dict)
    hosts: Mapping[int, str] = field(default_factory=dict)
    has_access: bool = False
    has_token: bool = False
    evidence: dict[str, Any] = field(default_factory=dict)


class StatusPage:
    def __init__(self, host: Host, saved: incidents.IncidentRoutes) -> None:
        self._host, self._saved = host, saved

    async def show(self, request: web.Request) -> web.Response:
        host, query = self._host, queries.parse(request, more=("login",))
        runs = queries.intended_runs(host, query.run)
        if "login" in request.query:
            access.require(request, host, query.run)
        content = Content(
            run=runs[0] if len(runs) == 1 else query.run,
            runs=sorted(host.runs),
            has_access=access.is_allowed(request, host, query.run),
            has_token=access.has_token(host, query.run),
        )
        if len(runs) == 1:
            await _fill(content, host.jobs[runs[0]])
        if content.has_access:
            content.evidence["incidents"] = (
                await self._saved.newest(request, content.run, 20)
            ).entries
        page = await asyncio.to_thread(render, content)
        return web.Response(text=page, content_type="text/html", headers=_HEADERS)


async def _fill(content: Content, found: JobMonitor) -> None:
    job = found.job
    content.size, content.hosts = job.world_size or max(job.workers) + 1, job.roster.hosts
    states = dict(found.verdicts.states)
    if content.has_access:
        is_small = content.size <= _SMALL
        question = questions.FRESH_SNAPSHOT if is_small else questions.CACHED_SNAPSHOT
        sample = None if is_small else _sample(found.cached_verdict(), content.size)
        (content.verdict, snapshots), stacks, counters, store = await asyncio.gather(
            found.diagnose(question),
            job.ask(questions.STACKS, sample),
            job.ask(questions.WAIT_COUNTERS, sample),
            _store(found),
        )
        states = {snapshot.rank: snapshot.state for snapshot in snapshots if snapshot.state}
        content.evidence = {
            "sample": sample and in_words(sample),
            "stacks": merge({rank: taken.threads for rank, taken in stacks.found.items()}),
            "silent": by_reason(stacks.errors),
            "tables": await asyncio.to_thread(tables, snapshots, 3),
            "counters": _counter_table(counters),
            "store": store,
            "sources": job.user_sources,
        }
    else:
        content.verdict = found.cached_verdict()
    states |= {rank: worker.view().condition.state for rank, worker in job.workers.items()}
    content.states = {rank: state.value for rank, state in states.items()}


def render(content: Content) -> str:
    verdict = content.verdict
    blamed = (
        {c.rank for c in verdict.culprits} | {s.rank for s in verdict.stragglers}
        if verdict
        else set()
    )
    states = [content.states.get(rank, _NO_DATA) for rank in range(content.size)]
    counts = Counter(states)
    per_cell = -(-content.size // _MAX_CELLS) or 1
    cells = []
    for first in range(0, content.size, per_cell):  # a cell of several ranks shows the worst
        ranks = range(first, min(first + per_cell, content.size))
        state = min(states[ranks.start : ranks.stop], key=_WORST_FIRST.index)
        where = f" on {content.hosts[first]}" if first in content.hosts else ""
        cells.append((to_ranges(ranks), where, state, not blamed.isdisjoint(ranks)))
    return _template().render(
        content=content,
        verdict=verdict,
        cells=cells,
        counts=[(state, counts[state]) for state in _WORST_FIRST if counts[state]],
        picture=wait_graph.draw(verdict) if verdict else None,
        box=(wait_graph.WIDTH, wait_graph.HEIGHT),
        max_rows=_MAX_ROWS,
        link=lambda path, **more: _link(path, {"run": content.run, **more}),
        profiled=to_ranges(_worth_profiling(verdict, content.size)),
        in_words=in_words,
        version=rankwatch.__version__,
        **content.evidence,
    )


@functools.cache
def _template() -> jinja2.Template:
    import jinja2  # most agents never show a page

    loader = jinja2.PackageLoader("rankwatch.agent.web")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("status.html")


def _link(path: str, query: Mapping[str, object]) -> str:
    """Relative, so that the page also works behind a proxy's prefix."""
    return f"./{path}?{urlencode({k: v for k, v in query.items() if v is not None})}".rstrip("?")


def _worth_profiling(verdict: Verdict | None, size: int) -> list[int]:
    """The stragglers, and a few others to compare them with."""
    slow = [found.rank for found in verdict.stragglers[:2]] if verdict else []
    return list(dict.fromkeys([*slow, *range(min(size, 4))]))[:4]


def _sample(verdict: Verdict, size: int) -> set[int]:
    named = [found.rank for found in (*verdict.culprits, *verdict.suspects)][: _SMALL // 2]
    return {*named, *range(0, size, -(-2 * size // _SMALL))}


async def _store(found: JobMonitor) -> store_keys.Keys | str:
    try:
        return await store_keys.list_keys(found.job, "", 0, _MAX_ROWS)
    except Unavailable as error:
        return str(error)


def _counter_table(answers: Answers[dict[str, WaitCounter]]) -> Table:
    by_name: dict[str, dict[int, WaitCounter]] = defaultdict(dict)
    for rank, counters in answers.found.items():
        for name, counter in counters.items():
            by_name[name][rank] = counter
    rows: list[tuple[str | int, ...]] = [
        (
            name,
            to_ranges(rank for rank, counter in found.items() if counter.active_count),
            sum(counter.total_calls for counter in found.values()),
            f"{max(counter.max_time_us for counter in found.values()) / 1e6:.3f} s",
        )
        for name, found in sorted(by_name.items())
    ]
    rows.sort(key=lambda row: not row[1])
    return Table("wait counters", ("counter", "waiting now", "calls", "longest"), rows)
