"""The Prometheus rules. They read each job's threshold from its own series."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Literal

from rankwatch.catalogue import (
    GROUP_STUCK_AFTER,
    IN_FLIGHT,
    LAST_PROGRESS,
    LIVE_WORKERS,
    OLDEST,
    STUCK_AFTER,
    WORKER_STATE,
    WORKER_UNHEALTHY,
)
from rankwatch.options import DEFAULT_PORT

# The same run name may be in use in another namespace or cluster.
JOB = "cluster, namespace, run"

THRESHOLD = "run:rankwatch_stuck_after_seconds:min"
STUCK = "rank_group:torch_collective_stuck_seconds:max"
FAILED = "rank_reason:torch_worker_failed_seconds:last5m"

# Templates. A run's name is the user's text, so it is quoted for PromQL and escaped for URLs.
_THIS_JOB = (
    '{{ $job := printf "cluster=%q,namespace=%q,run=%q" '
    "$labels.cluster $labels.namespace $labels.run }}"
)


@dataclass(frozen=True)
class Alert:
    name: str
    severity: Literal["critical", "warning"]
    expr: str
    summary: str
    description: str
    agent: str | None = None
    """A query for series of the agent to ask, with ``%s`` for the job's matchers."""
    hold: str | None = None
    annotations: dict[str, str] = field(default_factory=dict)

    def as_rule(self) -> dict[str, object]:
        annotations = {"summary": self.summary, "description": _one_line(self.description)}
        if self.agent:
            annotations |= _links(self.agent)
        return {
            "alert": self.name,
            "expr": _tidy(self.expr),
            **({"for": self.hold} if self.hold else {}),
            "labels": {"severity": self.severity},
            "annotations": annotations | self.annotations,
        }


def _tidy(expr: str) -> str:
    return textwrap.dedent(expr).strip() + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _links(agent: str) -> dict[str, str]:
    """Commands for the agent's own host, where no token is needed."""
    found = f"{_THIS_JOB}{{{{ with printf `{agent}` $job | query }}}}"
    found += '{{ $agent := sortByLabel "instance" . | first | label "instance" }}'
    port = f'{{{{ or (reReplaceAll "^.*?(:([0-9]+))?$" "$2" $agent) "{DEFAULT_PORT}" }}}}'
    host = '{{ reReplaceAll ":[0-9]+$" "" $agent }}'
    curl = f"curl 'http://localhost:{port}/%s?run={{{{ urlquery $labels.run }}}}'"
    where = f"  # on {host}, through ssh or kubectl exec"
    return {
        "status_url": f"{found}http://{{{{ $agent }}}}/{{{{ end }}}}",
        "stacks": f"{found}{curl % 'stacks'}{where}{{{{ end }}}}",
        "trace": f"{found}{curl % 'trace'}{where}{{{{ end }}}}",
    }


RECORDS = {
    THRESHOLD: f"min by ({JOB}) ({STUCK_AFTER})",
    # Empty on a healthy job. A receive posted early is old too, but its rank makes progress.
    STUCK: f"""
        max by ({JOB}, instance, rank, group) (
          (
            {OLDEST} > on ({JOB}, group) group_left ()
              min by ({JOB}, group) ({GROUP_STUCK_AFTER})
            and
            {OLDEST} * 0 + ignoring (group) group_left () {LAST_PROGRESS}
              > on ({JOB}, group) group_left () min by ({JOB}, group) ({GROUP_STUCK_AFTER})
          )
          or
          (
            {OLDEST} > on ({JOB}) group_left () {THRESHOLD}
            and ignoring (group)
            {LAST_PROGRESS} > on ({JOB}) group_left () {THRESHOLD}
            unless on ({JOB}, group) {GROUP_STUCK_AFTER}
          )
        )
    """,
    # A failed job's series go away within a minute, and the page must outlast them.
    FAILED: f"""
        max by ({JOB}, instance, rank, reason) (
          last_over_time({WORKER_UNHEALTHY}{{reason!~"gil|frozen"}}[5m])
          and ignoring (reason, state)
          last_over_time({WORKER_STATE}{{state="failed"}}[5m]) == 1
        )
    """,
}

