"""One rank: its time, its groups, its wait counters and its GPU."""

from rankwatch import catalogue
from rankwatch.mixin import panels
from rankwatch.mixin.dashboards import links, shared
from rankwatch.mixin.dashboards.shared import of_job, of_rank, over_range, pinned
from rankwatch.mixin.panels import Json, Label, Query, Value
from rankwatch.mixin.records import JOB
from rankwatch.mixin.settings import Settings
from rankwatch.mixin.summaries import labelled

_MAX_LINES = 10
_GROUP, _COUNTER = f"{JOB}, group", f"{JOB}, counter"
_INFO = of_rank(catalogue.WORKER_INFO)
_STATE = shared.state_code(of_rank, catalogue.WORKER_STATE, "== 1")
_NO_COUNTERS = "No wait counters: they need torch 2.10"
# All are among dcgm-exporter's default counters.
_GPU_GRAPHS = [
    ("GPU utilization", "GPU_UTIL", "percent", "A rank that waits in NCCL shows 100%."),
    ("GPU memory", "FB_USED", "mbytes", "In use, with what torch's allocator has cached."),
    ("GPU Xid error", "XID_ERRORS", "none", "The code of the driver's last error, or 0."),
    ("GPU clock", "SM_CLOCK", "rotmhz", "A clock that drops under load means throttling."),
    ("GPU temperature", "GPU_TEMP", "celsius", "A hot GPU is throttled."),
    ("GPU power", "POWER_USAGE", "watt", "Low power at full utilization means waiting."),
]


def dashboard(settings: Settings) -> Json:
    gpu = [_gpu(*graph) for graph in _GPU_GRAPHS]
    return panels.dashboard(
        links.RANK,
        "rankwatch / Rank",
        "One rank: its time, groups, wait counters and GPU, with links to its trace and stacks.",
        [
            shared.CLUSTER,
            shared.NAMESPACE,
            shared.RUN,
            panels.variable("rank", of_job(catalogue.WORKER_INFO)),
            panels.variable("gpu", _INFO, label="gpu_uuid", hidden=True),
        ],
        [
            (4, [_identity(settings)]),
            (4, [shared.verdict()]),
            (4, _numbers()),
            (5, [_states(), _phases()]),
            (8, [_activities(), _slowness()]),
            (7, [_groups()]),
            (8, _group_graphs()),
            (9, [_counters(), _counter_graph()]),
            (7, gpu[:3]),
            (7, gpu[3:]),
        ],
    )


def _identity(settings: Settings) -> Json:
    known = f"{_INFO} or on ({JOB}) last_over_time({_INFO}[$__range])"
    return panels.table(
        "This rank",
        f"Where it runs, or where it ran in this time range. {shared.AGENT_ACCESS}",
        labelled(labelled(known, "stacks", "stacks"), "trace", "trace"),
        [
            Label("Rank", "rank", 80),
            Label("Stacks", "stacks", 90, links.to_agent(settings, "Stacks", "stacks")),
            Label("Trace", "trace", 90, links.to_agent(settings, "Flight Recorder trace", "trace")),
            Label("Agent", "instance", link=links.to_agent(settings, "Status page")),
            Label("Host", "host"),
            Label("Node", "node"),
            Label("Local rank", "local_rank", 110),
            Label("Attempt", "attempt", 100),
            Label("torch", "torch_version", 130),
            Label("GPU", "gpu_uuid"),
        ],
        empty="This rank has not reported in this time range",
    )


def _numbers() -> list[Json]:
    return [
        panels.stat("State", "The rank's state now.", f"max({_STATE})", names=shared.STATE_NAMES),
        panels.stat(
            "No progress for",
            "The time since an operation completed in any of its groups.",
            f"min({of_rank(catalogue.LAST_PROGRESS)})",
            "s",
        ),
        panels.stat(
            "Step time",
            "The mean time of its recent steps.",
            f"max({of_rank(catalogue.STEP_SECONDS)})",
            "s",
        ),
        panels.stat(
            "Straggler score",
            "The share of recent time that the job lost to this rank.",
            f"max({of_rank(catalogue.STRAGGLER_SCORE)})",
            "percentunit",
            [(None, "green"), (catalogue.STRAGGLER_THRESHOLD, "orange")],
            empty=shared.NO_SCORE,
        ),
    ]


def _states() -> Json:
    return panels.timeline(
        "State over time",
        "A rank that only waits for another is stuck. One that others wait for is often idle.",
        Query(_STATE, "rank {{rank}}"),
        shared.STATE_NAMES,
    )


def _phases() -> Json:
    key, seen = f"{JOB}, phase, source", labelled(of_rank(catalogue.EXCUSED), "source", "verdict")
    return panels.table(
        "Phases",
        "The pauses or the work that excuse the rank. The time left is negative once overdue.",
        f"max by ({key}) ({of_rank(catalogue.PHASE)}) or on ({JOB}, phase) max by ({key}) ({seen})",
        [
            Label("Phase", "phase"),
            Label("Source", "source"),
            Value("Time left", f"min by ({key}) ({of_rank(catalogue.PHASE_REMAINING)})", "s"),
        ],
        key=key,
        empty="In no phase",
    )


