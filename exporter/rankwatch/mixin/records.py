"""The recording rules for warnings, dashboards and the pages of 0.1.0. Each job has its threshold.

An evaluation costs as much as the series that it reads, so none reads a series for each rank and
group. Waits come from each host's sum of them. The sampled ranks' own series are read as well, so
that a hang shows even where Prometheus is set to keep only those.
"""

from rankwatch import catalogue
from rankwatch.catalogue import (
    CULPRIT,
    CURRENT_STATE,
    GROUP_INFO,
    GROUP_STUCK_AFTER,
    HOST_OLDEST,
    HOST_STALLED,
    HOST_TIME_LEFT,
    JOB_INFO,
    JOB_STALLED,
    LAST_PROGRESS,
    OLDEST,
    PAUSED,
    RENDEZVOUS,
    STRAGGLER_SCORE,
    STRAGGLER_THRESHOLD,
    STUCK_AFTER,
    SUSPECT,
    TIMEOUT,
    VERDICT,
    WAITING_AFTER,
    WORKER_HEALTHY,
    WORKER_INFO,
    WORKER_STATE,
    WORKER_UNHEALTHY,
)
from rankwatch.diagnosis.causes import Cause

# The same run name may be in use in another namespace or cluster.
JOB = "cluster, namespace, run"
OWNER = ", ".join(catalogue.OWNER.split())

# This matches ranks 0 to 99 and one in a hundred of the rest, for figures that ranks share.
SAMPLE = 'rank=~"[0-9]{1,2}|.*01"'

THRESHOLD = "run:rankwatch_stuck_after_seconds:min"
OWNERS = "run_user:torch_job_info:group"
RANKS = "run:torch_worker_info:count"
STATES = "run_state:torch_worker_state:count"
WAITING = "rank_group:torch_collective_waiting_seconds:max"
STALLED = "instance_group:torch_collective_stalled_seconds:max"
STUCK = "instance:torch_collective_stuck_seconds:max"
LONGEST_WAIT = "instance_group:torch_collective_waiting_seconds:max"
LEAST_LEFT = "instance_group:torch_collective_time_left_seconds:min"
LATE_INIT = "instance:torch_worker_rendezvous_stuck_seconds:max"
FAILED = "rank_reason:torch_worker_failed_seconds:last5m"
UNHEALTHY = "rank_reason:torch_worker_unhealthy_too_long_seconds:max"
TIME_LEFT = "run:torch_collective_time_left_seconds:min"
NEAR_TIMEOUT = "run:torch_collective_near_timeout_seconds:min"
NAMED = "rank_cause:torch_job_culprit:max"
VERDICT_TEXT = "run:torch_job_verdict:max"
PAUSES = "rank:torch_worker_paused:max"
BLAMED = "rank_cause:torch_job_culprit_unexcused:max"
EXCUSED = "run:torch_job_paused:max"
SLOW = "rank:torch_worker_straggler_score:nonzero"
RANK_HOURS_LOST = "rank_host:torch_worker_straggler_rank_hours:ratio"

_CULPRIT = f"{JOB}, rank, host, cause"
_SYMPTOM = f"({STUCK} or {LATE_INIT} or {UNHEALTHY} or {FAILED})"
_WORKER = f"{JOB}, instance, rank"
_HOST = f"{JOB}, instance, group"
_EXCUSABLE = "|".join(cause.value for cause in Cause if cause.info.excused_by_pause)
_NCCL = 'backend=~"nccl|xccl"'

