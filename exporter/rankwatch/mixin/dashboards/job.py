"""One job. Its graphs read only recorded series, and show the worst ranks and groups."""

from rankwatch import catalogue
from rankwatch.mixin import panels, records, summaries
from rankwatch.mixin.dashboards import links, shared
from rankwatch.mixin.dashboards.shared import AGO, highest, milliseconds, of_job, over_range, pinned
from rankwatch.mixin.panels import Json, Label, Query, Value
from rankwatch.mixin.records import JOB, THRESHOLD, TIME_LEFT
from rankwatch.mixin.settings import Settings
from rankwatch.mixin.summaries import MAX_RANKS, MAX_STRAGGLERS

_MAX_GROUPS = 10
_RANK, _GROUP = f"{JOB}, rank", f"{JOB}, group"
_BAD_ABOVE_ZERO: panels.Steps = [(None, "green"), (1, "red")]
_NO_LONG_WAIT = "No long wait"
_NO_STEPS = "No steps were found; rankwatch.step() marks them"
_WORST = of_job(summaries.WORST)
_WORST_STATES = shared.state_code(of_job, summaries.WORST, ">= 0")
_RANK_COLUMN = Label("Rank", "rank", 80, links.ROWS_RANK)


def dashboard(settings: Settings) -> Json:
    return panels.dashboard(
        links.JOB,
        "rankwatch / Job",
        "One training job: the verdict, who waits for whom, and where its time goes.",
        [shared.CLUSTER, shared.NAMESPACE, shared.RUN],
        [
            (5, [shared.verdict()]),
            (4, _numbers()),
            (12, [_states(), _ranks(settings)]),
            (8, [_blamed(), _waiting(), shared.ranks_by_state(of_job, "All the job's ranks.")]),
            (8, _in_flight()),
            (8, _lost_time()),
            (8, [_stragglers(), _unscored()]),
            (8, _slowness()),
            (8, _throughput()),
            (7, [_verdicts()]),
        ],
        links=links.to_incidents(settings),
    )


def _numbers() -> list[Json]:
    ranks = of_job(records.RANKS)
    stuck = of_job(records.STATES, 'state="stuck"')
    return [
        panels.stat(
            "Ranks",
            "The ranks that report, or that did when the job was last seen.",
            f"sum(last_over_time({ranks}[$__range]))",
        ),
        panels.stat(
            "Stuck ranks",
            "Ranks that have waited past the job's threshold. Usually these are the victims.",
            f"sum({stuck}) or sum({ranks}) * 0",
            steps=_BAD_ABOVE_ZERO,
        ),
        panels.stat(
            "Unhealthy ranks",
            "Ranks that are dead, frozen or overdue, hold their GIL, or report a backend error.",
            f"sum(1 - max by ({_RANK}) ({of_job(catalogue.WORKER_HEALTHY)}))",
            steps=_BAD_ABOVE_ZERO,
        ),
        panels.stat(
            "Longest wait",
            "The age of the oldest operation in flight, or of a wait that is not recorded.",
            f"max({of_job(summaries.GROUP_OLDEST)})",
            "s",
        ),
        panels.stat(
            "Time left",
            "Until torch times the job out, if the waits go on.",
            f"min({of_job(TIME_LEFT)})",
            "s",
            [(None, "red"), (120, "orange"), (300, "text")],
            empty=_NO_LONG_WAIT,
        ),
        panels.stat(
            "Lost to stragglers",
            "The share of recent time that the job lost to its slowest rank.",
            f"max({of_job(summaries.SLOWNESS)})",
            "percentunit",
            [(None, "green"), (catalogue.STRAGGLER_THRESHOLD, "orange")],
            empty=shared.NO_SCORE,
        ),
    ]


def _states() -> Json:
    expr = pinned(_WORST_STATES, MAX_RANKS, _RANK, over_range("max_over_time", _WORST))
    return panels.timeline(
        "Rank states",
        f"The {MAX_RANKS} ranks that stood out most in this time range: culprits, stragglers, and "
        "those in the rarest states. In a larger job, a row is blank while its rank did not.",
        Query(expr, "rank {{rank}}"),
        shared.STATE_NAMES,
        links.SERIES_RANK,
    )