def _activities() -> Json:
    rate = f"rate({of_rank(catalogue.TIME_SPENT)}[$__rate_interval])"
    share = f"sum by (activity) ({rate}) / on () group_left () (sum({rate}) > 0)"
    return shared.activities(share, "by sampling its stack")


def _slowness() -> Json:
    found = f"{of_rank(catalogue.STRAGGLER_REASON)} or {of_rank(catalogue.UNSCORED)}"
    return panels.table(
        "Behind the score",
        "What takes this rank longer than its peers, or else why it can have no score.",
        f"group by ({JOB}, activity, site, reason) ({found})",
        [Label("Activity", "activity", 110), Label("Line", "site"), Label("No score", "reason")],
        empty="It is not named as a straggler",
    )


def _groups() -> Json:
    def now(metric: catalogue.Metric) -> str:
        return f"max by ({_GROUP}) ({of_rank(metric)})"

    info = f"group by ({_GROUP}, desc, backend, size, members) ({of_rank(catalogue.GROUP_INFO)})"
    oldest = now(catalogue.OLDEST)
    return panels.table(
        "Groups",
        "The process groups that the rank is a member of, the longest wait first.",
        f"{info} * on ({_GROUP}) group_left () {oldest} or {info} * 0",
        [
            Label("Group", "group"),
            Label("Description", "desc"),
            Label("Backend", "backend"),
            Label("Size", "size"),
            Label("Members", "members"),
            Value("In flight", now(catalogue.IN_FLIGHT)),
            Value("Oldest", oldest, "s"),
            Value("Timeout", now(catalogue.TIMEOUT), "s"),
        ],
        key=_GROUP,
        empty="The rank is in no group, or is not reporting",
    )


def _rates(counter: catalogue.Metric, by: str) -> str:
    rate = f"max by ({by}) (rate({of_rank(counter)}[$__rate_interval]))"
    return pinned(rate, _MAX_LINES, by, over_range("increase", of_rank(counter)))


def _group_graphs() -> list[Json]:
    oldest = of_rank(catalogue.OLDEST)
    score = over_range("max_over_time", oldest)
    ages = pinned(f"max by ({_GROUP}) ({oldest})", _MAX_LINES, _GROUP, score)
    return [
        panels.series(
            "Oldest operation in flight",
            f"In the {_MAX_LINES} groups with the longest waits.",
            [Query(ages, "group {{group}}")],
            "s",
        ),
        panels.series(
            "Time spent waiting",
            "The share of time with something in flight. A straggler waits less than its peers.",
            [Query(_rates(catalogue.WAITED, _GROUP), "group {{group}}")],
            "percentunit",
        ),
        panels.series(
            "Operations completed",
            f"Per second, in the {_MAX_LINES} busiest groups.",
            [Query(_rates(catalogue.COMPLETED, _GROUP), "group {{group}}")],
            "ops",
        ),
    ]


def _counters() -> Json:
    active = f"max by ({_COUNTER}) ({of_rank(catalogue.WAIT_ACTIVE)})"
    calls = f"round(sum by ({_COUNTER}) (increase({of_rank(catalogue.WAIT_CALLS)}[$__range])))"
    return panels.table(
        "Wait counters",
        "torch's own counters of waits, those in progress first.",
        active,
        [
            Label("Counter", "counter"),
            Value("In progress", active, width=120),
            Value("Begun in this range", calls, "short", 170),
            Value("Longest", f"max by ({_COUNTER}) ({of_rank(catalogue.WAIT_MAX)})", "s", 100),
        ],
        key=_COUNTER,
        empty=_NO_COUNTERS,
    )


def _counter_graph() -> Json:
    return panels.series(
        "Time in wait counters",
        f"The share of time in the {_MAX_LINES} costliest. A wait counts only once it has ended.",
        [Query(_rates(catalogue.WAIT_SECONDS, _COUNTER), "{{counter}}")],
        "percentunit",
        empty=_NO_COUNTERS,
    )


def _gpu(title: str, field: str, unit: str, about: str) -> Json:
    """``$gpu`` avoids reading every GPU's history, and the join follows a rank that moves."""
    held = labelled(
        of_rank(catalogue.WORKER_INFO, 'gpu_uuid!=""'), "UUID", "$1", "gpu_uuid", "(.*)"
    )
    expr = f'max by (UUID, gpu) (DCGM_FI_DEV_{field}{{UUID=~"$gpu"}}) and on (UUID) {held}'
    return panels.series(
        title,
        f"{about} From dcgm-exporter, in the same data source.",
        [Query(expr, "GPU {{gpu}}")],
        unit,
        empty="No GPU, or no dcgm-exporter",
    )
