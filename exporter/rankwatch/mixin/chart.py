"""The Helm chart's generated files: ``python -m rankwatch.mixin.chart helm/rankwatch``.

Each is the generator's JSON for settings that are placeholders, which ``templates/_fill.tpl``
replaces. Helm reads them as plain text, so Prometheus's and Grafana's templates stay intact.

Some settings change more than a value by being given at all. A line that starts with
``+selector`` is kept only with a selector, and one that starts with ``-selector`` only without.
"""

import difflib
import json
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwatch.mixin import dashboards, flags, routing, rules
from rankwatch.mixin.settings import Settings

FOLDER = "generated"

# The chart's name for a setting, and its placeholder. Where the generator doubles a percent sign
# for printf it doubles these too, and so tells the chart to do the same.
_OPTIONAL: dict[str, Mapping[str, Any]] = {
    "selector": {"selector": "<selector%>"},
    "labels": {"labels": {"<label>": "<value%>"}},
    "runbookBase": {"runbook_base": "<runbookBase>"},
    "dashboardBase": {"dashboard_base": "<dashboardBase>"},
    "incidentsBase": {"incidents_base": "<incidentsBase>"},
}
_MATCHER = re.compile(r'(?P<name>\w+)(?P<matchType>=~|!~|!=|=)"(?P<value>.*)"')

_Files = dict[str, list[str]]


class _Placeholders(Settings):
    def severity(self, default: str, alert: str = "") -> str:
        return f"<severity:{default}:{alert}>"

    def agent_url(self, instance: str) -> str:
        return f"<agentBase:{instance}>"

    def incidents_url(self, namespace: str) -> str:
        return f"<incidentsBase:{namespace}>"


def contents() -> dict[str, str]:
    """By path within ``FOLDER``."""
    found = {f"{name}.json.in": lines for name, lines in _variants(list(_OPTIONAL), {}).items()}
    found["names.json"] = _lines(_names())
    return {name: "\n".join(lines) + "\n" for name, lines in found.items()}


def write_files(chart: Path) -> None:
    found = contents()
    shutil.rmtree(chart / FOLDER, ignore_errors=True)  # a dashboard may have gone
    for name, text in found.items():
        path = chart / FOLDER / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _variants(undecided: Sequence[str], given: Mapping[str, Any]) -> _Files:
    if not undecided:
        return _documents(_Placeholders(**given))
    setting, *rest = undecided
    without, with_it = _variants(rest, given), _variants(rest, {**given, **_OPTIONAL[setting]})
    return {name: list(_merged(setting, without[name], with_it[name])) for name in without}


def _merged(setting: str, without: list[str], with_it: list[str]) -> Iterator[str]:
    if without == with_it:
        yield from without
        return
    for change, a, b, c, d in difflib.SequenceMatcher(None, without, with_it).get_opcodes():
        if change == "equal":
            yield from without[a:b]
        else:
            yield from (f"-{setting} {line}" for line in without[a:b])
            yield from (f"+{setting} {line}" for line in with_it[c:d])


def _documents(settings: Settings) -> _Files:
    found = {f"dashboards/{board['uid']}": _lines(board) for board in dashboards.every(settings)}
    return found | {
        "rules": _lines(rules.rule_file(settings)),
        "routing": _lines(_for_the_operator(routing.config(settings))),
    }


def _lines(document: object) -> list[str]:
    return json.dumps(document, indent=2).splitlines()


def _for_the_operator(config: Mapping[str, Any]) -> dict[str, Any]:
    """An AlertmanagerConfig's spec. Its route is one among others, so it must pick our alerts."""
    ours = f'alertname=~"{"|".join(_alert_names())}"'
    return {
        "route": _route({**config["route"], "matchers": [ours]}),
        "inhibitRules": [
            {
                "sourceMatch": _matchers(rule["source_matchers"]),
                "targetMatch": _matchers(rule["target_matchers"]),
                "equal": rule["equal"],
            }
            for rule in config["inhibit_rules"]
        ],
        "receivers": config["receivers"],
    }


def _route(route: Mapping[str, Any]) -> dict[str, Any]:
    found = {re.sub("_(.)", lambda m: m[1].upper(), key): value for key, value in route.items()}
    found["matchers"] = _matchers(route["matchers"])
    if "routes" in route:
        found["routes"] = [_route(inner) for inner in route["routes"]]
    return found


def _matchers(texts: Sequence[str]) -> list[dict[str, str]]:
    found = []
    for text in texts:
        if not (parts := _MATCHER.fullmatch(text)):
            raise ValueError(f'cannot use the matcher {text!r}: expected NAME="VALUE"')
        found.append(parts.groupdict())
    return found


def _alert_names() -> list[str]:
    return sorted({alert.name for alert in rules.ALERTS})


def _names() -> dict[str, list[str]]:
    """The names that the chart needs to refuse the values that ``rankwatch generate`` refuses."""
    return {"alerts": _alert_names(), "exportedLabels": sorted(flags.EXPORTED_LABELS)}


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "Chart.yaml").is_file():
        sys.exit("expected the chart's directory: python -m rankwatch.mixin.chart helm/rankwatch")
    write_files(Path(sys.argv[1]))
