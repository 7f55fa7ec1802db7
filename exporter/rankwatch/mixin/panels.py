"""Thin constructors over grafanalib, whose own defaults date from Grafana 7.

We declare a recent ``schemaVersion``, so Grafana migrates nothing and every field has to be in
today's shape.
"""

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
_TAG = "rankwatch"
_MAX_POINTS = 500
_OBSOLETE_FIELDS = {
    "editable",
    "error",
    "color",
    "columns",
    "fontSize",
    "mappings",
    "maxDataPoints",
}

Json = dict[str, Any]
Steps = Sequence[tuple[float | None, str]]
Names = Mapping[int, tuple[str, str]]
"""For values that are codes: a name and a colour for each."""
NEUTRAL: Steps = [(None, "text")]


@dataclass(frozen=True)
class Query:
    expr: str
    legend: str = ""


@dataclass(frozen=True)
class Link:
    title: str
    url: str

    def as_json(self) -> Json:
        leaves_grafana = not self.url.startswith("/d/")
        return {"title": self.title, "url": self.url, "targetBlank": leaves_grafana}


@dataclass(frozen=True)
class Label:
    """A column that shows a label."""

    heading: str
    name: str
    width: int | None = None
    link: Link | None = None


@dataclass(frozen=True)
class Value:
    """A column that shows a query's value."""

    heading: str
    expr: str
    unit: str = "none"
    width: int | None = None
    link: Link | None = None
    names: Names | None = None


# Grafana leaves a column out where no row has its label.
SCOPE_COLUMNS = (Label("Namespace", "namespace", 120), Label("Cluster", "cluster", 110))


def stat(
    title: str,
    about: str,
    expr: str,
    unit: str = "none",
    steps: Steps = NEUTRAL,
    *,
    names: Names | None = None,
    empty: str = "-",
) -> Json:
    panel = core.Stat(
        **_common(title, about, [Query(expr)], instant=True),
        reduceCalc="lastNotNull",
        graphMode="none",
        mappings=_mappings(names or {}),
    )
    return _finish(panel, unit, empty, steps)


def series(
    title: str,
    about: str,
    queries: Sequence[Query],
    unit: str,
    *,
    empty: str = "No data",
    link: Link | None = None,
    stacked: Mapping[str, str] | None = None,
) -> Json:
    """``stacked`` gives a colour to each series by its name, and piles them up."""
    panel = core.TimeSeries(
        **_common(title, about, queries),
        valueMin=0,
        fillOpacity=60 if stacked else 0,
        showPoints="auto",
        lineInterpolation="stepAfter" if stacked else "linear",
        stacking={"mode": "normal" if stacked else "none", "group": "A"},
        tooltipMode="multi",
        tooltipSort="desc",
        overrides=[
            _override(name, {"color": {"mode": "fixed", "fixedColor": colour}})
            for name, colour in (stacked or {}).items()
        ],
    )
    return _graph(_finish(panel, unit, empty), link)


def timeline(title: str, about: str, query: Query, names: Names, link: Link | None = None) -> Json:
    panel = core.StateTimeline(**_common(title, about, [query]), mappings=_mappings(names))
    found = _graph(_finish(panel, "none", "No data"), link)
    found["fieldConfig"]["defaults"]["color"] = {"mode": "fixed", "fixedColor": "text"}
    found["options"]["tooltip"]["sort"] = "none"
    return found


def table(
    title: str,
    about: str,
    rows: str,
    columns: Sequence[Label | Value],
    *,
    key: str = "",
    scope: Sequence[Label] = SCOPE_COLUMNS,
    empty: str,
) -> Json:
    """``rows`` is the query that picks the rows and gives their labels.

    Its values put them in order, the highest first, and a column may show them. The queries of the
    other columns are matched to it on the labels in ``key``. The ``scope`` columns come last.
    """
    columns = [*columns, *scope]
    values = [column.expr for column in columns if isinstance(column, Value)]
    exprs = list(dict.fromkeys([rows, *values]))
    fields = {expr: f"Value #{string.ascii_uppercase[i]}" for i, expr in enumerate(exprs)}
    steps: list[tuple[str, Json]] = []
    if len(exprs) == 1:
        fields = {rows: "Value"}
    else:
        # Grafana takes a label that one result lacks for a wildcard, so each row gets a whole key.
        parts = ", ".join(f'"{name}"' for name in key.split(", "))
        exprs = [rows, *(f"({expr}) and on ({key}) ({rows})" for expr in exprs[1:])]
        exprs = [f'label_join({expr}, "row", "/", {parts})' for expr in exprs]
        steps.append(("merge", {}))
    headings = {c.name if isinstance(c, Label) else fields[c.expr]: c.heading for c in columns}
    order = {name: index for index, name in enumerate(headings)}
    steps += [
        ("sortBy", {"sort": [{"field": fields[rows], "desc": True}]}),
        ("filterFieldsByName", {"include": {"names": list(headings)}}),
        ("organize", {"indexByName": order, "renameByName": headings}),
    ]
    common = _common(title, about, [Query(expr) for expr in exprs], instant=True)
    for target in common["targets"]:
        target["format"] = "table"
    transformations = [{"id": name, "options": options} for name, options in steps]
    # As a string, a run called 1234567 is not shown and linked to as 1.23 Mil.
    panel = _finish(core.Table(**common, transformations=transformations), "string", empty)
    panel["options"] = {"showHeader": True, "frameIndex": 0, "cellHeight": "sm"}
    panel["fieldConfig"]["overrides"] = [_column(column) for column in columns]
    panel["fieldConfig"]["defaults"]["custom"] = {
        "align": "left",
        "cellOptions": {"type": "auto"},
        "filterable": True,
        "inspect": False,
        "minWidth": 70,
    }
    return panel


