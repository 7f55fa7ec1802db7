"""Recording rules that sum a job up for the dashboards. They run after the alerts' own.

They are by job, group or host, or else cut to a few ranks, so that no graph of a large job has to
read the history of all its ranks.
"""

from collections.abc import Iterable
from enum import IntEnum

from rankwatch import catalogue
from rankwatch.catalogue import (
    CULPRIT,
    CURRENT_STATE,
    EVENT,
    EVICTED,
    FAULTY_HOST,
    HOST_IN_FLIGHT,
    NO_PROGRESS,
    RUN_LIVE_WORKERS,
    RUN_STOPPING,
    SLOWDOWN,
    STRAGGLER_SCORE,
    UNSCORED,
    VERDICT,
    WORKER_INFO,
    WORKER_STATE,
)
from rankwatch.mixin import evictions
from rankwatch.mixin.events import AGENT, noted
from rankwatch.mixin.records import (
    BLAMED,
    EXCUSED,
    FAILED,
    JOB,
    LATE_INIT,
    LONGEST_WAIT,
    NAMED,
    RANK_HOURS_LOST,
    RANKS,
    SAMPLE,
    SLOW,
    STATES,
    STUCK,
    UNHEALTHY,
    VERDICT_TEXT,
)


class Status(IntEnum):
    """The values of ``STATUS``, from the least urgent to the most."""

    EVICTED = -3
    CANCELLED = -2
    SUSPENDED = -1
    FINISHED = 0
    FINE = 1
    STARTING = 2
    SLOW = 3
    IDLE = 4
    PAUSED = 5
    LOST = 6
    FAILED = 7
    STUCK = 8


MAX_RANKS = 20
MAX_STRAGGLERS = 5

STATUS = "run:torch_job_status:code"
SUMMARY = "run_summary:torch_job_status:timestamp"
WORST = "rank_state:torch_worker_concern:topk"
BLAME = "rank_cause:torch_job_blame:timestamp"
FAULT = "host_origin:torch_job_faulty_host:timestamp"
FAILURE = "run_origin:torch_job_failure_start:timestamp"
EPISODE = "host_role:torch_job_blame_start:timestamp"
SLOWEST = "rank:torch_worker_straggler_score:topk"
SLOWNESS = "run:torch_worker_straggler_score:max"
STEP_RATE = "run:torch_worker_steps_per_second:avg"
STEP_TIME = "run:torch_worker_step_seconds:avg"
USUAL_STEP = "run:torch_job_usual_step_seconds:max"
LEARNED_THRESHOLD = "run:rankwatch_learned_threshold_seconds:max"
UNEVEN_WORK = "run:torch_job_uneven_work_ratio:max"
ACTIVITIES = "run_activity:torch_worker_time_seconds:ratio_rate3m"
COUNTED = "run_since:torch_job_rank_seconds:max"
LOST = "run_since_cause:torch_job_lost_seconds:max"
LOST_SHARE = "run_cause:torch_job_lost_seconds:ratio_delta5m"
BYTE_RATE = "run:torch_collective_bytes:rate5m"
GROUPS = "group:torch_process_group_info:max"
GROUP_OLDEST = "group:torch_collective_oldest_in_flight_seconds:max"
GROUP_IN_FLIGHT = "group:torch_collectives_in_flight:sum"
GROUP_COMPLETED = "group:torch_collectives_completed:avg_irate"
GROUP_WAITED = "group:torch_collective_wait_seconds:avg_irate"


def labelled(expr: str, label: str, text: str, source: str = "", pattern: str = "") -> str:
    return f'label_replace({expr}, "{label}", "{text}", "{source}", "{pattern}")'


def _either(terms: Iterable[str], operator: str = "or") -> str:
    """Where several terms have a series, the first wins. The lines fit into a rule's text below."""
    line = "\n" + " " * 12
    return line + f"{line}{operator} ".join(terms) + line[:-2]


def _in(states: str) -> str:
    return f'{STATES}{{state=~"{states}"}}'


def _is(status: Status) -> str:
    return f"{STATUS} == {status:d}"


