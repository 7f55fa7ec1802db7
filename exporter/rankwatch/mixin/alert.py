"""An alert, and the pieces of Prometheus's template language that its text is made from.

A query in a template has ``%s`` where the matchers for the alert's own job go, and ``%[2]s`` for
those of the host or pod that it names, or else ``%[2]q`` for its rank. A label that may be absent
is read with ``index``, since vmalert 1.79 gives no empty string for ``$labels.name``.
"""

import dataclasses
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rankwatch.catalogue import JOB_INFO
from rankwatch.mixin.settings import Settings
from rankwatch.options import DEFAULT_PORT

RUN = (
    '{{ with index $labels "job_name" }}{{ . }} (job {{ $labels.run }}'
    '{{ with index $labels "user" }} of {{ . }}{{ end }}'
    '{{ with index $labels "account" }}, account {{ . }}{{ end }}'
    '{{ with index $labels "partition" }}, partition {{ . }}{{ end }})'
    "{{ else }}{{ $labels.run }}{{ end }}"
)
"""The job's name in a sentence."""

# A run's name is the user's text, so it is quoted for PromQL and escaped for URLs.
_JOB = (
    '{{ $job := printf "cluster=%q,namespace=%q,run=%q" '
    '(index $labels "cluster") (index $labels "namespace") $labels.run }}'
)
_PLACE = (
    '{{ $place := printf "%s,host=%q,pod_key=%q" '
    '$job (index $labels "host") (index $labels "pod_key") }}'
)
_WHOSE = (
    '{{ with index $labels "job_name" }}{{ . }}'
    '{{ with index $labels "user" }} of {{ . }}{{ end }}: {{ end }}'
)
_AGENT = (
    '{{ $of := sortByLabel "instance" . | first }}'
    '{{ $agent := or (label "instance" $of) (label "agent" $of) }}'
)
_PORT = '{{ or (reReplaceAll "^.*?(:([0-9]+))?$" "$2" $agent) "' + str(DEFAULT_PORT) + '" }}'
_WHERE = '  # on {{ reReplaceAll ":[0-9]+$" "" $agent }}, through ssh or kubectl exec'
_OF_RUN = "?run={{ urlquery $labels.run }}"
RUNS_INCIDENTS = f"/incidents{_OF_RUN}"
_NAMESPACE = '{{ with index $labels "namespace" }}{{ urlquery . }}{{ end }}'
_DASHBOARD = (
    "/d/rankwatch-job?var-run={{ urlquery $labels.run }}"
    '{{ with index $labels "cluster" }}&var-cluster={{ urlquery . }}{{ end }}'
    '{{ with index $labels "namespace" }}&var-namespace={{ urlquery . }}{{ end }}'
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
    incident: str = RUNS_INCIDENTS
    """A template for the path of its incident on the incidents' server."""
    hold: str | None = None
    is_lesser: bool = False
    """It shares its name with a critical alert, and a severity for that name applies only there."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Templates that never come out empty, or Prometheus would put their source into ``ALERTS``."""
    annotations: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_page(self) -> bool:
        return self.severity == "critical"

    def severity_under(self, settings: Settings) -> str:
        return settings.severity(self.severity, "" if self.is_lesser else self.name)

    def as_rule(self, settings: Settings) -> dict[str, object]:
        labels = {"severity": self.severity_under(settings), **self.labels}
        annotations = {
            "summary": _WHOSE + self.summary,
            "description": " ".join(self.description.split()),
            "runbook_url": self._runbook(settings),
            **self.annotations,
        }
        if settings.dashboard_base:
            annotations["dashboard_url"] = settings.dashboard_base.rstrip("/") + _DASHBOARD
        if settings.incidents_base and self.agent:
            annotations["incident_url"] = settings.incidents_url(_NAMESPACE) + self.incident
        if self.agent:
            # The commands are for the agent's own host, which is let in unless the job has a token.
            local = f"{settings.curl()}://localhost:{_PORT}"
            links = {
                "status_url": f"{settings.agent_url('{{ $agent }}')}/{_OF_RUN}",
                "stacks": f"{local}/stacks{_OF_RUN}'{_WHERE}",
                "trace": f"{local}/trace{_OF_RUN}'{_WHERE}",
            }
            annotations |= {name: self._at_agent(self.agent, text) for name, text in links.items()}
        return {
            "alert": self.name,
            "expr": settings.select(tidy(self.expr)),
            **({"for": self.hold} if self.hold else {}),
            "labels": _finished(labels, settings) | dict(sorted(settings.labels.items())),
            "annotations": _finished(annotations, settings),
        }

    def _runbook(self, settings: Settings) -> str:
        """The last resorts are the agent's copy, and the file's name if the agent is gone."""
        if settings.runbook_base:
            return f"{settings.runbook_base.rstrip('/')}/{self.name}.md"
        if settings.incidents_base:
            return f"{settings.incidents_url(_NAMESPACE)}/runbooks/{self.name}"
        file = f"alerts/runbooks/{self.name}.md"
        served = f"{settings.agent_url('{{ $agent }}')}/runbooks/{self.name}"
        query = self.runbook_agent or self.agent
        return self._at_agent(query, served, otherwise=file) if query else file

    def _at_agent(self, query: str, text: str, otherwise: str = "") -> str:
        """A series that came by OTLP may have no ``instance``. Those of a page have ``agent``."""
        if not self.is_page:
            query = f"({query}) unless on (instance, agent) vector(1) or on () {JOB_INFO}{{%s}}"
        return _with(query, _AGENT + text, otherwise)


def _finished(templates: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Define the variables that each template uses."""
    found = {}
    for name, text in templates.items():
        for variable, definition in [("$place", _PLACE), ("$job", _JOB)]:
            text = definition * (variable in text) + text
        found[name] = _selected(text, settings)
    return found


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


def duration(value: str) -> str:
    return '{{ printf "%.0f" ' + value + " | humanizeDuration }}"


def first(query: str, text: str, otherwise: str = "") -> str:
    """``text`` for the query's first sample, if it has one."""
    return _with(query, "{{ with first . }}" + text + "{{ end }}", otherwise)


def label_of(query: str, name: str, otherwise: str) -> str:
    """The least of the label's values, so that it is the same at each evaluation."""
    text = f'{{{{ sortByLabel "{name}" . | first | label "{name}" }}}}'
    return _with(query.replace("}", f', {name}!=""}}', 1), text, otherwise)


def each(query: str, start: str, label: str) -> str:
    """A sentence that lists a label's values, if the query has any."""
    prefix = "rank " if label == "rank" else ""
    one = "{{ if $i }}, {{ end }}" + prefix + "{{ $s.Labels." + label + " }}"
    listed = '{{ range $i, $s := sortByLabel "' + label + '" . }}' + one + "{{ end }}"
    return _with(query, f"{start}{listed}.", "")


def _with(query: str, text: str, otherwise: str) -> str:
    alternative = "{{ else }}" + otherwise if otherwise else ""
    arguments = "$job" + " $place" * ("%[2]s" in query) + " $labels.rank" * ("%[2]q" in query)
    asking = f"printf `{query.replace('%s', '%[1]s')}` {arguments} | query"
    return "{{ with " + asking + " }}" + text + alternative + "{{ end }}"