def variable(
    name: str, selector: str, *, label: str = "", optional: bool = False, hidden: bool = False
) -> Json:
    """A label's values. An ``optional`` label may be missing altogether, which "All" matches.

    A ``hidden`` one stands for all the values that there are.
    """
    template = core.Template(
        name=name,
        label=name.capitalize(),
        query=f"label_values({selector}, {label or name})",
        dataSource=DATASOURCE,
        includeAll=optional or hidden,
        allValue=".*" if optional else None,
        hide=core.HIDE_VARIABLE if hidden else core.SHOW,
        refresh=core.REFRESH_ON_TIME_RANGE_CHANGE,
        sort=core.SORT_NUMERIC_ASC if name == "rank" else core.SORT_ALPHA_ASC,
    )
    unused = {"auto", "auto_count", "auto_min", "current", "useTags"}
    found = {key: value for key, value in _plain(template).items() if key not in unused}
    return found | ({"current": {"text": "All", "value": "$__all"}} if found["includeAll"] else {})


def dashboard(
    uid: str,
    title: str,
    about: str,
    variables: Sequence[Json],
    rows: Sequence[tuple[int, Sequence[Json]]],
    since: str = "1h",
    links: Sequence[Link] = (),
) -> Json:
    """Each row is a height and the panels that share its width."""
    panels: list[Json] = []
    top = 0
    for height, row in rows:
        width = _COLUMNS // len(row)
        for index, panel in enumerate(row):
            position = {"x": index * width, "y": top, "w": width, "h": height}
            panels.append({**panel, "id": len(panels) + 1, "gridPos": position})
        top += height
    source = {
        "name": "datasource",
        "label": "Data source",
        "type": "datasource",
        "query": "prometheus",
    }
    siblings = {
        "type": "dashboards",
        "title": _TAG,
        "tags": [_TAG],
        "includeVars": True,
        "keepTime": True,
        "asDropdown": False,
        "targetBlank": False,
        "icon": "dashboard",
        "tooltip": "",
    }
    outward = {"type": "link", "tags": [], "includeVars": False, "keepTime": False, "icon": "doc"}
    others = [siblings | outward | {"title": link.title, "url": link.url} for link in links]
    board = core.Dashboard(
        uid=uid,
        title=title,
        description=about,
        tags=[_TAG],
        editable=False,
        graphTooltip=core.GRAPH_TOOLTIP_MODE_SHARED_CROSSHAIR,
        refresh="30s",
        time=core.Time(f"now-{since}", "now"),
        timezone="browser",
        schemaVersion=_SCHEMA_VERSION,
    )
    obsolete = {"__inputs", "hideControls", "rows", "sharedCrosshair", "style", "timepicker"}
    found = {key: value for key, value in _plain(board).items() if key not in obsolete}
    templating = {"list": [source, *variables]}
    ours = {"links": [siblings, *others], "templating": templating, "panels": panels}
    return found | ours


def _column(column: Label | Value) -> Json:
    # The text for an empty table would otherwise fill each empty cell, and the links made of it.
    properties: Json = {"noValue": ""}
    if column.width:
        properties["custom.width"] = column.width
    if column.link:
        properties["links"] = [column.link.as_json()]
    if isinstance(column, Value):
        properties["unit"] = column.unit
        if column.names:
            properties["mappings"] = _mappings(column.names)
            properties["custom.cellOptions"] = {"type": "color-text"}
    elif column.name == "summary":
        # Grafana 10 wraps no cell, and 11 spells it its own way.
        properties["custom.inspect"] = properties["custom.wrapText"] = True
        properties["custom.cellOptions"] = {"type": "auto", "wrapText": True}
    return _override(column.heading, properties)


def _override(name: str, properties: Json) -> Json:
    listed = [{"id": key, "value": value} for key, value in properties.items()]
    return {"matcher": {"id": "byName", "options": name}, "properties": listed}


def _mappings(names: Names) -> list[Json]:
    options = {
        f"{code:d}": {"text": name, "color": colour, "index": index}
        for index, (code, (name, colour)) in enumerate(names.items())
    }
    return [{"type": "value", "options": options}] if options else []


def _graph(panel: Json, link: Link | None) -> Json:
    panel["maxDataPoints"] = _MAX_POINTS
    panel["options"]["legend"] |= {"showLegend": True, "calcs": []}
    panel["fieldConfig"]["defaults"]["links"] = [link.as_json()] if link else []
    return panel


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


def _finish(panel: object, unit: str, empty: str, steps: Steps = NEUTRAL) -> Json:
    found = {key: value for key, value in _plain(panel).items() if key not in _OBSOLETE_FIELDS}
    thresholds = [{"value": value, "color": colour} for value, colour in steps]
    found["fieldConfig"]["defaults"] |= {
        "unit": unit,
        "noValue": empty,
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