def _ranks(settings: Settings) -> Json:
    info = f"group by ({_RANK}, host, instance) ({of_job(catalogue.WORKER_INFO)})"
    rows = f"""
        max by ({_RANK}) ({_WORST})
        * on ({_RANK}) group_left (host, instance) topk by ({_RANK}) (1, {info})
    """
    quiet = f"min by ({_RANK}) ({of_job(catalogue.LAST_PROGRESS)})"
    return panels.table(
        "Ranks to look at",
        f"The {MAX_RANKS} ranks that stand out most now. {shared.AGENT_ACCESS}",
        summaries.labelled(rows, "stacks", "stacks"),
        [
            _RANK_COLUMN,
            Value("State", _WORST_STATES, width=100, names=shared.STATE_NAMES),
            Value("No progress for", quiet, "s"),
            Label("Host", "host"),
            Label("Agent", "instance", link=links.to_agent(settings, "Status page")),
            Label("Stacks", "stacks", 90, links.to_agent(settings, "Stacks", "stacks")),
        ],
        key=_RANK,
        empty="No rank is reporting",
    )


def _blamed() -> Json:
    seen = highest(of_job(summaries.BLAME), f"{_RANK}, host, node, cause")
    rows = milliseconds(f"topk({MAX_RANKS}, {seen})")
    return panels.table(
        "Ranks blamed",
        "The culprits and stragglers of this time range, the latest first.",
        rows,
        [
            _RANK_COLUMN,
            Label("Cause", "cause"),
            Label("Host", "host"),
            Label("Node", "node"),
            Value("Last named", rows, AGO, 150),
        ],
        empty="No rank has been blamed",
    )


def _waiting() -> Json:
    own = f"{_RANK}, group"
    described = f"group by ({own}, desc, members) ({of_job(catalogue.GROUP_INFO)})"
    rows = f"""
        topk({MAX_RANKS}, max by ({own}) ({of_job(catalogue.OLDEST)} > 0))
        * on ({own}) group_left (desc, members) topk by ({own}) (1, {described})
    """
    return panels.table(
        "Who is waiting",
        f"The {MAX_RANKS} oldest operations in flight.",
        rows,
        [
            _RANK_COLUMN,
            Label("Group", "group"),
            Label("Description", "desc"),
            Label("Members", "members"),
            Value("Waiting for", rows, "s"),
        ],
        empty="Nothing is in flight",
    )


def _worst_groups(record: str, function: str = "max_over_time") -> Query:
    expr = pinned(of_job(record), _MAX_GROUPS, _GROUP, over_range(function, of_job(record)))
    return Query(expr, "{{desc}} ({{group}})")


def _in_flight() -> list[Json]:
    return [
        panels.series(
            "Oldest operation in flight",
            f"In the {_MAX_GROUPS} groups with the longest waits, against the threshold past "
            "which a rank that makes no progress is stuck. The learned one only warns.",
            [
                _worst_groups(summaries.GROUP_OLDEST),
                Query(f"min({of_job(THRESHOLD)})", "threshold"),
                Query(f"max({of_job(summaries.LEARNED_THRESHOLD)})", "learned threshold"),
            ],
            "s",
        ),
        panels.series(
            "Operations in flight",
            f"Enqueued and not finished, over all members, in the {_MAX_GROUPS} fullest groups.",
            [_worst_groups(summaries.GROUP_IN_FLIGHT)],
            "none",
        ),
        panels.series(
            "Time left to the timeout",
            "For the operation that is nearest to torch's timeout, while one is older than 2 s.",
            [Query(f"min({of_job(TIME_LEFT)})", "time left")],
            "s",
            empty=_NO_LONG_WAIT,
        ),
    ]


def _lost_time() -> list[Json]:
    lost = f"sum by (cause) ({highest(of_job(summaries.LOST), f'{JOB}, since, cause')})"
    counted = f"(sum({highest(of_job(summaries.COUNTED), f'{JOB}, since')}) > 0)"
    hours = f"{lost} / 3600 > 0"
    return [
        panels.stat(
            "Goodput",
            "The share of the job's time that was not lost, over all its attempts. Work that is "
            "redone after a restart counts as good.",
            f"1 - sum({lost}) / {counted}",
            "percentunit",
            empty=shared.NOT_COUNTED,
        ),
        panels.table(
            "Where the time went",
            "What the job has lost over all its attempts, with one GPU for each rank.",
            hours,
            [
                Label("Cause", "cause"),
                Value("GPU-hours", hours, "short"),
                Value("Share", f"{lost} / on () group_left () {counted}", "percentunit"),
            ],
            key="cause",
            scope=(),
            empty=shared.NOT_COUNTED,
        ),
        panels.series(
            "Time lost",
            "As a share of the last five minutes. A hang or a pause shows once it is known as one.",
            [Query(f"max by (cause) ({of_job(summaries.LOST_SHARE)})", "{{cause}}")],
            "percentunit",
            empty=shared.NOT_COUNTED,
            stacked=shared.LOSS_COLOURS,
        ),
    ]


