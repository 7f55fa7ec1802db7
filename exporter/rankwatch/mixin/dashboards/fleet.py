"""All jobs, the time that they lose, and the hosts that keep being blamed."""

from rankwatch.mixin import panels, records, summaries
from rankwatch.mixin.dashboards import links, shared
from rankwatch.mixin.dashboards.shared import AGO, highest, milliseconds, of_fleet
from rankwatch.mixin.panels import Json, Label, Query, Value
from rankwatch.mixin.records import JOB
from rankwatch.mixin.summaries import Status

_MAX_JOBS = 500
_MAX_HOSTS = _MAX_LOSERS = 50
_MAX_BLAMES = 100
# A bad host shows only over days, so these panels ignore the dashboard's time range.
_HISTORY = {"timeFrom": "7d"}
_HOST = "cluster, host"
_COUNTED = {
    Status.STUCK: "Jobs with a rank that is stuck, blamed, or frozen or overdue for too long.",
    Status.FAILED: "Jobs with a failed rank, and those that ended so in this time range.",
    Status.LOST: "Jobs whose agents vanished in this time range while ranks were running.",
    Status.PAUSED: "Jobs whose ranks wait on a checkpoint, a compile or a declared phase.",
    Status.IDLE: "Jobs that make no progress, although no rank is stuck yet.",
    Status.SLOW: "Jobs that lose time to a straggler, or whose steps take longer than usual.",
    Status.STARTING: "Jobs with ranks in init_process_group.",
    Status.FINE: "Jobs that are making progress.",
}


def dashboard() -> Json:
    of_states = "Over all jobs. Each rank that is not running holds a device that does no work."
    return panels.dashboard(
        links.FLEET,
        "rankwatch / Fleet",
        "Which training jobs are stuck, slow or fine, what they lose, and which hosts are blamed.",
        [shared.CLUSTER, shared.NAMESPACE],
        [
            (4, [_count(status, about) for status, about in _COUNTED.items()]),
            (12, [_jobs()]),
            (10, [_lost_by_cause() | _HISTORY, _lost_by_job() | _HISTORY]),
            (10, [_faulty_hosts() | _HISTORY, _origins() | _HISTORY]),
            (10, [_slow_hosts() | _HISTORY, _blames() | _HISTORY]),
            (8, [_jobs_over_time(), shared.ranks_by_state(of_fleet, of_states)]),
        ],
        since="3h",
    )


def _count(status: Status, about: str) -> Json:
    name, colour = shared.STATUS_NAMES[status]
    expr = f"sum({shared.status(of_fleet)} == bool {status:d})"
    return panels.stat(name.capitalize(), about, expr, steps=[(None, "text"), (1, colour)])


def _jobs() -> Json:
    rows = f"topk({_MAX_JOBS}, {shared.status(of_fleet)})"
    ranks = f"max by ({JOB}) (last_over_time({of_fleet(records.RANKS)}[$__range]))"
    stuck = of_fleet(records.STATES, 'state="stuck"')
    lost = f"max by ({JOB}) ({of_fleet(summaries.SLOWNESS)})"
    return panels.table(
        "Jobs",
        f"Up to {_MAX_JOBS} jobs of this time range, the most urgent first. One that has ended "
        "keeps its last status and verdict.",
        rows,
        [
            Value("Status", rows, width=100, names=shared.STATUS_NAMES),
            Label("Job", "run", 180, links.ROWS_JOB),
            Label("Verdict", "summary"),
            Value("Ranks", ranks, width=90),
            Value("Stuck", f"max by ({JOB}) ({stuck})", width=90),
            Value("Lost to stragglers", lost, "percentunit", 160),
            Value("As of", shared.last_summary(of_fleet), AGO, 150, links.ROWS_JOB_THEN),
        ],
        key=JOB,
        empty=shared.NO_JOB,
    )


def _hours(record: str, by: str) -> str:
    """What a total has grown by in the time range. ``increase`` would leave out its first sample,
    which holds a job's start-up."""
    total = f"max_over_time({of_fleet(record)}[$__range])"
    before = f"max_over_time({of_fleet(record)}[$__range] offset $__range)"
    return f"sum by ({by}) (clamp_min({total} - {before}, 0) or {total}) / 3600"


