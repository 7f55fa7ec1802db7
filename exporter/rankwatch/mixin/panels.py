"""Thin constructors over grafanalib, whose own defaults date from Grafana 7.

We declare a recent ``schemaVersion``, so Grafana migrates nothing and every field has to be in
today's shape.
"""

from __future__ import annotations

import json
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grafanalib import core
from grafanalib._gen import DashboardEncoder

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
_SCHEMA_VERSION = 38  # Grafana 10.0
_COLUMNS = 24
_LEFTOVERS = {"editable", "error", "color", "columns", "fontSize", "mappings", "maxDataPoints"}

Json = dict[str, Any]
Steps = Sequence[tuple[float | None, str]]
NEUTRAL: Steps = [(None, "text")]
BAD_ABOVE_ZERO: Steps = [(None, "green"), (1, "red")]


@dataclass(frozen=True)
class Query:
    expr: str
    legend: str = ""


def stat(title: str, about: str, expr: str, unit: str, steps: Steps = NEUTRAL) -> Json:
    panel = core.Stat(
        **_common(title, about, [Query(expr)], instant=True),
        reduceCalc="lastNotNull",
        graphMode="none",
        noValue="none",
    )
    return _finish(panel, unit, steps)


def series(title: str, about: str, queries: Sequence[Query], unit: str) -> Json:
    panel = _finish(core.TimeSeries(**_common(title, about, queries), valueMin=0), unit, NEUTRAL)
    panel["options"]["legend"]["showLegend"] = True
    panel["fieldConfig"]["defaults"]["custom"]["stacking"] = {"mode": "none", "group": "A"}
    return panel


def timeline(title: str, about: str, query: Query, states: Sequence[tuple[str, str]]) -> Json:
    """The query's value is an index into ``states``, each a name and a colour."""
    named = {str(i): {"text": n, "color": c, "index": i} for i, (n, c) in enumerate(states)}
    mappings = [{"type": "value", "options": named}]
    panel = core.StateTimeline(**_common(title, about, [query]), mappings=mappings)
    found = _finish(panel, "none", NEUTRAL)
    found["fieldConfig"]["defaults"]["color"] = {"mode": "fixed", "fixedColor": "text"}
    found["options"]["legend"]["showLegend"] = True
    found["options"]["tooltip"]["sort"] = "none"
    return found


def table(title: str, about: str, expr: str, columns: Mapping[str, str], unit: str) -> Json:
    """``columns`` gives a heading to each label that is shown, and to ``Value`` if that is."""
    common = _common(title, about, [Query(expr)], instant=True)
    common["targets"][0]["format"] = "table"
    order = {name: index for index, name in enumerate(columns)}
    transformations = [
        {"id": "filterFieldsByName", "options": {"include": {"names": list(columns)}}},
        {"id": "organize", "options": {"indexByName": order, "renameByName": dict(columns)}},
    ]
    panel = _finish(core.Table(**common, transformations=transformations), "string", NEUTRAL)
    panel["fieldConfig"]["defaults"]["custom"] = {"align": "auto", "cellOptions": {"type": "auto"}}
    if "Value" in columns:
        panel["options"]["sortBy"] = [{"displayName": columns["Value"], "desc": True}]
        panel["fieldConfig"]["overrides"] = [
            {
                "matcher": {"id": "byName", "options": columns["Value"]},
                "properties": [{"id": "unit", "value": unit}],
            }
        ]
    return panel


def variable(name: str, selector: str, *, optional: bool = False) -> Json:
    """A label's values. An ``optional`` label may be missing altogether, which "All" matches."""
    template = core.Template(
        name=name,
        label=name.capitalize(),
        query=f"label_values({selector}, {name})",
        dataSource=DATASOURCE,
        includeAll=optional,
        allValue=".*" if optional else None,
        refresh=core.REFRESH_ON_TIME_RANGE_CHANGE,
        sort=core.SORT_NUMERIC_ASC if name == "rank" else core.SORT_ALPHA_ASC,
    )
    unused = {"auto", "auto_count", "auto_min", "current", "useTags"}
    return {key: value for key, value in _plain(template).items() if key not in unused}


def dashboard(
    uid: str,
    title: str,
    about: str,
    variables: Sequence[Json],
    rows: Sequence[tuple[int, Sequence[Json]]],
) -> Json:
    """Each row is a height and the panels that share its width."""
    panels: list[Json] = []
    top = 0
    for height, row in rows:
        width = _COLUMNS // len(row)
        for index, panel in enumerate(row):
            place = {"x": index * width, "y": top, "w": width, "h": height}
            panels.append({**panel, "id": len(panels) + 1, "gridPos": place})
        top += height
    source = {
        "name": "datasource",
        "label": "Data source",
        "type": "datasource",
        "query": "prometheus",
    }
    board = core.Dashboard(
        uid=uid,
        title=title,
        description=about,
        tags=["rankwatch"],
        editable=False,
        graphTooltip=core.GRAPH_TOOLTIP_MODE_SHARED_CROSSHAIR,
        refresh="30s",
        timezone="browser",
        schemaVersion=_SCHEMA_VERSION,
    )
    obsolete = {"__inputs", "hideControls", "rows", "sharedCrosshair", "style", "timepicker"}
    found = {key: value for key, value in _plain(board).items() if key not in obsolete}
    return {**found, "templating": {"list": [source, *variables]}, "panels": panels}


def _common(title: str, about: str, queries: Sequence[Query], *, instant: bool = False) -> Json:
    targets = [
        {
            "refId": letter,
            "datasource": DATASOURCE,
            "expr": " ".join(query.expr.split()),
            "legendFormat": query.legend,
            "instant": instant,
            "range": not instant,
        }
        for letter, query in zip(string.ascii_uppercase, queries, strict=False)
    ]
    return {"title": title, "description": about, "dataSource": DATASOURCE, "targets": targets}


def _finish(panel: object, unit: str, steps: Steps) -> Json:
    found = {key: value for key, value in _plain(panel).items() if key not in _LEFTOVERS}
    thresholds = [{"value": value, "color": colour} for value, colour in steps]
    found["fieldConfig"]["defaults"] |= {
        "unit": unit,
        "thresholds": {"mode": "absolute", "steps": thresholds},
    }
    return found


def _plain(thing: object) -> Json:
    """grafanalib writes a null for each field that is not set, which Grafana's schema refuses."""
    found: Json = json.loads(
        json.dumps(thing, cls=DashboardEncoder),
        object_hook=lambda fields: {k: v for k, v in fields.items() if v is not None},
    )
    return found
