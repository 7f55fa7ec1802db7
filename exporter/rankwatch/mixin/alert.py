"""An alert, and the pieces of Prometheus's template language that its text is made from.

A query in a template has ``%s`` where the matchers for the alert's own job go.
"""

import dataclasses
import re
import textwrap
from dataclasses import dataclass
from typing import Literal

from rankwatch.mixin.records import ORIGIN, VERDICT_TEXT
from rankwatch.mixin.settings import Settings
from rankwatch.options import DEFAULT_PORT

# A run's name is the user's text, so it is quoted for PromQL and escaped for URLs.
_THIS_JOB = (
    '{{ $job := printf "cluster=%q,namespace=%q,run=%q" '
    '(index $labels "cluster") (index $labels "namespace") $labels.run }}'
)
_AGENT = '{{ $agent := sortByLabel "instance" . | first | label "instance" }}'
_PORT = '{{ or (reReplaceAll "^.*?(:([0-9]+))?$" "$2" $agent) "' + str(DEFAULT_PORT) + '" }}'
_WHERE = '  # on {{ reReplaceAll ":[0-9]+$" "" $agent }}, through ssh or kubectl exec'
_RUN = "?run={{ urlquery $labels.run }}"
_DASHBOARD = (
    "/d/rankwatch-job?var-run={{ urlquery $labels.run }}"
    '{{ with (index $labels "cluster") }}&var-cluster={{ urlquery . }}{{ end }}'
    '{{ with (index $labels "namespace") }}&var-namespace={{ urlquery . }}{{ end }}'
)


@dataclass(frozen=True)
class Alert:
    name: str
    severity: Literal["critical", "warning"]
    expr: str
    summary: str
    description: str
    agent: str | None = None
    """A query for series of the agent to ask."""
    runbook_agent: str | None = None
    """The same for the agent that serves the runbook, if that must be another."""
    hold: str | None = None
    is_lesser: bool = False
    """It shares its name with a critical alert, and a severity for that name applies only there."""

    @property
    def is_page(self) -> bool:
        return self.severity == "critical"

    def severity_under(self, settings: Settings) -> str:
        return settings.severity(self.severity, "" if self.is_lesser else self.name)

    def as_rule(self, settings: Settings) -> dict[str, object]:
        description, summary = " ".join(self.description.split()), self.summary
        labels = {"severity": self.severity_under(settings)}
        if self.is_page:  # it leads with the action
            description = first(_ADVISED, "{{ .Labels.advice }}. ") + description
            summary = first(_ADVISED, "{{ .Labels.advice }}.", otherwise=summary)
            labels["origin"] = _selected(_THIS_JOB + _ORIGIN, settings)
        annotations = {
            "summary": _THIS_JOB * ("$job" in summary) + summary,
            "description": _THIS_JOB * ("$job" in description) + description,
            "runbook_url": self._runbook(settings),
        }
        if settings.dashboard_base:
            annotations["dashboard_url"] = settings.dashboard_base.rstrip("/") + _DASHBOARD
        if self.agent:
            # The commands are for the agent's own host, which is let in unless the job has a token.
            curl = settings.curl()
            annotations |= {
                "status_url": self._at_agent(f"{settings.agent_url('{{ $agent }}')}/{_RUN}"),
                "stacks": self._at_agent(f"{curl}://localhost:{_PORT}/stacks{_RUN}'{_WHERE}"),
                "trace": self._at_agent(f"{curl}://localhost:{_PORT}/trace{_RUN}'{_WHERE}"),
            }
        return {
            "alert": self.name,
            "expr": settings.select(tidy(self.expr)),
            **({"for": self.hold} if self.hold else {}),
            "labels": labels | dict(sorted(settings.labels.items())),
            "annotations": {name: _selected(text, settings) for name, text in annotations.items()},
        }

    def _runbook(self, settings: Settings) -> str:
        """Without a base URL, link to the agent's copy, or name the file if the agent is gone."""
        if settings.runbook_base:
            return f"{settings.runbook_base.rstrip('/')}/{self.name}.md"
        file = f"alerts/runbooks/{self.name}.md"
        served = f"{settings.agent_url('{{ $agent }}')}/runbooks/{self.name}"
        query = self.runbook_agent or self.agent
        return _THIS_JOB + _with(query, _AGENT + served, file) if query else file

    def _at_agent(self, text: str) -> str:
        return _THIS_JOB + _with(self.agent or "", _AGENT + text, "")


def _selected(template: str, settings: Settings) -> str:
    """Apply the settings to a template's queries, which are printf formats between backticks."""
    doubled = dataclasses.replace(
        settings,
        selector=settings.selector.replace("%", "%%"),
        labels={name: value.replace("%", "%%") for name, value in settings.labels.items()},
    )
    return re.sub("`[^`]*`", lambda query: doubled.select(query[0]), template)


def tidy(expr: str) -> str:
    return textwrap.dedent(expr).strip() + "\n"


def first(query: str, text: str, otherwise: str = "") -> str:
    """``text`` for the query's first sample, if it has one."""
    return _with(query, "{{ with first . }}" + text + "{{ end }}", otherwise)


def each(query: str, start: str, label: str) -> str:
    """A sentence that lists a label's values, if the query has any."""
    prefix = "rank " if label == "rank" else ""
    one = "{{ if $i }}, {{ end }}" + prefix + "{{ $s.Labels." + label + " }}"
    listed = '{{ range $i, $s := sortByLabel "' + label + '" . }}' + one + "{{ end }}"
    return _with(query, f"{start}{listed}.", "")


def _with(query: str, text: str, otherwise: str) -> str:
    alternative = "{{ else }}" + otherwise if otherwise else ""
    return "{{ with printf `" + query + "` $job | query }}" + text + alternative + "{{ end }}"


# A page can outlast its records by one evaluation. The label is a template and not a join, so that
# a page never depends on them.
_WITH_ADVICE = f'{VERDICT_TEXT}{{%[1]s, advice!=""}}'
_ADVISED = f"{_WITH_ADVICE} or on () {_WITH_ADVICE} offset 1ms"
_ORIGIN = first(
    f"{ORIGIN}{{%[1]s}} or on () {ORIGIN}{{%[1]s}} offset 1ms", "{{ .Labels.origin }}", "unknown"
)