def _lost_by_cause() -> Json:
    by = "cluster, cause"
    lost, counted = _hours(summaries.LOST, by), _hours(summaries.COUNTED, "cluster")
    rows = f"{lost} > 0"
    return panels.table(
        "GPU-hours lost by cause",
        "Over all jobs, with one GPU for each rank. The share is of all their GPU-hours.",
        rows,
        [
            Label("Cause", "cause"),
            Value("GPU-hours", rows, "short"),
            Value("Share", f"{lost} / on (cluster) group_left () ({counted})", "percentunit"),
        ],
        scope=panels.SCOPE_COLUMNS[1:],
        key=by,
        empty=shared.NOT_COUNTED,
    )


def _lost_by_job() -> Json:
    lost = _hours(summaries.LOST, JOB)
    worst = f"topk by ({JOB}) (1, {_hours(summaries.LOST, f'{JOB}, cause')}) * 0"
    rows = f"topk({_MAX_LOSERS}, {worst} + on ({JOB}) group_left () {lost} > 0)"
    return panels.table(
        "GPU-hours lost by job",
        f"The {_MAX_LOSERS} jobs that lost most, with one GPU for each rank.",
        rows,
        [
            Label("Job", "run", link=links.ROWS_JOB_LATELY),
            Value("GPU-hours", rows, "short", 110),
            Value(
                "Goodput", f"1 - {lost} / ({_hours(summaries.COUNTED, JOB)})", "percentunit", 100
            ),
            Label("Main cause", "cause", 120),
        ],
        key=JOB,
        empty=shared.NOT_COUNTED,
    )


def _episodes(began: str, by: str) -> str:
    return f"sum by ({by}) (changes({began}[$__range]) + 1)"


def _hosts(title: str, about: str, role: str, empty: str) -> Json:
    began = of_fleet(summaries.EPISODE, 'host!=""', f'role="{role}"')
    rows = f"topk({_MAX_HOSTS}, {_episodes(began, _HOST)})"
    return panels.table(
        title,
        f"{about} An episode counts once however long it lasts. Where targets have a node label, "
        "that is the host.",
        rows,
        [
            Label("Host", "host"),
            Value("Episodes", rows),
            Value("Jobs", f"count by ({_HOST}) ({highest(began, f'{JOB}, host')})"),
            Value("Latest began", milliseconds(highest(began, _HOST)), AGO, 150),
        ],
        scope=panels.SCOPE_COLUMNS[1:],
        key=_HOST,
        empty=empty,
    )


def _faulty_hosts() -> Json:
    about = "How often a verdict had evidence against each host. A script's mistake is none."
    return _hosts("Hosts blamed", about, "culprit", "No host has been blamed")


def _slow_hosts() -> Json:
    about = (
        "How often a rank on each host slowed a job. Episodes in many jobs point at the host, and "
        "in one job at its code."
    )
    return _hosts("Hosts of stragglers", about, "straggler", "No rank has been a straggler")


def _origins() -> Json:
    began, by = of_fleet(summaries.FAILURE, 'origin!=""'), "cluster, origin"
    rows = _episodes(began, by)
    return panels.table(
        "Failures by origin",
        "Whose fault each hang or failure was. Those of one job within five minutes count as one.",
        rows,
        [
            Label("Origin", "origin"),
            Value("Failures", rows),
            Value("Jobs", f"count by ({by}) ({highest(began, f'{JOB}, origin')})"),
            Value("Latest began", milliseconds(highest(began, by)), AGO, 150),
        ],
        scope=panels.SCOPE_COLUMNS[1:],
        key=by,
        empty="No job has hung or failed",
    )


def _blames() -> Json:
    seen = highest(of_fleet(summaries.BLAME), f"{JOB}, rank, host, node, cause")
    rows = milliseconds(f"topk({_MAX_BLAMES}, {seen})")
    return panels.table(
        "Latest blames",
        "Each rank that was named a culprit or a straggler. The time leads to the job as it was.",
        rows,
        [
            Value("Last named", rows, AGO, 150, links.ROWS_JOB_THEN),
            Label("Host", "host"),
            Label("Node", "node"),
            Label("Cause", "cause", 110),
            Label("Rank", "rank", 80),
            Label("Job", "run"),
        ],
        empty="No rank has been blamed",
    )


def _jobs_over_time() -> Json:
    going = {
        code: named
        for code, named in shared.STATUS_NAMES.items()
        if code not in (Status.EVICTED, Status.CANCELLED, Status.FINISHED, Status.LOST)
    }
    return panels.series(
        "Jobs by status",
        "A failed job counts for five minutes after its end.",
        [
            Query(f"sum({of_fleet(summaries.STATUS)} == bool {code})", name)
            for code, (name, _) in going.items()
        ],
        "none",
        stacked=dict(going.values()),
    )
