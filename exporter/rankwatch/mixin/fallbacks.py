"""The pages of jobs whose agents are of release 0.1.0, which leave the decision to the rules."""

from rankwatch.catalogue import JOB_INFO, STUCK_AFTER, PageAlert
from rankwatch.mixin.alert import Alert, duration, first
from rankwatch.mixin.pages import OUTSIDE
from rankwatch.mixin.records import (
    BLAMED,
    EXCUSED,
    FAILED,
    JOB,
    LATE_INIT,
    NEAR_TIMEOUT,
    STUCK,
    TIME_LEFT,
    UNHEALTHY,
    VERDICT_TEXT,
)

_RUN, _DURATION = "{{ $labels.run }}", duration("$value")
VERDICT = first(f"{VERDICT_TEXT}{{%s}}", " The verdict: {{ .Labels.summary }}.")
LEFT = first(f"{TIME_LEFT}{{%s}}", f" torch times out in {duration('.Value')}.")


def _page(name: PageAlert, expr: str, summary: str, description: str) -> Alert:
    return Alert(
        name.value,
        "critical",
        f"({expr})\nunless on ({JOB}) last_over_time({JOB_INFO}[20m])",
        summary,
        description,
        agent=f"{STUCK_AFTER}{{%s}}",
        labels={"origin": "unknown"},
    )


ALERTS = [
    _page(
        PageAlert.CULPRIT,
        BLAMED,
        "The job has stopped, and this rank is the cause.",
        f"In {_RUN}, "
        + first(
            f"{VERDICT_TEXT}{{%s}}",
            "{{ .Labels.summary }}.",
            otherwise="the culprit is rank {{ $labels.rank }}: {{ $labels.cause }}.",
        )
        + LEFT,
    ),
    _page(
        PageAlert.STUCK,
        f"max by ({JOB}) ({STUCK}) unless on ({JOB}) {EXCUSED}",
        "A collective is stuck.",
        f"Ranks of {_RUN} have waited {_DURATION} for a collective.{VERDICT}{OUTSIDE}{LEFT}",
    ),
    _page(
        PageAlert.INIT,
        f"max by ({JOB}) ({LATE_INIT}) unless on ({JOB}) {EXCUSED}",
        "The rendezvous does not finish.",
        f"Ranks of {_RUN} have been in init_process_group for {_DURATION}.{VERDICT}",
    ),
    _page(
        PageAlert.NEAR_TIMEOUT,
        NEAR_TIMEOUT,
        "torch's watchdog is about to end the job.",
        f"An operation of {_RUN} times out in {_DURATION}.{VERDICT}",
    ),
    _page(
        PageAlert.UNHEALTHY,
        f'{FAILED}{{reason=~"dead|backend"}}\nor {UNHEALTHY}\n'
        f'or max by ({JOB}, reason) ({FAILED}{{reason="aborted"}})\n'
        f'unless on ({JOB}) {FAILED}{{reason=~"dead|backend"}}',
        "A worker is dead, frozen, overdue or reports an error.",
        f"""
        {{{{ if eq $labels.reason "aborted" }}}}{_RUN} ended on a timeout or a lost connection.
        {{{{- else }}}}Rank {{{{ $labels.rank }}}} of {_RUN} on {{{{ index $labels "instance" }}}}
        {{{{ if eq $labels.reason "dead" }}}}is dead.
        {{{{- else if eq $labels.reason "backend" }}}}reports a backend error.
        {{{{- else if eq $labels.reason "overdue" }}}}is {_DURATION} past the deadline of a phase.
        {{{{- else }}}}has been frozen for {_DURATION}.
        {{{{- end }}}}{{{{ end }}}}{VERDICT}
        """,
    ),
]
