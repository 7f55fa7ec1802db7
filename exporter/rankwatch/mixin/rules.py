"""The alerts, and the rule file that holds them with the recording rules."""

from __future__ import annotations

from rankwatch import catalogue
from rankwatch.catalogue import (
    COLLECTOR_SUCCESS,
    CULPRIT,
    CURRENT_STATE,
    LAST_PROGRESS,
    PAUSED,
    PHASE,
    STUCK_AFTER,
)
from rankwatch.mixin import events, records, summaries
from rankwatch.mixin.alert import Alert, each, first, tidy
from rankwatch.mixin.records import (
    BLAMED,
    EXCUSED,
    FAILED,
    JOB,
    LATE_INIT,
    LONGEST_WAIT,
    NEAR_TIMEOUT,
    RANK_HOURS_LOST,
    SAMPLE,
    SLOW,
    STALLED,
    STATES,
    STUCK,
    TIME_LEFT,
    UNHEALTHY,
    VERDICT_TEXT,
    WAITING,
)
from rankwatch.mixin.settings import DEFAULTS, Settings

_RUN = "{{ $labels.run }}"
_DURATION = '{{ printf "%.0f" $value | humanizeDuration }}'
_ANY_AGENT = f"{STUCK_AFTER}{{%s}}"
_UNRECORDED = f"{catalogue.JOB_STALLED}{{%s}}"
_VERDICT = first(f"{VERDICT_TEXT}{{%s}}", " The verdict: {{ .Labels.summary }}.")
_LEFT = first(
    f"{TIME_LEFT}{{%s}}",
    ' torch times out in {{ printf "%.0f" .Value | humanizeDuration }}.',
)
_OUTSIDE = each(
    f'topk(8, max by (rank) ({CURRENT_STATE}{{%[1]s, state="idle"}} or '
    f"{LAST_PROGRESS}{{%[1]s, {SAMPLE}}} unless on (rank) {WAITING}{{%[1]s}}))",
    " In no collective: ",
    "rank",
)


def _previous(*records: str) -> str:
    """As of the previous evaluation, whatever the interval."""
    return "(" + " or ".join(f"{record} offset 1ms" for record in records) + ")"