_ALIVE = f'{STATES}{{state!~"exited|failed"}}'
_SYMPTOM = f"({STUCK} or {LATE_INIT} or {UNHEALTHY})"
# A job's last state is served for a scrape or two, which the rules may well miss. So its ending is
# looked up afterwards, once: a later look would see only the hosts that left last.
_JUST_GONE = f"{STATUS} > {Status.FINISHED:d} != {Status.FAILED:d} != {Status.LOST:d}"
_CANCELLED = f'{EVENT}{{event="cancelled"}}'
# Prometheus may find a note after the job has gone, and drop it only after the job's ending.
_HAS_NO_ENDING = (
    f"last_over_time({STATUS}[5m]) >= {Status.SUSPENDED:d}"
    f" != {Status.FINISHED:d} != {Status.FAILED:d}"
)
_WAS_CANCELLED = (
    f"(last_over_time({_CANCELLED}[5m]) and on ({AGENT}) last_over_time({RUN_STOPPING}[5m]) == 1"
    f" or {noted('cancelled')} and on ({AGENT}) last_over_time({RUN_LIVE_WORKERS}[5m]))"
    f" and on ({JOB}) {_HAS_NO_ENDING} unless on ({JOB}) {STATES}"
)
_LAST_EXITED = f'max by ({JOB}, rank) (last_over_time({WORKER_STATE}{{state="exited"}}[5m]))'
_STATUSES = [
    (Status.FAILED, f"{_in('failed')} or ({FAILED} unless on ({JOB}) {_ALIVE})"),
    (
        Status.PAUSED,
        f"({STUCK} or {LATE_INIT}) and on ({JOB}) {EXCUSED} unless on ({JOB}) {UNHEALTHY}",
    ),
    (Status.STUCK, f"({_SYMPTOM} or {BLAMED} and on ({JOB}) {CULPRIT}) and on ({JOB}) {_ALIVE}"),
    (Status.SUSPENDED, f'{EVENT}{{event="suspended"}} unless on ({JOB}) {_in("running")}'),
    (Status.PAUSED, f"{EXCUSED} and on ({JOB}) {_ALIVE} unless on ({JOB}) {_in('running')}"),
    (Status.STARTING, _in("initializing")),
    (Status.IDLE, f"{_ALIVE} unless on ({JOB}) {_in('running')}"),
    (Status.IDLE, f"{NO_PROGRESS} and on ({JOB}) {_ALIVE}"),
    (Status.SLOW, f"{RANK_HOURS_LOST} or {SLOWDOWN}"),
    (Status.FINE, _ALIVE),
    (Status.EVICTED, f"last_over_time({EVICTED}[2m]) and on ({JOB}) ({STATES} or {_JUST_GONE})"),
    (Status.CANCELLED, f"{_CANCELLED} or ({_WAS_CANCELLED})"),
    (Status.FINISHED, STATES),
    (Status.FINISHED, f"min by ({JOB}) ({_LAST_EXITED}) == 1 and on ({JOB}) {_JUST_GONE}"),
    (Status.SUSPENDED, f"{noted('suspended')} and on ({JOB}) {_HAS_NO_ENDING}"),
    (Status.LOST, _JUST_GONE),
]
_SENTENCES = {
    Status.EVICTED: "one of the job's pods was evicted or deleted",
    Status.CANCELLED: "the job was told to stop, as by scancel, a time limit or a requeue",
    Status.SUSPENDED: "the job was suspended, and has not run since",
    Status.FINISHED: "every rank has ended cleanly",
    Status.FINE: "the job is making progress",
    Status.STARTING: "ranks are in init_process_group",
    Status.SLOW: "steps take longer than is usual for this job",
    Status.IDLE: "no rank is making progress",
    Status.PAUSED: "the job is in a known pause",
    Status.LOST: "the job's agents stopped answering while its ranks were running",
    Status.FAILED: "a rank has failed, and no agent has given a verdict",
    Status.STUCK: "ranks are stuck, and no agent has given a verdict",
}
_STRAGGLER = labelled(
    f'label_join(topk by ({JOB}) (1, {RANK_HOURS_LOST}), "summary", " on ", "rank", "host")',
    "summary",
    "the other ranks wait for rank $1",
    "summary",
    "(.*)",
)
_SLOWER = labelled(
    f'topk by ({JOB}) (1, {SLOWDOWN}{{activity!=""}})',
    "summary",
    "steps take longer than is usual for this job; the activity that grew most is $1",
    "activity",
    "(.+)",
)
_EVICTED_POD = labelled(
    f"topk by ({JOB}) (1, {evictions.PODS})",
    "summary",
    "the pod $1 was evicted or deleted",
    "pod",
    "(.+)",
)
_SUMMARY_SOURCES = [
    # The alerts keep a failure's sentence for minutes, even where the job is running again.
    f"topk by ({JOB}) (1, {VERDICT_TEXT}) and on ({JOB}) "
    f"({STATUS} >= {Status.IDLE:d} or {STATUS} > {Status.FINISHED:d} and on ({JOB}) {VERDICT})",
    # This looks back further than FAILED does, so the generic sentence never replaces the verdict.
    f'topk by ({JOB}) (1, last_over_time({VERDICT}{{status="failed"}}[10m]))'
    f" and on ({JOB}) {_is(Status.FAILED)}",
    f"{_EVICTED_POD} and on ({JOB}) {_is(Status.EVICTED)}",
    f"{_STRAGGLER} and on ({JOB}) {_is(Status.SLOW)}",
    f"{_SLOWER} and on ({JOB}) {_is(Status.SLOW)}",
    f"topk by ({JOB}) (1, {NO_PROGRESS}) and on ({JOB}) {_is(Status.IDLE)}",
    *(labelled(_is(status), "summary", sentence) for status, sentence in _SENTENCES.items()),
]

