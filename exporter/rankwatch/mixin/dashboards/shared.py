"""The selectors, queries and panels that more than one dashboard has."""

from dataclasses import dataclass

from rankwatch import catalogue
from rankwatch.catalogue import Loss, State, ThreadActivity
from rankwatch.mixin import panels, records, summaries
from rankwatch.mixin.dashboards import links
from rankwatch.mixin.panels import Json, Label, Query, Value
from rankwatch.mixin.records import JOB
from rankwatch.mixin.summaries import Status


@dataclass(frozen=True)
class Scope:
    """The matchers that a dashboard's variables stand for."""

    matchers: str

    def __call__(self, metric: object, *more: str) -> str:
        return f"{metric}{{{', '.join([self.matchers, *more])}}}"


of_cluster = Scope('cluster=~"$cluster"')
of_fleet = Scope(f'{of_cluster.matchers}, namespace=~"$namespace"')
# Grafana 10 escapes no double quote in a value. A raw string needs none escaped.
of_job = Scope(f"{of_fleet.matchers}, run=~`${{run:regex}}`")
of_rank = Scope(f'{of_job.matchers}, rank="$rank"')

# This metric has one series for each agent and job, so the variables load quickly in large jobs.
CLUSTER = panels.variable("cluster", str(catalogue.STUCK_AFTER), optional=True)
NAMESPACE = panels.variable("namespace", of_cluster(catalogue.STUCK_AFTER), optional=True)
RUN = panels.variable("run", of_fleet(catalogue.STUCK_AFTER))

# From the least worrying to the most.
STATE_COLOURS = {
    State.RUNNING.value: "green",
    State.EXITED.value: "text",
    State.INITIALIZING.value: "blue",
    State.IDLE.value: "yellow",
    State.STUCK.value: "orange",
    State.GIL.value: "purple",
    State.FROZEN.value: "dark-purple",
    State.FAILED.value: "red",
}
STATE_NAMES = dict(enumerate(STATE_COLOURS.items()))
_STATUS_COLOURS = {
    Status.EVICTED: "dark-orange",
    Status.CANCELLED: "text",
    Status.SUSPENDED: "super-light-purple",
    Status.FINISHED: "text",
    Status.FINE: "green",
    Status.STARTING: "blue",
    Status.SLOW: "yellow",
    Status.IDLE: "orange",
    Status.PAUSED: "light-blue",
    Status.LOST: "purple",
    Status.FAILED: "dark-red",
    Status.STUCK: "red",
}
STATUS_NAMES = {int(s): (s.name.lower(), colour) for s, colour in _STATUS_COLOURS.items()}
ACTIVITY_COLOURS = {
    ThreadActivity.INPUT.value: "yellow",
    ThreadActivity.GC.value: "purple",
    ThreadActivity.CHECKPOINT.value: "light-blue",
    ThreadActivity.COMPILE.value: "blue",
    ThreadActivity.WAIT.value: "orange",
    ThreadActivity.GPU.value: "dark-green",
    ThreadActivity.OTHER.value: "green",
}
LOSS_COLOURS = {
    Loss.STARTUP.value: "blue",
    Loss.HANG.value: "red",
    Loss.RESTART.value: "dark-red",
    Loss.CHECKPOINT.value: "light-blue",
    Loss.INPUT.value: "yellow",
    Loss.STRAGGLER.value: "orange",
    Loss.UNEVEN.value: "purple",
}

NOT_COUNTED = "No time has been counted yet"
NO_SCORE = "No score"
NO_JOB = "No job in this time range, or rankwatch's recording rules are not loaded"
AGO = "dateTimeFromNow"
AGENT_ACCESS = "Stacks and traces need the agent's token as the password, or a tunnel to its host."


def state_code(scope: Scope, metric: object, keep: str) -> str:
    """Each rank's state as its key in ``STATE_NAMES``. ``keep`` filters the metric's samples."""
    terms = []
    for code, (state, _) in STATE_NAMES.items():
        selector = scope(metric, f'state="{state}"')
        terms.append(f"({selector} {keep}) * 0 + {code}")
    return f"max by ({JOB}, rank) ({' or '.join(terms)})"


def highest(selector: str, by: str) -> str:
    return f"max by ({by}) (max_over_time({selector}[$__range]))"


def milliseconds(seconds: str) -> str:
    return f"round(1000 * {seconds})"


def pinned(expr: str, count: int, by: str, score: str) -> str:
    """Only the ``count`` series with the most ``score``, a function over the whole time range.

    A bare topk would choose anew at each step, and so draw hundreds of broken lines.
    """
    return f"{expr} and on ({by}) topk({count}, max by ({by}) ({score}))"


def over_range(function: str, selector: str) -> str:
    return f"{function}({selector}[$__range] @ end())"


def status(scope: Scope) -> str:
    """The status of every job in the time range. One that vanished without an ending is lost."""
    last = f"last_over_time({scope(summaries.STATUS)}[$__range])"
    return f"""max by ({JOB}) (
        {scope(summaries.STATUS)} or {last} <= {Status.FINISHED:d} or {last} == {Status.FAILED:d}
        or {last} * 0 + {Status.LOST:d}
    )"""


def last_summary(scope: Scope) -> str:
    said = highest(scope(summaries.SUMMARY), f"{JOB}, summary")
    return milliseconds(f"topk by ({JOB}) (1, {said})")


def ranks_by_state(scope: Scope, about: str) -> Json:
    query = Query(f"sum by (state) ({scope(records.STATES)})", "{{state}}")
    return panels.series("Ranks by state", about, [query], "none", stacked=STATE_COLOURS)


def activities(expr: str, whose: str) -> Json:
    return panels.series(
        "Time by activity",
        f"Where the training thread's time goes, {whose}. Other is the script's own work.",
        [Query(expr, "{{activity}}")],
        "percentunit",
        empty="Not sampled: the job's rankwatch is too old",
        stacked=ACTIVITY_COLOURS,
    )


def verdict() -> Json:
    return panels.table(
        "Verdict",
        "How the job is, or how it was when last seen. Two rows mean that two jobs have this name: "
        "follow the link of one, or else the panels below show both.",
        status(of_job),
        [
            Value("Status", status(of_job), width=100, names=STATUS_NAMES),
            Label("Verdict", "summary"),
            Value("As of", last_summary(of_job), AGO, 150),
            Label("Job", "run", 180, links.ROWS_JOB),
        ],
        key=JOB,
        empty=NO_JOB,
    )