# Alertmanager gets each rule's alerts separately. If a page resolved before an alert that it
# inhibits, that alert could be sent as a second page. So the first two last one more evaluation.
ALERTS = [
    Alert(
        "TorchRankCulprit",
        "critical",
        f"""
        {BLAMED}
        or
        {_previous(BLAMED)}
          and on ({JOB}) {_previous(STUCK, NEAR_TIMEOUT, LATE_INIT, UNHEALTHY, FAILED)}
          unless on ({JOB}) {BLAMED}
        """,
        "The job has stopped, and this rank is the cause.",
        f"In {_RUN}, "
        + first(
            f"{VERDICT_TEXT}{{%[1]s}} or on () {_previous(VERDICT_TEXT + '{%[1]s}')}",
            "{{ .Labels.summary }}.",
            otherwise="the culprit is rank {{ $labels.rank }}: {{ $labels.cause }}.",
        )
        + _LEFT,
        agent=f"{CULPRIT}{{%[1]s}} or on () {STUCK_AFTER}{{%[1]s}}",
    ),
    Alert(
        "TorchCollectiveStuck",
        "critical",
        f"""
        max by ({JOB}) ({STUCK}) unless on ({JOB}) {EXCUSED}
        or
        max by ({JOB}) {_previous(STUCK)}
          and on ({JOB}) {_previous(NEAR_TIMEOUT, UNHEALTHY)}
          unless on ({JOB}) {_previous(EXCUSED, BLAMED)}
        """,
        first(_UNRECORDED, "The job is stuck.", otherwise="A collective is stuck."),
        f"Ranks of {_RUN} have waited {_DURATION}"
        + first(_UNRECORDED, "", otherwise=" for a collective")
        + f".{_VERDICT}{_OUTSIDE}{_LEFT}",
        agent=f"{STUCK}{{%s}}",
    ),
    Alert(
        "TorchCollectiveNearTimeout",
        "critical",
        NEAR_TIMEOUT,
        "torch's watchdog is about to end the job.",
        f"An operation of {_RUN} times out in {_DURATION}.{_VERDICT}",
        agent=f"topk(1, {STALLED}{{%s}})",
    ),
    Alert(
        "TorchInitStuck",
        "critical",
        f"max by ({JOB}) ({LATE_INIT}) unless on ({JOB}) {EXCUSED}",
        "The rendezvous does not finish.",
        f"Ranks of {_RUN} have been in init_process_group for {_DURATION}.{_VERDICT}",
        agent=f"{LATE_INIT}{{%s}}",
    ),
    Alert(
        "TorchWorkerUnhealthy",
        "critical",
        f"""
        {FAILED}{{reason=~"dead|backend"}}
        or
        {UNHEALTHY}
        or
        max by ({JOB}, reason) ({FAILED}{{reason="aborted"}})
          unless on ({JOB}) {FAILED}{{reason=~"dead|backend"}}
        """,
        "A worker is dead, frozen, overdue or reports an error.",
        f"""
        {{{{ if eq $labels.reason "aborted" }}}}{_RUN} ended on a timeout or a lost connection.
        {{{{- else }}}}Rank {{{{ $labels.rank }}}} of {_RUN} on {{{{ $labels.instance }}}}
        {{{{ if eq $labels.reason "dead" }}}}is dead.
        {{{{- else if eq $labels.reason "backend" }}}}reports a backend error.
        {{{{- else if eq $labels.reason "overdue" }}}}is {_DURATION} past the deadline of a phase.
        {{{{- else }}}}has been frozen for {_DURATION}.
        {{{{- end }}}}{{{{ end }}}}{_VERDICT}
        """,
        agent=_ANY_AGENT,
    ),
    Alert(
        "TorchWorkerUnhealthy",
        "warning",
        f"""
        max by ({JOB}, reason) ({FAILED}{{reason=~"restarting|vanished"}})
          unless on ({JOB}) {FAILED}{{reason=~"dead|backend|aborted"}}
        """,
        "A worker has ended, and the job may go on.",
        f"""
        A worker of {_RUN}
        {{{{ if eq $labels.reason "restarting" }}}}failed, and the launcher has restarts left.
        {{{{- else }}}}is gone, and nothing says how it ended.{{{{ end }}}}{_VERDICT}
        """,
        agent=_ANY_AGENT,
        is_lesser=True,
    ),
    Alert(
        "TorchJobPaused",
        "warning",
        f"max by ({JOB}) ({STUCK} or {LATE_INIT}) and on ({JOB}) {EXCUSED}",
        "Ranks are waiting on a pause, or for a rank that is working.",
        f"Ranks of {_RUN} have waited {_DURATION}."
        + each(f"topk(8, count by (phase) ({PHASE}{{%s}}))", " In progress: ", "phase")
        + _VERDICT
        + _LEFT,
        agent=f"{PAUSED}{{%[1]s}} or on () {catalogue.EXCUSED}{{%[1]s}}",
    ),
    Alert(
        "TorchJobIdle",
        "warning",
        f"""
        sum by ({JOB}) ({STATES}{{state="idle"}})
          unless on ({JOB}) (
            {STATES}{{state=~"initializing|running|stuck|failed"}}
            or {LONGEST_WAIT}
            or {PAUSED}
          )
        """,
        "No rank waits for another, and none communicates.",
        f"No rank of {_RUN} has made progress for its threshold.{_VERDICT}",
        agent=_ANY_AGENT,
    ),
    Alert(
        "TorchStraggler",
        "warning",
        RANK_HOURS_LOST,
        "One rank slows the rest.",
        f"""
        The other ranks of {_RUN} wait for rank {{{{ $labels.rank }}}} on {{{{ $labels.host }}}},
        which loses {{{{ printf "%.2f" $value }}}} rank-hours per hour.
        """,
        agent=f"topk(1, {SLOW}{{%s}})",
        hold="6s",
    ),
    *events.ALERTS,
    Alert(
        "RankwatchBlind",
        "warning",
        f"""
        count by ({JOB}, collector) (
          {COLLECTOR_SUCCESS} == 0
          unless ignoring (collector, state) {CURRENT_STATE}{{state=~"gil|frozen"}}
        )
        """,
        "The recorder is off, or a collector keeps failing.",
        f"{{{{ $labels.collector }}}} cannot be read on {{{{ $value }}}} of the ranks of {_RUN}.",
        agent=f"{COLLECTOR_SUCCESS}{{%s}} == 0",
        hold="1m",
    ),
]


def rule_file(settings: Settings = DEFAULTS) -> dict[str, object]:
    """All rules are in one group, so they run in order and an alert sees fresh recorded series."""
    labels = {"labels": dict(sorted(settings.labels.items()))} if settings.labels else {}

    def recorded(exprs: dict[str, str]) -> list[dict[str, object]]:
        return [
            {"record": name, "expr": settings.select(tidy(expr)), **labels}
            for name, expr in exprs.items()
        ]

    alerts = [alert.as_rule(settings) for alert in ALERTS]
    rules = [*recorded(records.RECORDS), *alerts, *recorded(summaries.RECORDS)]
    return {"groups": [{"name": "rankwatch", "rules": rules}]}
