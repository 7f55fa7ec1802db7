"""``rankwatch diagnose``: getting a verdict from dumps, logs or an agent, and printing it."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from rankwatch import log
from rankwatch.cli import remote
from rankwatch.diagnosis import engine, late_ranks
from rankwatch.diagnosis.tables import Table, tables
from rankwatch.diagnosis.verdict import (
    MAX_TRACEBACKS,
    Status,
    Straggler,
    Verdict,
    describe_uneven_work,
)
from rankwatch.dumps import Unusable, limits, load, sources
from rankwatch.dumps.incidents import Incident
from rankwatch.log import printable
from rankwatch.logs import files, reading, with_dumps
from rankwatch.logs import verdict as log_verdict
from rankwatch.probe import secrets
from rankwatch.ranks import in_words
from rankwatch.records import JSON_ERRORS, incident, timeline
from rankwatch.records.snapshot import Snapshot
from rankwatch.records.trace import JobTraces

_T = TypeVar("_T")
_PROGRESS_DELAY = 1.0
_MAX_LINES = 20


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    snapshots: Sequence[Snapshot] = ()
    warnings: Sequence[str] = ()
    size: int = 0
    """The size of the snapshots, in bytes."""


def from_agent(url: str, run: str | None, trust: remote.Trust, *, with_tables: bool) -> Finding:
    def get(path: str, shape: type[_T], what: str) -> _T:
        try:
            return msgspec.json.decode(remote.get(url, path, {"run": run}, trust), type=shape)
        except JSON_ERRORS as error:
            raise Unusable(f"{url} did not answer with {what} ({error}); is it an agent?") from None

    verdict = get("/diagnosis", Verdict, "a verdict")
    ranks = get("/trace", JobTraces, "traces").ranks if with_tables else {}
    if not ranks:
        return Finding(verdict)
    loaded = load.load(sources.Source(f"rank_{n}", bytes(trace)) for n, trace in ranks.items())
    return Finding(verdict, loaded.snapshots, size=loaded.size)


def from_files(paths: Sequence[Path], *, is_one_run: bool = False) -> Finding:
    logs, saved = reading.read(paths), Incident()
    skipped = logs.not_dumps
    # The search for logs has emptied the pipes, and has kept the dumps that were in them.
    found = sources.find([path for path in paths if not files.is_pipe(path)])
    others = itertools.chain(logs.piped_dumps, (s for s in found if s.name not in skipped))
    try:
        dumps = _from_dumps(saved, others, is_one_run)
    except load.NoDump as error:
        if not logs.files:
            raise
        if not logs.events and error.warnings:
            raise Unusable(f"found no known failure in a log, and {error}") from None
        alone = log_verdict.diagnose(logs, _clean)
        return Finding(alone.verdict, alone.snapshots, [*logs.warnings, *error.warnings])
    try:
        verdict = log_verdict.diagnose(logs, _clean).verdict if logs.events else None
    except Unusable:  # the dumps' verdict stands, whatever lies beside them
        verdict = None
    if verdict is None:
        return dumps
    is_named = any(logs.files[event.at.file].is_named for event in logs.events)
    verdict = with_dumps.combine(dumps.verdict, verdict, is_named=is_named, is_saved=bool(saved))
    verdict = msgspec.structs.replace(verdict, stragglers=dumps.verdict.stragglers)
    return Finding(verdict, dumps.snapshots, [*dumps.warnings, *logs.warnings], dumps.size)


def _clean(text: str) -> str:
    return printable(secrets.hide(text))


def _from_dumps(saved: Incident, found: Iterable[sources.Source], is_one_run: bool) -> Finding:
    try:
        with _progress() as advance:
            loaded = load.load(saved.take_own_files(found), advance, is_one_run=is_one_run)
    except Unusable:
        if not saved or saved.is_ambiguous:
            raise
        loaded = load.Loaded([], [], (0, ""))  # a partial incident may have no traces
    warnings = list(loaded.warnings)
    verdict = None
    if saved:
        saved.check_manifest({snapshot.rank for snapshot in loaded.snapshots})
        verdict = saved.read(incident.VERDICT, Verdict)
        if verdict is None and (snapshots := saved.snapshots()):
            verdict = _diagnose(snapshots, saved.size)
        if verdict and (final := saved.read(incident.FINAL_VERDICT, Verdict)):
            notes = (*verdict.notes, f"when the job then failed: {final.summary}")
            verdict = msgspec.structs.replace(verdict, notes=notes)
        verdict = verdict and verdict.with_tracebacks(saved.tracebacks())
        warnings += saved.warnings
    if verdict is None:
        verdict = _diagnose(loaded.snapshots, loaded.size)
        warnings += loaded.name_the_missing(verdict.no_data)
    if not verdict.stragglers:  # an agent's, in a saved verdict, rest on more
        verdict = _with_stragglers(verdict, loaded)
    return Finding(verdict, loaded.snapshots, warnings, loaded.size)


def _with_stragglers(verdict: Verdict, loaded: load.Loaded) -> Verdict:
    with limits.in_proportion_to(loaded.size, "comparing the durations"):
        losses = late_ranks.losses(loaded.durations)
    hosts = {snapshot.rank: snapshot.host for snapshot in loaded.snapshots}
    size = len({*hosts, *verdict.no_data})
    slow = tuple(
        Straggler(rank, round(loss, 3), round(loss * size, 2), hosts[rank])
        for rank, loss in sorted(losses.items(), key=lambda found: -found[1])
        if loss
    )
    is_healthy = slow and verdict.status is Status.HEALTHY
    summary = f"nothing is stuck, but {slow[0].describe()}" if is_healthy else verdict.summary
    return msgspec.structs.replace(verdict, summary=summary, stragglers=slow)


def _diagnose(snapshots: Sequence[Snapshot], size: int) -> Verdict:
    with limits.in_proportion_to(size, "the diagnosis"):
        return engine.diagnose(snapshots)


def _tables(finding: Finding) -> list[Table]:
    """Tables that exceed the limits cost only a warning, since the verdict is still useful."""
    try:
        with limits.in_proportion_to(finding.size, "listing the tables"):
            return tables(finding.snapshots)
    except Unusable as error:
        log.write("warning", str(error))
        return []


def timeline_of(paths: Sequence[Path], *, is_one_run: bool = False) -> bytes:
    with _progress() as advance:
        found = Incident().take_own_files(sources.find(paths))
        loaded = load.load(found, advance, with_spans=True, is_one_run=is_one_run)
    for warning in loaded.warnings:
        log.write("warning", printable(warning))
    with limits.in_proportion_to(loaded.size, "drawing the timeline"):
        return timeline.of_collectives(loaded.spans, is_live=False)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[], None]]:
    """A counter on a terminal, and a line now and then in a log. A short load shows nothing."""
    count, next_at = 0, time.monotonic() + _PROGRESS_DELAY
    on_terminal = sys.stderr.isatty()

    def advance() -> None:
        nonlocal count, next_at
        count += 1
        if time.monotonic() >= next_at:
            next_at = time.monotonic() + (0.1 if on_terminal else 5.0)
            line = log.line("info", f"files read so far: {count}")
            print(line, end="\r" if on_terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if on_terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def as_json(finding: Finding, *, with_tables: bool) -> str:
    document = msgspec.to_builtins(finding.verdict) | {"warnings": list(finding.warnings)}
    if with_tables:
        document["tables"] = {
            table.name: [dict(zip(table.columns, row, strict=True)) for row in table.rows]
            for table in _tables(finding)
        }
    return msgspec.json.format(msgspec.json.encode(document), indent=2).decode()


def as_text(finding: Finding, *, with_tables: bool) -> str:
    verdict = finding.verdict
    culprits = [f"rank {c.rank}, {c.cause.value}: {c.evidence}" for c in verdict.culprits]
    rest = [f"status: {verdict.status.value}"]
    if verdict.origin and verdict.status is not Status.HEALTHY:
        rest += [f"origin: {verdict.origin.value}"]
    rest += [f"hosts: {', '.join(verdict.hosts)}"] * bool(verdict.hosts)
    rest += [f"incident: {verdict.incident_place}"] * bool(verdict.incident)
    rest += [f"job ended: {verdict.ended}"] * bool(verdict.ended)
    rest += [f"victims: {in_words(verdict.victims)}"] * bool(verdict.victims)
    rest += [f"no data: {in_words(verdict.no_data)}"] * bool(verdict.no_data)
    blocks = [
        [verdict.summary],
        [f"What to do: {verdict.advice}."]
        * (verdict.status is not Status.HEALTHY and bool(verdict.advice)),
        _section("Chain of waits", [link.text for link in verdict.waits]),
        _section("Culprits", culprits),
        _section("Evidence", verdict.evidence),
        *_tracebacks(verdict),
        _section("Stragglers", [found.describe() for found in verdict.stragglers]),
        _section("Also found", [*verdict.notes, *_slowness(verdict)]),
        rest,
        *(map(_table, _tables(finding)) if with_tables else ()),
    ]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def _slowness(verdict: Verdict) -> list[str]:
    """What the summary had no room for."""
    found = [verdict.slowdown.describe()] if verdict.slowdown else []
    found += [describe_uneven_work(verdict.uneven_work)] if verdict.uneven_work else []
    return [text for text in found if text not in verdict.summary]


def _tracebacks(verdict: Verdict) -> list[list[str]]:
    """Each once, since all ranks often raise the same."""
    first = {c.traceback: c.rank for c in reversed(verdict.culprits) if c.traceback}
    return [
        [f"The exception of rank {rank}:", *(f"  {line}" for line in text.rstrip().split("\n"))]
        for text, rank in list(reversed(first.items()))[:MAX_TRACEBACKS]
    ]


def _section(title: str, lines: Sequence[str]) -> list[str]:
    more = [f"and {len(lines) - _MAX_LINES} more; see --json"] * (len(lines) > _MAX_LINES)
    return [f"{title}:", *(f"  {line}" for line in [*lines[:_MAX_LINES], *more])] if lines else []


def _table(table: Table) -> list[str]:
    rows = [table.columns, *([str(cell) for cell in row] for row in table.rows)]
    widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return [f"{table.name.capitalize()}:", *(f"  {line}" for line in lines)]
