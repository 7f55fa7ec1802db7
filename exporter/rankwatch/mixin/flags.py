"""Reading the flags of ``rankwatch generate``, and refusing those that would break the rules."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from rankwatch import catalogue
from rankwatch.mixin.rules import ALERTS
from rankwatch.mixin.settings import DEFAULTS, INSTANCE, NAMESPACE, Settings

_T = TypeVar("_T")

_NAME = r"(?!__)[A-Za-z_][A-Za-z0-9_]*"
# A value may be bare, since a shell takes the quotes off job="rankwatch".
_MATCHER = re.compile(
    rf"\s*({_NAME})\s*(=~|!~|!=|=)\s*"
    r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s,"'`=~][^\s,"'`=]*|)\s*(?:,|$)"""
)
# The first release had none of these, so a user's own label may have such a name.
_ADDED_LATER = {"advice", "agent", "alert", "event", "members", "origin", "page"}
_ADDED_LATER |= {"activity", "incident", "pod_ip", "pod_key", *catalogue.OWNER.split()}
EXPORTED_LABELS = {"le", *(name for m in catalogue.METRICS for name in m.labels)} - _ADDED_LATER
_JOINED_ON = {"cluster", "namespace", "instance", "run"}


def parse(
    selectors: Sequence[str] = (),
    labels: Sequence[str] = (),
    severities: Sequence[str] = (),
    runbook_base: str | None = None,
    dashboard_base: str | None = None,
    agent_base: str | None = None,
    incidents_base: str | None = None,
) -> Settings:
    """Raises a ValueError that names the flag and the fix."""
    return Settings(
        ", ".join(filter(None, (_read("--selector", _matchers, text) for text in selectors))),
        dict(_read("--label", _label, text) for text in labels),
        dict(_read("--severity", _severity, text) for text in severities),
        runbook_base and _read("--runbook-base", _url, runbook_base),
        dashboard_base and _read("--dashboard-base", _url, dashboard_base),
        _read("--agent-base", _agent_url, agent_base or DEFAULTS.agent_base),
        incidents_base and _read("--incidents-base", _incidents_url, incidents_base),
    )


def _read(flag: str, read: Callable[[str], _T], text: str) -> _T:
    try:
        return read(text.strip())
    except ValueError as error:
        raise ValueError(f"{flag}: cannot use {text!r}: {error}") from None


def _matchers(text: str) -> str:
    rest = text[1:-1].strip() if text.startswith("{") and text.endswith("}") else text
    spelled = []
    while rest:
        found = _MATCHER.match(rest)
        if not found:
            raise ValueError('expected PromQL matchers, such as job="rankwatch", namespace=~"ml.*"')
        name, operator, value = found[1], found[2], _unquoted(found[3])
        if name in EXPORTED_LABELS - {"run"}:
            raise ValueError(
                f"not all of a job's series have the label {name}; select by run, or by a label "
                "of the scrape target such as job or namespace"
            )
        if "~" in operator:
            _check_pattern(value)
        spelled.append(name + operator + json.dumps(value, ensure_ascii=False))
        rest = rest[found.end() :].strip()
    return ", ".join(spelled)


def _unquoted(value: str) -> str:
    if value[:1] in ("'", '"'):
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # PromQL refuses an unknown escape, too
            try:
                value = ast.literal_eval(value)
            except SyntaxError:
                raise ValueError("a backslash between quotes must be doubled") from None
    return _plain(value)


def _check_pattern(pattern: str) -> None:
    """An invalid pattern would break all rules. Python's dialect only approximates RE2's."""
    if re.search(r"\(\?<?[=!]", pattern):
        raise ValueError("Prometheus has no lookahead or lookbehind; use !~ to leave values out")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            re.compile(re.sub(r"\\[pPzQE]", "x", pattern))
        except re.error as error:
            raise ValueError(f"expected a regular expression after ~ ({error.msg})") from None


def _label(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not re.fullmatch(_NAME, name) or not value:
        raise ValueError("expected NAME=VALUE, such as team=ml, with letters, digits and _ in NAME")
    if name == "severity":
        raise ValueError("use --severity")
    if name in _JOINED_ON - {"run"}:
        raise ValueError(
            f"the rules tell jobs apart by {name}; set it on the scrape targets, or in "
            "Prometheus's external_labels"
        )
    if name in EXPORTED_LABELS | {"alertname", "alertstate", "node", "role"}:
        raise ValueError(f"the rules use the label {name} themselves; choose another name")
    return name, _plain(value)


def _severity(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    known = dict.fromkeys(["critical", "warning", *(alert.name for alert in ALERTS)])
    if name not in known or not re.fullmatch(r"[\w.-]+", value):
        raise ValueError(
            "expected NAME=SEVERITY, such as critical=page or TorchStraggler=info, where NAME is "
            f"one of {', '.join(known)}"
        )
    return name, value


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#`{}][^\s?#`{}]*", text):
        raise ValueError("expected an http or https URL without a query, such as https://host/path")
    return text


def _agent_url(text: str) -> str:
    if INSTANCE not in text:
        raise ValueError(f"expected {INSTANCE} where an agent's host and port go")
    _url(text.replace(INSTANCE, "host"))
    return text


def _incidents_url(text: str) -> str:
    _url(text.replace(NAMESPACE, "namespace"))
    return text


def _plain(value: str) -> str:
    """Refuse what would break an alert's template or a Grafana query, where values also go."""
    if re.search(r"`|\{\{|\$[\w{]", value) or not value.isprintable():
        raise ValueError("a value cannot hold a backtick, {{, a $variable or a control character")
    return value
