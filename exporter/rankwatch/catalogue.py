"""Every metric, declared once for the collectors, dashboards, rules and reference page."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal


class State(str, Enum):
    INITIALIZING = "initializing"
    RUNNING = "running"
    STUCK = "stuck"
    IDLE = "idle"
    GIL = "gil"
    FROZEN = "frozen"
    FAILED = "failed"
    EXITED = "exited"


class Reason(str, Enum):
    """Why a worker is unhealthy."""

    GIL = "gil"
    FROZEN = "frozen"
    BACKEND = "backend"
    OVERDUE = "overdue"
    DEAD = "dead"
    ABORTED = "aborted"
    RESTARTING = "restarting"
    VANISHED = "vanished"


class PageAlert(str, Enum):
    """The alerts that page. Each inhibits those after it."""

    CULPRIT = "TorchRankCulprit"
    STUCK = "TorchCollectiveStuck"
    INIT = "TorchInitStuck"
    NEAR_TIMEOUT = "TorchCollectiveNearTimeout"
    UNHEALTHY = "TorchWorkerUnhealthy"


class Event(str, Enum):
    """Why a scheduler stops a job's processes."""

    CANCELLED = "cancelled"
    SUSPENDED = "suspended"


class ThreadActivity(str, Enum):
    """What a rank's training thread spends its time on."""

    INPUT = "input"
    GC = "gc"
    CHECKPOINT = "checkpoint"
    COMPILE = "compile"
    WAIT = "wait"
    GPU = "gpu"
    OTHER = "other"


class Loss(str, Enum):
    """What a job loses time to."""

    STARTUP = "startup"
    HANG = "hang"
    RESTART = "restart"
    CHECKPOINT = "checkpoint"
    INPUT = "input"
    STRAGGLER = "straggler"
    UNEVEN = "uneven"


ACTIVITY_WORDS = {
    ThreadActivity.INPUT: "in its DataLoader",
    ThreadActivity.GC: "in garbage collection",
    ThreadActivity.CHECKPOINT: "in checkpoints",
    ThreadActivity.COMPILE: "in compiling",
    ThreadActivity.WAIT: "in waiting for other ranks",
    ThreadActivity.GPU: "on its GPU",
    ThreadActivity.OTHER: "in its own work",
}
"""Each completes "The rank spends the time ..."."""

STATE_MEANINGS = {
    State.INITIALIZING: "`init_process_group` has not returned yet.",
    State.RUNNING: "None of the others.",
    State.STUCK: (
        "Its training thread has waited for other ranks for the threshold, in an operation or in "
        "a call that is not recorded, and has completed nothing in that time."
    ),
    State.IDLE: "It waits for no rank, and has completed nothing for the threshold.",
    State.GIL: "The process runs, but no other Python thread has had the GIL for 2.5 s.",
    State.FROZEN: "The process is stopped, suspended, in uninterruptible sleep, or never answers.",
    State.FAILED: "It ended abnormally, or a backend reports an error.",
    State.EXITED: "It ended cleanly, or was told to stop.",
}

REASON_MEANINGS = {
    Reason.GIL: "The state is `gil`.",
    Reason.FROZEN: "The state is `frozen`.",
    Reason.BACKEND: "torch's health check names one of the worker's backends.",
    Reason.OVERDUE: "A declared phase is past its deadline.",
    Reason.DEAD: "It was the first on its host to end abnormally, or left while peers needed it.",
    Reason.ABORTED: "It ended on a timeout or a lost connection, or after another rank died.",
    Reason.RESTARTING: "It failed, and torchrun has restarts left.",
    Reason.VANISHED: "It is gone, and neither the kernel, the probe nor the launcher told how.",
}


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Literal["gauge", "counter", "histogram"]
    labels: tuple[str, ...]
    help: str

    def __str__(self) -> str:
        return self.name


Sample = tuple[Metric, tuple[str, ...], float]
"""A metric, the values of its labels, and its value. A worker's leave out ``run`` and ``rank``."""

METRICS: list[Metric] = []


def _metric(name: str, labels: str, help: str) -> Metric:
    kind: Literal["gauge", "counter"] = "counter" if name.endswith("_total") else "gauge"
    METRICS.append(Metric(name, kind, tuple(labels.split()), help))
    return METRICS[-1]