_PRIORITIES = {
    "culprit": (NAMED, 4),
    "straggler": (RANK_HOURS_LOST, 2),
    "chosen": (WORST, 1e-7),
    "low": (f'{WORKER_INFO}{{rank=~"1?[0-9]"}}', 1e-8),
}
_PRIORITY = _either(
    labelled(f"group by ({JOB}, rank) ({ranks}) * {weight:g}", "claim", name)
    for name, (ranks, weight) in _PRIORITIES.items()
)

_RARITY = f'max by ({JOB}, state) (1 / {STATES}{{state!="running"}} or {STATES} * 0)'
_SLOW = labelled(RANK_HOURS_LOST, "cause", "straggler")
_BLAMED_RANKS = f"group by ({JOB}, rank, host, cause) ({BLAMED} or {_SLOW})"
_FIRST_ON_NODE = f'{WORKER_INFO}{{node!="", local_rank=~"0|"}}'
# A blame keeps its first node: a pod that moves keeps its name, and its new node is innocent.
_NODES = _either(
    [
        f"group by ({JOB}, host, node) ({BLAME} or {FAULT}) * 3",
        f"group by ({JOB}, host, node) ({_FIRST_ON_NODE}) * 2",
        f"group by ({JOB}, host, node) (last_over_time({_FIRST_ON_NODE}[15m]))",
    ]
)
_OF_STRAGGLERS = labelled(BLAME + '{cause="straggler"}', "role", "straggler")
# A culprit alone is no evidence against its host, since most are a script's mistake.
_ROLES = f"{labelled(FAULT, 'role', 'culprit')} or {_OF_STRAGGLERS}"
_BLAMED_HOSTS = f"group by ({JOB}, host, role) ({labelled(_ROLES, 'host', '$1', 'node', '(.+)')})"
_PAGED = f"group by ({JOB}, origin) (min by ({JOB}, origin, page) ({catalogue.PAGE}) == 1)"
# A failure that the launcher restarts is no page, but counts too.
_FAILURES = f'({_PAGED} or on ({JOB}) group by ({JOB}, origin) ({VERDICT}{{status="failed"}}))'


def _with_node(expr: str, labels: str) -> str:
    return f"""
        time() * group by ({JOB}, {labels}, node) (
          {expr}
          * on ({JOB}, host) group_left (node) topk by ({JOB}, host) (1, {_NODES})
          or on ({JOB}, {labels})
          {expr}
        )
    """


def _episode(record: str, current: str, labels: str) -> str:
    """The value is when the episode began, so its changes count episodes. A gap of 5m ends one."""
    return f"""
        max by ({JOB}, {labels}) (last_over_time({record}[5m])) and {current}
        or
        time() * {current}
    """


def _sampled(metric: catalogue.Metric) -> str:
    return f"{metric}{{{SAMPLE}}}"


def _by_group(operation: str, expr: str) -> str:
    """Aggregate by group. A group with no member among the sampled ranks has no description."""
    return f"""
        {operation} by ({JOB}, group) ({expr})
        * on ({JOB}, group) group_left (desc) (
          {GROUPS} or on ({JOB}, group) group by ({JOB}, group) ({LONGEST_WAIT})
        )
    """


_TIME_SPENT = f"rate({_sampled(catalogue.TIME_SPENT)}[3m])"

