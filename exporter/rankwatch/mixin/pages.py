"""The alerts that page. The agents decide, so each rule only reads their last word.

An alert fires while some agent last said 1 of its page and none said 0. A failed scrape says
nothing, so it changes nothing. The rules are in the order in which they inhibit each other.
"""

import functools
from collections.abc import Mapping

from rankwatch import catalogue
from rankwatch.catalogue import JOB_INFO, PAGE, PAGE_LIMIT, PAGE_TEXT, PageAlert
from rankwatch.mixin.alert import RUN, RUNS_INCIDENTS, Alert, duration, each, first, label_of
from rankwatch.mixin.records import JOB, OWNER, SAMPLE, WAITING

_LIMIT = f"{PAGE_LIMIT // 60}m"
# When the agents are gone, the culprit must outlast the alerts that it inhibits.
_CULPRITS_LIMIT = f"{PAGE_LIMIT // 60 + 1}m"

_TEXT = f"topk(1, last_over_time({PAGE_TEXT}{{%s}}[{_CULPRITS_LIMIT}]))"
# The pod of a page may have been lost long ago.
_ITS_AGENT = f"last_over_time({JOB_INFO}{{%[2]s}}[1d])"
_ITS_POD = f'last_over_time({JOB_INFO}{{%[2]s, pod!=""}}[1d])'
_LOST = f'last_over_time({PAGE}{{%s, cause="unreachable"}}[{_CULPRITS_LIMIT}])'
_ITS_AGENT_IF_UP = f"({JOB_INFO}{{%[2]s}} or on () {_ITS_AGENT}) unless on (host) {_LOST}"
_ITS_ADDRESS = label_of(_ITS_AGENT, "instance", otherwise="{{ $labels.host }}")
_IN_POD = first(
    _ITS_POD,
    " Rank {{ $labels.rank }} is in the pod {{ .Labels.pod }}"
    '{{ with label "node" . }} on {{ . }}{{ end }}.',
)
_LOGS = first(
    _ITS_POD,
    'kubectl logs {{ with label "namespace" . }}-n {{ . }} {{ end }}{{ .Labels.pod }}'
    " --all-containers",
)
_UNRECORDED = f"{catalogue.JOB_STALLED}{{%s}}"
_TIME_LEFT = f"min({catalogue.HOST_TIME_LEFT}{{%s}} or {catalogue.JOB_TIME_LEFT}{{%s}}) > 0"
_LEFT = first(_TIME_LEFT, f" torch times out in {duration('.Value')}.")
OUTSIDE = each(
    f'topk(8, max by (rank) ({catalogue.CURRENT_STATE}{{%s, state="idle"}} or '
    f"{catalogue.LAST_PROGRESS}{{%s, {SAMPLE}}} unless on (rank) {WAITING}{{%s}}))",
    " In no collective: ",
    "rank",
)

# The agents have lost contact with each other, and Prometheus has not.
_UNLESS_REACHABLE = f"""unless on ({JOB}, rank, cause) label_replace(
    last_over_time({catalogue.REACHABLE}[15m]) == 1, "cause", "unreachable", "", ""
  )"""
_UNLESS_PAUSED = f"""unless on ({JOB}, cause) label_replace(
    last_over_time({catalogue.PAUSED}[2m]), "cause", "unreachable", "", ""
  )"""


def _text(label: str, text: str, otherwise: str = "") -> str:
    """``text`` with the label of the page's newest text as its dot, unless that is empty."""
    alternative = "{{ else }}" + otherwise if otherwise else ""
    given = f'{{{{ with label "{label}" . }}}}{text}{alternative}{{{{ end }}}}'
    return first(_TEXT, given, otherwise)


_VERDICT = _text("summary", " The verdict: {{ . }}.")
_SAVED = _text("incident", " The incident is saved in {{ . }}")
# Until the incident has a name, the link leads to the run's list, where it will come.
_REPORT = _text(
    "incident", '/incidents/{{ reReplaceAll "(?s)^.*/" "" . }}/report.html', RUNS_INCIDENTS
)


