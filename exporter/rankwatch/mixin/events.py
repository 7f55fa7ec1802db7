"""The alert for an agent that vanished, which a scheduler's ordinary actions must not set off."""

from rankwatch.catalogue import (
    EVENT_LABEL,
    JOB_INFO,
    LIVE_WORKERS,
    OWNER,
    RUN_LIVE_WORKERS,
    RUN_STOPPING,
    STUCK_AFTER,
)
from rankwatch.mixin.alert import Alert
from rankwatch.mixin.records import JOB

AGENT = f"{JOB}, instance"


def noted(events: str) -> str:
    """The notes in the targets directory, which agents leave before Slurm stops or kills them."""
    return f'up{{{EVENT_LABEL}=~"{events}"}}'


ALERTS = [
    Alert(
        "RankwatchAgentDown",
        "warning",
        # The first term supplies the labels. Earlier releases do not export them.
        f"""
        group by ({AGENT}, host, {", ".join(OWNER.split())}) (
          last_over_time({JOB_INFO}[15m]) or on ({AGENT}) last_over_time({RUN_LIVE_WORKERS}[15m])
        )
        and on ({AGENT}) (
          last_over_time({RUN_LIVE_WORKERS}[15m]) > 0
          and ignoring (run) (last_over_time({LIVE_WORKERS}[15m]) > 0 unless {LIVE_WORKERS})
        )
        unless on ({AGENT}) (last_over_time({RUN_STOPPING}[15m]) == 1 or {noted(".+")})
        """,
        "An agent vanished while its workers were running.",
        """
        The agent on {{ with (index $labels "host") }}{{ . }} at {{ end }}{{
        (index $labels "instance") }} no longer answers, and ranks of {{ (index $labels "run") }}
        {{- with (index $labels "user") }} (job {{ (index $labels "job_name") }} of {{ . }})
        {{- end }} were running there. The host may be lost, or the job was killed outright.
        Check whether the host is up. If it is not, restart the job without it.
        """,
        # Another of the job's agents, or else any at all.
        runbook_agent=f"topk(1, {STUCK_AFTER}{{%s}}) or on () topk(1, {STUCK_AFTER})",
        # This outlasts one missed scrape at an interval of a minute.
        hold="90s",
    )
]
