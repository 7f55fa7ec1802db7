"""An incident as one web page, which needs no server. It is made from the incident's files."""

import contextlib
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from rankwatch import webui
from rankwatch.diagnosis.stacks import Merged, merge
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.incidents import gaps, timeline
from rankwatch.incidents.folder import Folder
from rankwatch.records import incident
from rankwatch.records.replies import Stacks
from rankwatch.webui import runbook, verdicts, wait_graph

_STEPS = {
    "ranks": "all evidence",
    "trace": "trace",
    "trace-with-frames": "frames in the trace",
    "workers": "history and ending",
    "hosts": "host's report",
    "final-hosts": "host's last report",
}


def render(
    path: Path,
    manifest: incident.Manifest | None = None,
    *,
    is_served: bool = False,
    files_at: str = ".",
) -> bytes:
    """It blocks, and raises OSError if the folder cannot be opened.

    ``manifest`` stands for the stored one, so that the report can be in place before that is.
    """
    with Folder(path) as folder:
        manifest = manifest or folder.read(incident.MANIFEST, incident.Manifest)
        verdict = _verdict(folder, incident.VERDICT)
        final = _verdict(folder, incident.FINAL_VERDICT)
        ranks = folder.read(incident.WORKERS, dict[int, timeline.Rank]) or {}
        ended = folder.read(incident.ENDINGS, dict[int, timeline.Rank]) or {}
        hosts = [
            report
            for name in ("hosts.json", "final-hosts.json")
            for report in folder.read(name, list[incident.HostReport]) or ()
        ]
        stops = folder.read(incident.STOPS, list[incident.PastStop]) or ()
        blamed = (
            {found.rank for found in verdict.culprits or verdict.suspects} if verdict else set()
        )
        culprits = [found.rank for found in verdict.culprits] if verdict else None
        known = {*ranks, *(verdict.victims if verdict else ())}
        lacks = gaps.lacks(folder, manifest, culprits, known)
        stacks, native = (_stacks(folder, f"{n}.json", blamed) for n in ("stacks", "native-stacks"))
        sizes = {name: size for name, size in folder.sizes().items() if name != incident.REPORT}
    alert = verdict and verdicts.runbook_for(verdict)
    traces = [name for name in sizes if name.startswith("rank_")]
    first_traces = {f"rank_{rank}" for rank in sorted(blamed)[:8]}.union(traces[:8])
    return webui.render(
        "report.html",
        __package__,
        name=path.name,
        files_at=files_at,
        command=f"rankwatch diagnose {shlex.quote(str(path))}",
        is_served=is_served,
        manifest=manifest,
        saved=timeline.saved_at(manifest.created if manifest else None),
        verdict=verdict,
        final=final,
        blamed=blamed,
        lacks=lacks,
        reasons=_reasons(manifest),
        unreadable=folder.unreadable,
        exceptions=_exceptions(verdict, ranks, ended, blamed),
        stacks=stacks,
        native=native,
        events=timeline.events(manifest, ranks, ended, hosts, stops),
        torch=sorted({found.torch for found in ranks.values() if found.torch}),
        runbook=alert and runbook.body(alert, top_heading=3),
        files={n: s for n, s in sizes.items() if n in first_traces or not n.startswith("rank_")},
        more_traces=len(set(traces) - first_traces),
    ).encode(errors="replace")


def _verdict(folder: Folder, name: str) -> Verdict | None:
    verdict = folder.read(name, Verdict)
    with contextlib.suppress(ValueError):
        if verdict:
            wait_graph.draw(verdict)
        return verdict
    assert verdict
    folder.unreadable[name] = "the ranks in its chain of waits cannot be read"
    return msgspec.structs.replace(verdict, waits=())


def _stacks(folder: Folder, name: str, blamed: set[int]) -> list[Merged]:
    found = folder.read(name, dict[int, Stacks]) or {}
    merged = merge({rank: taken.threads for rank, taken in found.items()})
    return sorted(merged, key=lambda stack: not stack.is_main or blamed.isdisjoint(stack.ranks))


def _exceptions(
    verdict: Verdict | None,
    ranks: Mapping[int, timeline.Rank],
    ended: Mapping[int, timeline.Rank],
    blamed: Collection[int],
) -> list[tuple[list[int], str]]:
    """Each traceback once, with the ranks that have it. The culprits' come first."""
    texts = {c.rank: c.traceback or c.error for c in verdict.culprits} if verdict else {}
    for found in (ended, ranks):
        texts |= {rank: one.exception for rank, one in found.items() if one.exception}
    alike = defaultdict(list)
    for rank in sorted(texts, key=lambda rank: (rank not in blamed, rank)):
        if text := (texts[rank] or "").strip():
            alike[text].append(rank)
    return [(raised, text) for text, raised in alike.items()]


def _reasons(manifest: incident.Manifest | None) -> list[tuple[frozenset[int], list[str], str]]:
    """The ranks, what is missing of them, and why."""
    steps = defaultdict(list)
    for step, missing in manifest.missing.items() if manifest else ():
        for ranges, why in missing.items():
            steps[ranges, why].append(_STEPS.get(step, step.replace("-", " ")))
    return [(gaps.ranks_in(ranges), names, why) for (ranges, why), names in steps.items()]