_ABSENT = f"topk(8, sum by (rank) ({IN_FLIGHT}{{%s}}) == 0)"
_WORKER = f"{WORKER_STATE}{{%s}}"

ALERTS = [
    Alert(
        "TorchCollectiveStuck",
        "critical",
        f"max by ({JOB}) ({STUCK})",
        "A collective is stuck.",
        f"""
        {_THIS_JOB}Ranks of {{{{ $labels.run }}}} have waited
        {{{{ printf "%.0f" $value | humanizeDuration }}}} for a collective.
        {{{{- with printf `{_ABSENT}` $job | query }}}} In no collective:
        {{{{- range $i, $s := sortByLabel "rank" . }}}}{{{{ if $i }}}},{{{{ end }}}}
        rank {{{{ $s.Labels.rank }}}}{{{{ end }}}}.{{{{ end }}}}
        """,
        agent=f"{STUCK}{{%s}}",
    ),
    Alert(
        "TorchWorkerUnhealthy",
        "critical",
        f"""
        {FAILED}{{reason=~"dead|backend"}}
        or
        max by ({JOB}, instance, rank, reason) ({WORKER_UNHEALTHY}{{reason="frozen"}})
          > on ({JOB}) group_left () {THRESHOLD}
        or
        max by ({JOB}, reason) ({FAILED}{{reason="aborted"}})
          unless on ({JOB}) {FAILED}{{reason=~"dead|backend"}}
        """,
        "A worker is dead, frozen or reports an error.",
        """
        {{ if eq $labels.reason "aborted" }}{{ $labels.run }} ended on a timeout or a lost
        connection, and no rank is known to have died first.
        {{- else }}Rank {{ $labels.rank }} of {{ $labels.run }} on {{ $labels.instance }}
        {{ if eq $labels.reason "dead" }}is dead.
        {{- else if eq $labels.reason "backend" }}reports a backend error.
        {{- else }}has been frozen for {{ printf "%.0f" $value | humanizeDuration }}.
        {{- end }}{{ end }}
        """,
        agent=_WORKER,
    ),
    Alert(
        "TorchWorkerUnhealthy",
        "warning",
        f"""
        max by ({JOB}, reason) ({FAILED}{{reason=~"restarting|vanished"}})
          unless on ({JOB}) {FAILED}{{reason=~"dead|backend|aborted"}}
        """,
        "A worker has ended, and the job may go on.",
        """
        A worker of {{ $labels.run }}
        {{ if eq $labels.reason "restarting" }}failed, and the launcher has restarts left.
        {{- else }}is gone, and nothing says how it ended.{{ end }}
        """,
        agent=_WORKER,
    ),
    Alert(
        "RankwatchAgentDown",
        "warning",
        f"""
        count by ({JOB}, instance) (
          last_over_time({WORKER_STATE}{{state!~"exited|failed"}}[15m]) == 1
          and ignoring (run, rank, state)
          (last_over_time({LIVE_WORKERS}[15m]) > 0 unless {LIVE_WORKERS})
        )
        """,
        "An agent vanished while its workers were running.",
        """
        The agent on {{ $labels.instance }} no longer answers, and {{ $value }} of the ranks of
        {{ $labels.run }} were running there. The host may be lost, or the job was killed outright.
        """,
        # Longer than one missed scrape at an interval of a minute.
        hold="90s",
    ),
]


def rule_file() -> dict[str, object]:
    """One group: its rules run in order, so an alert sees what was recorded a moment before."""
    records = [{"record": name, "expr": _tidy(expr)} for name, expr in RECORDS.items()]
    rules = [*records, *(alert.as_rule() for alert in ALERTS)]
    return {"groups": [{"name": "rankwatch", "rules": rules}]}