RECORDS = {
    STATUS: _either(f"group by ({JOB}) ({expr}) * {status:d}" for status, expr in _STATUSES),
    # One series for each job. Its value tells a dashboard which sentence was the last.
    SUMMARY: f"""
          time() * group by ({JOB}, summary, origin, advice) (
            {_either(_SUMMARY_SOURCES, f"or on ({JOB})")}
          )
    """,
    # Culprits, stragglers, and then the rarest states, since the odd rank out is the one to see.
    # Ties go to those that were chosen before, so that the choice holds still, and to low ranks.
    WORST: f"""
        topk by ({JOB}) ({MAX_RANKS},
          (
            max by ({JOB}, rank, state) (
              {CURRENT_STATE} * on ({JOB}, rank) group_left () sum by ({JOB}, rank) ({_PRIORITY})
            )
            or max by ({JOB}, rank, state) (
              topk by ({JOB}, state) ({MAX_RANKS}, {CURRENT_STATE}{{state!="running"}}) * 0
            )
          )
          + on ({JOB}, state) group_left () {_RARITY}
        )
    """,
    BLAME: _with_node(_BLAMED_RANKS, "rank, host, cause"),
    FAULT: _with_node(f"group by ({JOB}, host, origin) ({FAULTY_HOST})", "host, origin"),
    EPISODE: _episode(EPISODE, _BLAMED_HOSTS, "host, role"),
    FAILURE: _episode(FAILURE, _FAILURES, "origin"),
    SLOWEST: f"topk by ({JOB}) ({MAX_STRAGGLERS}, max by ({JOB}, rank) ({SLOW}))",
    # A 0 would also speak for the ranks that have no score.
    SLOWNESS: f"""
        max by ({JOB}) ({SLOW} or {_sampled(STRAGGLER_SCORE)} unless on ({JOB}) {UNSCORED})
    """,
    UNEVEN_WORK: f"max by ({JOB}) ({catalogue.UNEVEN_WORK})",
    ACTIVITIES: f"""
        sum by ({JOB}, activity) ({_TIME_SPENT})
        / on ({JOB}) group_left () (sum by ({JOB}) ({_TIME_SPENT}) > 0)
    """,
    # These two stay one series when another agent takes over, or the job moves to other hosts.
    COUNTED: f"max by ({JOB}, since) ({catalogue.COUNTED})",
    LOST: f"""
        max by ({JOB}, since, cause) (
          {catalogue.LOST} * on ({JOB}, instance) group_left (since)
          topk by ({JOB}, instance) (1, group by ({JOB}, instance, since) ({catalogue.COUNTED}))
        )
    """,
    # The next leader may go on from a copy that is seconds old, which rate would take for a reset.
    LOST_SHARE: f"""
        clamp(
          sum by ({JOB}, cause) (delta({LOST}[5m]))
          / on ({JOB}) group_left () (sum by ({JOB}) (delta({COUNTED}[5m])) > 0),
          0, 1
        )
        and on ({JOB}) {COUNTED}
    """,
    STEP_TIME: f"avg by ({JOB}) ({_sampled(catalogue.STEP_SECONDS)})",
    USUAL_STEP: f"max by ({JOB}) ({catalogue.USUAL_STEP})",
    LEARNED_THRESHOLD: f"max by ({JOB}) ({catalogue.LEARNED_THRESHOLD})",
    STEP_RATE: f"avg by ({JOB}) ({_sampled(catalogue.STEP_RATE)})",
    BYTE_RATE: f"""
        avg by ({JOB}) (sum by ({JOB}, rank) (rate({_sampled(catalogue.BYTES)}[5m])))
        * on ({JOB}) {RANKS}
    """,
    GROUPS: f"""
        topk by ({JOB}, group) (1, group by ({JOB}, group, desc) ({_sampled(catalogue.GROUP_INFO)}))
    """,
    # The series without a group is the wait that is not recorded.
    GROUP_OLDEST: _by_group("max", f"{LONGEST_WAIT} or {_sampled(catalogue.OLDEST)}"),
    # A host outside the sample counts only while it waits.
    GROUP_IN_FLIGHT: _by_group(
        "sum",
        f"{HOST_IN_FLIGHT} or on ({JOB}, instance, group) {_sampled(catalogue.IN_FLIGHT)}",
    ),
    # The window fits a scrape a minute, and irate still shows a stop at the next scrape.
    GROUP_COMPLETED: _by_group("avg", f"irate({_sampled(catalogue.COMPLETED)}[3m])"),
    GROUP_WAITED: _by_group("avg", f"clamp_max(irate({_sampled(catalogue.WAITED)}[3m]), 1)"),
}