def _page(
    name: PageAlert,
    summary: str,
    description: str,
    *,
    only: str = "",
    keeps: str = "",
    unless: str = "",
    labels: Mapping[str, str] | None = None,
) -> Alert:
    """``only`` is a matcher, and ``keeps`` are more labels. The text leads with the action."""
    limit = _CULPRITS_LIMIT if name is PageAlert.CULPRIT else _LIMIT
    hidden = "page, cause" if unless is _UNLESS_PAUSED else "page"
    kept = ", ".join(filter(None, (JOB, keeps, hidden, "origin", OWNER)))
    matchers = ", ".join(filter(None, (f'alert="{name.value}"', only)))
    said = f"  last_over_time({PAGE}{{{matchers}}}[{limit}])"
    lines = [f"max without ({hidden}) (", f"min by ({kept}) (", said, ") == 1", unless]
    in_pod = "pod_key" in keeps
    return Alert(
        name.value,
        "critical",
        "\n  ".join(filter(None, lines)) + "\n)",
        _text("advice", "{{ . }}.", summary),
        _text("advice", "{{ . }}. ") + description + _IN_POD * in_pod + _SAVED,
        agent=f"{_ITS_AGENT_IF_UP} or on () {_TEXT}" if "host" in keeps else _TEXT,
        incident=_REPORT,
        labels=labels or {},
        annotations={"logs": _LOGS} if in_pod else {},
    )


_culprit = functools.partial(
    _page,
    PageAlert.CULPRIT,
    "The job has stopped, and this rank is the cause.",
    f"In {RUN}, "
    + _text("summary", "{{ . }}.", "the culprit is rank {{ $labels.rank }}: {{ $labels.cause }}.")
    + _LEFT,
    unless=_UNLESS_REACHABLE,
)

ALERTS = [
    _culprit(only='pod_key=""', keeps="rank, host, cause"),
    # A pod's name and node are labels of its scrape target, which no other agent knows.
    _culprit(
        only='pod_key!=""',
        keeps="rank, host, pod_key, cause",
        labels={name: label_of(_ITS_AGENT, name, otherwise="unknown") for name in ("pod", "node")},
    ),
    _page(
        PageAlert.STUCK,
        first(_UNRECORDED, "The job is stuck.", otherwise="A collective is stuck."),
        f"Ranks of {RUN} have waited"
        + first(
            _UNRECORDED,
            f" {duration('.Value')}",
            otherwise=first(
                f"max({catalogue.HOST_STALLED}{{%s}})",
                f" {duration('.Value')} for a collective",
                otherwise=" for longer than the threshold",
            ),
        )
        + f".{_VERDICT}{OUTSIDE}{_LEFT}",
        unless=_UNLESS_PAUSED,
    ),
    _page(
        PageAlert.INIT,
        "The rendezvous does not finish.",
        f"Ranks of {RUN} have been in init_process_group for "
        + first(f"max({catalogue.RENDEZVOUS}{{%s}})", duration(".Value"), otherwise="too long")
        + f".{_VERDICT}",
        unless=_UNLESS_PAUSED,
    ),
    _page(
        PageAlert.NEAR_TIMEOUT,
        "torch's watchdog is about to end the job.",
        f"An operation of {RUN} times out "
        + first(_TIME_LEFT, f"in {duration('.Value')}", otherwise="soon, or has timed out")
        + f".{_VERDICT}",
    ),
    _page(
        PageAlert.UNHEALTHY,
        "A worker is dead, frozen, overdue or reports an error.",
        f"""
        Rank {{{{ $labels.rank }}}} of {RUN} on {_ITS_ADDRESS}
        {{{{ if eq $labels.reason "dead" }}}}is dead.
        {{{{- else if eq $labels.reason "backend" }}}}reports a backend error.
        {{{{- else if eq $labels.reason "overdue" }}}}is past the deadline of a phase.
        {{{{- else }}}}has been frozen for longer than the threshold.
        {{{{- end }}}}{_VERDICT}""",
        only='rank!=""',
        keeps="rank, host, pod_key, reason",
        labels={"instance": _ITS_ADDRESS},
    ),
    _page(
        PageAlert.UNHEALTHY,
        "The job has failed.",
        f"{RUN} ended on a timeout or a lost connection.{_VERDICT}",
        only='rank=""',
        keeps="reason",
    ),
]
