"""The warnings, and the rule file that holds them with the pages and the recording rules."""

import dataclasses
import textwrap

from rankwatch import catalogue
from rankwatch.catalogue import (
    COLLECTOR_SUCCESS,
    CURRENT_STATE,
    NO_PROGRESS,
    PAUSED,
    PHASE,
    STUCK_AFTER,
)
from rankwatch.mixin import events, evictions, fallbacks, pages, performance, records, summaries
from rankwatch.mixin.alert import RUN, Alert, duration, each, first, tidy
from rankwatch.mixin.fallbacks import LEFT, VERDICT
from rankwatch.mixin.records import (
    EXCUSED,
    FAILED,
    JOB,
    LATE_INIT,
    LONGEST_WAIT,
    OWNER,
    OWNERS,
    STATES,
    STUCK,
)
from rankwatch.mixin.settings import DEFAULTS, Settings

_DURATION = duration("$value")
_ANY_AGENT = f"{STUCK_AFTER}{{%s}}"

ALERTS = [
    *pages.ALERTS,
    Alert(
        "TorchWorkerUnhealthy",
        "warning",
        f"""
        max by ({JOB}, reason) ({FAILED}{{reason=~"restarting|vanished"}})
          unless on ({JOB}) {FAILED}{{reason=~"dead|backend|aborted"}}
        """,
        "A worker has ended, and the job may go on.",
        f"""
        A worker of {RUN}
        {{{{ if eq $labels.reason "restarting" }}}}failed, and the launcher has restarts left.
        {{{{- else }}}}is gone, and nothing says how it ended.{{{{ end }}}}{VERDICT}
        """,
        agent=_ANY_AGENT,
        is_lesser=True,
    ),
    Alert(
        "TorchJobStalled",
        "warning",
        f"max by ({JOB}) ({NO_PROGRESS})",
        "The job has stood still for far longer than is usual for it.",
        f"{RUN} has made no progress for {_DURATION}"
        + first(
            f"max({catalogue.LEARNED_THRESHOLD}{{%s}})",
            f", and its learned threshold is {duration('.Value')}",
        )
        + "."
        + first(f"topk(1, {NO_PROGRESS}{{%s}})", " So far, {{ .Labels.summary }}."),
        agent=f"topk(1, {NO_PROGRESS}{{%s}})",
    ),
    Alert(
        "TorchJobPaused",
        "warning",
        f"max by ({JOB}) ({STUCK} or {LATE_INIT}) and on ({JOB}) {EXCUSED}",
        "Ranks are waiting on a pause, or for a rank that is working.",
        f"Ranks of {RUN} have waited {_DURATION}."
        + each(f"topk(8, count by (phase) ({PHASE}{{%s}}))", " In progress: ", "phase")
        + VERDICT
        + LEFT,
        agent=f"{PAUSED}{{%s}} or on () {catalogue.EXCUSED}{{%s}}",
    ),
    Alert(
        "TorchJobIdle",
        "warning",
        f"""
        sum by ({JOB}) ({STATES}{{state="idle"}})
          unless on ({JOB}) (
            {STATES}{{state=~"initializing|running|stuck|failed"}}
            or last_over_time({STATES}{{state="stuck"}}[2m])
            or {LONGEST_WAIT}
            or {PAUSED}
          )
        """,
        "No rank waits for another, and none communicates.",
        f"No rank of {RUN} has made progress for its threshold.{VERDICT}",
        agent=_ANY_AGENT,
    ),
    *performance.ALERTS,
    *events.ALERTS,
    *evictions.ALERTS,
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
        f"{{{{ $labels.collector }}}} cannot be read on {{{{ $value }}}} of the ranks of {RUN}.",
        agent=f"{COLLECTOR_SUCCESS}{{%s}} == 0",
        hold="1m",
    ),
]


def _with_owner(alert: Alert) -> Alert:
    """Add the labels that say whose job it is, unless the expression keeps them itself."""
    if OWNER in alert.expr:
        return alert
    inner = textwrap.indent(tidy(alert.expr), "  ")
    joined = f"(\n{inner})\n* on ({JOB}) group_left ({OWNER})\n  topk by ({JOB}) (1, {OWNERS})"
    return dataclasses.replace(alert, expr=joined)


def rule_file(settings: Settings = DEFAULTS) -> dict[str, object]:
    """All rules are in one group, so they run in order. The pages need no other, and come first."""
    labels = {"labels": dict(sorted(settings.labels.items()))} if settings.labels else {}

    def recorded(exprs: dict[str, str]) -> list[dict[str, object]]:
        return [
            {"record": name, "expr": settings.select(tidy(expr)), **labels}
            for name, expr in exprs.items()
        ]

    paging = [alert.as_rule(settings) for alert in pages.ALERTS]
    warnings = [_with_owner(alert) for alert in ALERTS if alert not in pages.ALERTS]
    others = [alert.as_rule(settings) for alert in (*fallbacks.ALERTS, *warnings)]
    rules = [*paging, *recorded(records.RECORDS), *others, *recorded(summaries.RECORDS)]
    return {"groups": [{"name": "rankwatch", "rules": rules}]}