# All but the first four are empty while nobody waits or lags, so they cost little storage.
RECORDS = {
    THRESHOLD: f"min by ({JOB}) ({STUCK_AFTER})",
    # One series for each job, for longer than any warning outlasts it. 0.1.0 exports no owner.
    OWNERS: f"""
        topk by ({JOB}) (1, group by ({JOB}, {OWNER}) (
          {JOB_INFO}
          or on ({JOB}) last_over_time({JOB_INFO}[20m])
          or on ({JOB}) last_over_time({STUCK_AFTER}[20m])
        ))
    """,
    STATES: f"count by ({JOB}, state) (group by ({JOB}, rank, state) ({CURRENT_STATE}))",
    # A rank that has moved is on two instances for a while.
    RANKS: f"count by ({JOB}) (group by ({JOB}, rank) ({WORKER_INFO}))",
    WAITING: f"max by ({_WORKER}, group) ({OLDEST}{{{SAMPLE}}} > {WAITING_AFTER})",
    # The lesser of the wait and the time without progress, so an early receive does not count.
    # Where the agent's own figure is kept, that decides: it also knows of background threads.
    STALLED: f"""
        max by ({_HOST}) (
          {HOST_STALLED}
          or
          {WAITING} - on ({_WORKER}, group) clamp_min(
            {WAITING} - on ({_WORKER}) group_left ()
              min by ({_WORKER}) ({LAST_PROGRESS}{{{SAMPLE}}}),
            0
          )
          unless on ({_HOST}) {HOST_STALLED}
          or
          {JOB_STALLED}
        )
    """,
    STUCK: f"""
        max by ({JOB}, instance) (
          {STALLED} > on ({JOB}, group) group_left () min by ({JOB}, group) ({GROUP_STUCK_AFTER})
          or
          (
            {STALLED} > on ({JOB}) group_left () {THRESHOLD}
            unless on ({JOB}, group) {GROUP_STUCK_AFTER}
          )
        )
    """,
    LONGEST_WAIT: f"max by ({_HOST}) ({HOST_OLDEST} or {WAITING} or {JOB_STALLED})",
    LEAST_LEFT: f"""
        min by ({_HOST}) (
          {HOST_TIME_LEFT} or {catalogue.JOB_TIME_LEFT}
          or
          {TIMEOUT}{{{SAMPLE}}} - on ({_WORKER}, group) group_left () {WAITING}
        )
    """,
    LATE_INIT: f"""
        max by ({JOB}, instance) ({RENDEZVOUS}) > on ({JOB}) group_left () {THRESHOLD}
    """,
    # A failed job's series go away within a minute, and the page must outlast them.
    FAILED: f"""
        max by ({JOB}, instance, rank, reason) (
          last_over_time({WORKER_UNHEALTHY}{{reason!~"gil|frozen|overdue"}}[5m])
          and ignoring (reason, state)
          last_over_time({WORKER_STATE}{{state="failed"}}[5m]) == 1
        )
    """,
    UNHEALTHY: f"""
        max by ({JOB}, instance, rank, reason) ({WORKER_UNHEALTHY}{{reason="overdue"}})
        or
        max by ({JOB}, instance, rank, reason) ({WORKER_UNHEALTHY}{{reason="frozen"}})
          > on ({JOB}) group_left () {THRESHOLD}
    """,
    TIME_LEFT: f"min by ({JOB}) ({LEAST_LEFT} > 0 and {LONGEST_WAIT} > 2)",
    # The older NCCL backend's watchdog counts from the enqueue. Gloo counts from the wait.
    NEAR_TIMEOUT: f"""
        min by ({JOB}) (
          clamp_min({LEAST_LEFT}, 0) < {LONGEST_WAIT} / 4
          and on ({_HOST})
          (
            {STALLED} > ({LEAST_LEFT} + {LONGEST_WAIT}) * 0.8
            or {HOST_TIME_LEFT}{{{_NCCL}}}
            or {GROUP_INFO}{{{_NCCL}, {SAMPLE}}}
          )
        )
    """,
    # Hosts are scraped at different times. So a suspect counts from the first symptom on, and a
    # culprit until the last: otherwise the symptom's own alert would be a second notification.
    NAMED: f"""
        max by ({_CULPRIT}) ({CULPRIT})
        or
        (
          (
            max by ({_CULPRIT}) ({SUSPECT})
            and on ({JOB}) ({STUCK} or {LATE_INIT} or {UNHEALTHY})
          )
          unless on ({JOB}) {CULPRIT}
        )
        or
        (
          ({NAMED} and on ({JOB}) {_SYMPTOM})
          unless on ({JOB}) ({CULPRIT} or {SUSPECT})
        )
    """,
    VERDICT_TEXT: f"""
        max by ({JOB}, summary, origin, advice) ({VERDICT})
        or
        (({VERDICT_TEXT} and on ({JOB}) {_SYMPTOM}) unless on ({JOB}) {VERDICT})
    """,
    # A host that is saving a checkpoint may well miss a scrape, which does not end the pause.
    PAUSES: f"""
        max by ({JOB}, rank) (
          {PAUSED} or (last_over_time({PAUSED}[150s]) unless on ({JOB}, instance) {STUCK_AFTER})
          or
          {catalogue.EXCUSED}
          or
          (last_over_time({catalogue.EXCUSED}[150s]) unless on ({JOB}, instance) {STUCK_AFTER})
        )
    """,
    # A rank that Prometheus can scrape is not unreachable: only the agents have lost contact.
    BLAMED: f"""
        {NAMED}{{cause!~"{_EXCUSABLE}|unreachable"}}
        or
        ({NAMED}{{cause="unreachable"}} unless on ({JOB}, rank) {WORKER_HEALTHY})
        or
        ({NAMED} and on ({JOB}, rank) {UNHEALTHY})
        or
        ({NAMED}{{cause!="unreachable"}} unless on ({JOB}, rank) {PAUSES})
    """,
    EXCUSED: f"max by ({JOB}) ({PAUSES}) unless on ({JOB}) {BLAMED}",
    SLOW: f"max by ({_WORKER}) ({STRAGGLER_SCORE} > 0)",
    RANK_HOURS_LOST: f"""
        max by ({JOB}, rank, host) (
          {WORKER_INFO} * on ({_WORKER}) group_left () ({SLOW} > {STRAGGLER_THRESHOLD})
        )
        * on ({JOB}) group_left () {RANKS}
    """,
}