WORKER_INFO = _metric(
    "torch_worker_info",
    "run rank host local_rank torch_version attempt gpu_uuid",
    "Always 1. A label is empty where its value is not known.",
)
WORKER_HEALTHY = _metric(
    "torch_worker_healthy",
    "run rank",
    "The worker's own health, 1 or 0. One that only waits for another is healthy.",
)
WORKER_STATE = _metric(
    "torch_worker_state", "run rank state", "1 for the worker's current state and 0 for the others."
)
CURRENT_STATE = _metric(
    "torch_worker_current_state",
    "run rank state",
    "Always 1, for the current state alone. In a large job it is an eighth as costly to query.",
)
WORKER_UNHEALTHY = _metric(
    "torch_worker_unhealthy_seconds",
    "run rank reason",
    "How long the worker has been unhealthy for this reason. Absent while it is healthy.",
)
LAST_PROGRESS = _metric(
    "torch_worker_last_progress_seconds",
    "run rank",
    "Time since an operation of the training thread completed, or since the worker joined.",
)
RENDEZVOUS = _metric(
    "torch_worker_rendezvous_seconds",
    "run rank",
    "Time spent in init_process_group so far. Absent before and after.",
)
STEPS = _metric(
    "torch_worker_steps_total",
    "run rank",
    "Calls of rankwatch.step(), or else optimizer steps, or else rounds of collectives. "
    "Absent until the first.",
)
STEP_SECONDS = _metric(
    "torch_worker_step_seconds",
    "run rank",
    "Mean time of a step in the last 30 s of stepping.",
)
STEP_RATE = _metric(
    "torch_worker_steps_per_second",
    "run rank",
    "The recent rate of steps, which falls to 0 when they stop.",
)
STRAGGLER_THRESHOLD = 0.08
STRAGGLER_SCORE = _metric(
    "torch_worker_straggler_score",
    "run rank",
    "The share of recent time that the job lost to this rank; 0 where that may be chance.",
)
UNSCORED = _metric(
    "torch_worker_unscored_info",
    "run rank reason",
    "1 while the rank can have no straggler score. The reason is a short sentence.",
)
TIME_SPENT = _metric(
    "torch_worker_time_seconds_total",
    "run rank activity",
    "Where the training thread's time goes, by sampling: "
    f"{', '.join(activity.value for activity in ThreadActivity)}.",
)
PHASE = _metric(
    "torch_worker_phase",
    "run rank phase source",
    "1 during a phase. The source is declared, by rankwatch.phase(), or detected.",
)
PHASE_REMAINING = _metric(
    "torch_worker_phase_remaining_seconds",
    "run rank phase source",
    "Time to a phase's deadline, if it has one. Negative once it is overdue.",
)
PAUSED = _metric(
    "torch_worker_paused",
    "run rank",
    "1 in a phase that is not past its limit, and after it for the threshold or 90 s if less.",
)
EXPIRED = _metric(
    "torch_worker_deadlines_expired_total",
    "run rank source scope",
    "Deadlines that have passed. The source is timer, for torch's elastic timers, or phase.",
)
WAIT_ACTIVE = _metric(
    "torch_wait_active", "run rank counter", "Waits in progress on one of torch's wait counters."
)
WAIT_CALLS = _metric("torch_wait_calls_total", "run rank counter", "Waits begun on the counter.")
WAIT_SECONDS = _metric(
    "torch_wait_seconds_total", "run rank counter", "Time spent in waits that have ended."
)
WAIT_MAX = _metric("torch_wait_max_seconds", "run rank counter", "The longest wait that has ended.")
IN_FLIGHT = _metric(
    "torch_collectives_in_flight",
    "run rank group",
    "Operations enqueued and not finished: exact for a blocked rank, an estimate for a busy one.",
)
COMPLETED = _metric(
    "torch_collectives_completed_total",
    "run rank group",
    "Operations finished, as torch numbers them: sends and receives advance the count too.",
)
OLDEST = _metric(
    "torch_collective_oldest_in_flight_seconds",
    "run rank group",
    "Age of the oldest operation in flight, or 0 when there is none.",
)
TIMEOUT = _metric(
    "torch_collective_timeout_seconds",
    "run rank group",
    "torch's timeout for the oldest operation in flight, or else for the group.",
)
WAITING_AFTER = 1
HOST_OLDEST = _metric(
    "torch_host_collective_oldest_seconds",
    "run group",
    "The longest wait among this agent's workers. Like the next three, only for waits over 1 s.",
)
HOST_STALLED = _metric(
    "torch_host_collective_stalled_seconds",
    "run group",
    "The longest time for which a waiting worker has also completed nothing in any group.",
)
HOST_TIME_LEFT = _metric(
    "torch_host_collective_time_left_seconds",
    "run group backend",
    "The least time that a waiting worker has left until torch's timeout, and its backend.",
)
HOST_IN_FLIGHT = _metric(
    "torch_host_collectives_in_flight",
    "run group",
    "How many operations the waiting workers have in flight.",
)
WAITED = _metric(
    "torch_collective_wait_seconds_total",
    "run rank group",
    "Time with something in flight in the group, by sampling. Its rate is the share of time.",
)
OPS = _metric(
    "torch_collective_ops_total",
    "run rank op",
    "Operations seen finished in the ring. Absent where periodic entry reads are off.",
)
BYTES = _metric(
    "torch_collective_bytes_total",
    "run rank op",
    "The size of those operations' inputs, or of their outputs where they have none.",
)
OPS_MISSED = _metric(
    "torch_collective_ops_missed_total",
    "run rank",
    "Entries that the ring dropped before they were read, and that the figures by op lack.",
)
DURATION_BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
DURATION = Metric(
    "torch_collective_duration_seconds",
    "histogram",
    ("run", "op"),
    "Durations of the operations seen, over this host's ranks, where the backend records them.",
)
METRICS.append(DURATION)
GROUP_INFO = _metric(
    "torch_process_group_info",
    "run rank group desc backend size members",
    "Always 1, for each live group that the rank is a member of. A group is its name and its "
    "members, since the groups of one split can share a name.",
)
OWNER = "user account job_name partition"
JOB_INFO = _metric(
    "torch_job_info",
    f"run host agent pod_ip pod_key {OWNER}",
    "Always 1, from each agent of the job: its address, and whose job Slurm says it is. "
    "pod_ip and pod_key, which tells a pod from its replacement, are empty outside Kubernetes.",
)
EVENT = _metric(
    "torch_job_event_info",
    "run event",
    "1 while the job is cancelled or suspended by its scheduler or its user.",
)
EVENT_LABEL = "rankwatch_event"
"""On Prometheus's own ``up``, for the note that an agent leaves in the targets directory."""
EVICTED = _metric(
    "torch_job_evicted_info",
    "run host pod_key",
    "1 for a pod that was told to stop while the job's other pods were not. Up to three of those "
    "export it, for two minutes.",
)
PAGE_LIMIT = 600
"""For how many seconds a page lasts without news."""
PAGE = _metric(
    "torch_job_page",
    f"run alert page rank host pod_key cause reason origin {OWNER}",
    "1 for each alert of the job's open page, and 0 for 10 minutes after it has closed. "
    "The label page is its id. Up to 32 of the job's agents export it, and so does the leader.",
)
MAX_TEXT = 1000
PAGE_TEXT = _metric(
    "torch_job_page_text",
    "run agent summary advice incident",
    "The open page's verdict, and its incident as HOST:FOLDER. "
    "The greatest value has the newest text: the leader's is the time.",
)
REACHABLE = _metric(
    "torch_worker_reachable",
    "run rank",
    "1 for a stalled rank whose agent was scraped as the page became due, while it may be out of "
    "contact with the others. Then 0 for 10 minutes.",
)
MAX_CULPRITS = 16
CULPRIT = _metric(
    "torch_job_culprit_info",
    "run rank host cause group op site origin",
    f"1 for each rank that the verdict names, up to {MAX_CULPRITS}. "
    "One agent of the job exports it.",
)
SUSPECT = _metric(
    "torch_job_suspect_info",
    "run rank host cause group op site origin",
    "The same during a phase or from half the threshold on.",
)
VERDICT = _metric(
    "torch_job_verdict_info",
    "run status cause summary origin advice",
    "1 while the verdict is not healthy, has a cause, or has a wait of half the threshold or more. "
    "The summary is its sentence.",
)
FAULTY_HOST = _metric(
    "torch_job_faulty_host_info",
    "run host origin",
    f"1 for each host that the verdict has evidence against, up to {MAX_CULPRITS}.",
)
JOB_STALLED = _metric(
    "torch_job_stalled_seconds",
    "run",
    "How long a wait that no recorder shows, or a pause in which nobody waits, has held the job.",
)
JOB_TIME_LEFT = _metric(
    "torch_job_time_left_seconds",
    "run",
    "The time until torch times that wait out, where its timeout is known.",
)
EXCUSED = _metric(
    "torch_job_excused_info",
    "run rank phase",
    "1 for an awaited rank that is working or in a pause, and for as long afterwards as "
    "torch_worker_paused.",
)
NO_PROGRESS = _metric(
    "torch_job_no_progress_seconds",
    "run summary",
    "How long no rank has made progress, once that is past the learned threshold and no pause or "
    "work explains it. The summary names the suspect.",
)
STRAGGLER_REASON = _metric(
    "torch_job_straggler_info",
    "run rank host activity site",
    "1 for each of the costliest stragglers, with the activity and the line that take it longer "
    "than its peers. One agent of the job exports it, and the next three.",
)
UNEVEN_WORK = _metric(
    "torch_job_uneven_work_ratio",
    "run",
    "The share of time lost to whichever rank is last in each step, beyond any straggler's. "
    "Absent until it has been measured.",
)
USUAL_STEP = _metric(
    "torch_job_usual_step_seconds", "run", "The job's own norm for a step, once it is learned."
)
SLOWDOWN = _metric(
    "torch_job_slowdown_ratio",
    "run activity",
    "How much longer steps take than the norm, and the activity that grew most. "
    "Absent while they do not.",
)
LOST = _metric(
    "torch_job_lost_seconds_total",
    "run cause",
    "Rank-seconds that the job has lost, over all its attempts: to "
    f"{', '.join(cause.value for cause in Loss)}. One agent of the job exports it, and the next.",
)
COUNTED = _metric(
    "torch_job_rank_seconds_total",
    "run since",
    "All rank-seconds that have been counted, lost or not. The label since is when that began.",
)
COLLECTOR_SUPPORTED = _metric(
    "rankwatch_collector_supported",
    "run rank collector",
    "Whether this worker's torch offers what the collector reads. For the collector straggler, "
    "whether the rank has a score.",
)
COLLECTOR_SUCCESS = _metric(
    "rankwatch_collector_success",
    "run rank collector",
    "Whether the collector's latest read worked. Absent where it is not supported.",
)
COLLECTOR_DURATION = _metric(
    "rankwatch_collector_duration_seconds",
    "run rank collector",
    "How long the collector's latest read took.",
)
COLLECTOR_DROPPED = _metric(
    "rankwatch_collector_dropped",
    "run rank collector",
    "Groups or wait counters left out to bound the series and their churn. Absent when none are.",
)
STUCK_AFTER = _metric(
    "rankwatch_stuck_after_seconds", "run", "The job's threshold, which the alert rules read."
)
GROUP_STUCK_AFTER = _metric(
    "rankwatch_group_stuck_after_seconds",
    "run group",
    "The threshold of a group whose own timeout makes it differ from the job's.",
)
LEARNED_THRESHOLD = _metric(
    "rankwatch_learned_threshold_seconds",
    "run",
    "Five times the job's longest gap without progress, and at least 30 s. Each of its agents "
    "exports it, once the job has warmed up.",
)
INCIDENTS = _metric(
    "rankwatch_incidents_total",
    "run trigger",
    "Incidents that this agent has saved of the job. Absent until the first.",
)
RUN_LIVE_WORKERS = _metric(
    "rankwatch_run_live_workers", "run", "The job's workers in this scrape that have not ended."
)
RUN_STOPPING = _metric(
    "rankwatch_run_stopping",
    "run",
    "1 while the job's scheduler may stop or kill this agent at any moment, and otherwise 0.",
)
LIVE_WORKERS = _metric("rankwatch_live_workers", "", "Workers in this scrape that have not ended.")
BUILD_INFO = _metric("rankwatch_build_info", "version", "Always 1.")