def _stragglers() -> Json:
    scores = f"max by ({_RANK}) ({of_job(summaries.SLOWEST)})"
    why = f"group by ({_RANK}, host, activity, site) ({of_job(catalogue.STRAGGLER_REASON)})"
    rows = f"""
        {scores} * on ({_RANK}) group_left (host, activity, site) topk by ({_RANK}) (1, {why})
        or on ({_RANK}) {scores}
    """
    return panels.table(
        "Stragglers",
        "The ranks that slow the job now, with the activity and the line that take them longer "
        "than their peers.",
        rows,
        [
            _RANK_COLUMN,
            Value("Costs the job", rows, "percentunit", 130),
            Label("Activity", "activity", 110),
            Label("Line", "site"),
            Label("Host", "host"),
        ],
        empty="No straggler found",
    )


def _unscored() -> Json:
    rows = f"count by ({JOB}, reason) ({of_job(catalogue.UNSCORED)})"
    return panels.table(
        "Ranks without a score",
        "A straggler among these ranks would not be found.",
        rows,
        [Value("Ranks", rows, width=90), Label("Why", "reason")],
        empty="None is reported",
    )


def _slowness() -> list[Json]:
    slowest = of_job(summaries.SLOWEST)
    expr = pinned(slowest, MAX_STRAGGLERS, _RANK, over_range("sum_over_time", slowest))
    return [
        shared.activities(
            f"avg by (activity) ({of_job(summaries.ACTIVITIES)})", "on average over the ranks"
        ),
        panels.series(
            "Time lost to stragglers",
            f"The share of the job's time lost to each of the {MAX_STRAGGLERS} costliest ranks.",
            [Query(expr, "rank {{rank}}")],
            "percentunit",
            empty="No straggler found",
            link=links.SERIES_RANK,
        ),
        panels.series(
            "Time lost to uneven work",
            "The share lost to whichever rank is last in each step. No host is to blame for it.",
            [Query(f"max({of_job(summaries.UNEVEN_WORK)})", "uneven work")],
            "percentunit",
            empty="Not measured",
        ),
        panels.series(
            "Time spent waiting",
            "The share of time with something in flight, on average over a group's members, in "
            f"the {_MAX_GROUPS} groups that waited most.",
            [_worst_groups(summaries.GROUP_WAITED, "sum_over_time")],
            "percentunit",
        ),
    ]


def _throughput() -> list[Json]:
    return [
        panels.series(
            "Steps",
            "Per second, on average over the ranks.",
            [Query(f"avg({of_job(summaries.STEP_RATE)})", "steps")],
            "ops",
            empty=_NO_STEPS,
        ),
        panels.series(
            "Step time",
            "On average over the ranks, against the job's own norm.",
            [
                Query(f"avg({of_job(summaries.STEP_TIME)})", "step"),
                Query(f"max({of_job(summaries.USUAL_STEP)})", "usual"),
            ],
            "s",
            empty=_NO_STEPS,
        ),
        panels.series(
            "Operations completed",
            f"Per second and member, in the {_MAX_GROUPS} busiest groups.",
            [_worst_groups(summaries.GROUP_COMPLETED, "sum_over_time")],
            "ops",
        ),
        panels.series(
            "Data passed to collectives",
            "By all ranks, as a mean over five minutes. It lacks operations that the recorder's "
            "ring dropped before they were read.",
            [Query(f"sum({of_job(summaries.BYTE_RATE)})", "data")],
            "Bps",
            empty="Not measured: see --entry-reads",
        ),
    ]


def _verdicts() -> Json:
    said = highest(of_job(summaries.SUMMARY), f"{JOB}, summary, origin, advice")
    rows = milliseconds(f"topk(20, {said})")
    return panels.table(
        "Verdicts in this time range",
        "What was said of the job, the latest first. A hang that has healed is still here.",
        rows,
        [
            Value("Last said", rows, "dateTimeAsLocal", 200),
            Label("Verdict", "summary"),
            Label("Origin", "origin", 100),
            Label("What to do", "advice"),
        ],
        empty=shared.NO_JOB,
    )
