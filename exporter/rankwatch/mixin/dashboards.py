"""The Grafana dashboard. Panels show the worst ranks, so that a large job stays readable."""

from __future__ import annotations

from rankwatch import catalogue
from rankwatch.catalogue import Metric, State
from rankwatch.mixin import panels
from rankwatch.mixin.panels import Json, Query

_WORST = 20
# From the least worrying to the most.
_STATES = [
    (State.RUNNING, "green"),
    (State.EXITED, "text"),
    (State.INITIALIZING, "blue"),
    (State.IDLE, "yellow"),
    (State.STUCK, "orange"),
    (State.GIL, "purple"),
    (State.FROZEN, "dark-purple"),
    (State.FAILED, "red"),
]
_PLACE = 'cluster=~"$cluster", namespace=~"$namespace"'
_JOB = f'{_PLACE}, run="$run"'


def _of_job(metric: Metric, *matchers: str) -> str:
    return f"{metric}{{{', '.join([_JOB, *matchers])}}}"


def _in_state(state: State) -> str:
    return _of_job(catalogue.WORKER_STATE, f'state="{state.value}"')


def _state_code() -> str:
    """A rank's state as its index in ``_STATES``."""
    terms = [f"({_in_state(state)} == 1) * {index}" for index, (state, _) in enumerate(_STATES)]
    return f"max by (rank) ({' or '.join(terms)})"


def job() -> Json:
    oldest, in_flight = _of_job(catalogue.OLDEST), _of_job(catalogue.IN_FLIGHT)
    healthy = _of_job(catalogue.WORKER_HEALTHY)
    numbers = [
        panels.stat("Ranks", "Workers that are being exported.", f"count({healthy})", "short"),
        panels.stat(
            "Stuck ranks",
            "Ranks that have waited past the job's threshold. Usually these are the victims.",
            f"sum({_in_state(State.STUCK)})",
            "short",
            panels.BAD_ABOVE_ZERO,
        ),
        panels.stat(
            "Unhealthy ranks",
            "Ranks that are dead or frozen, hold their GIL, or report a backend error.",
            f"sum(1 - {healthy})",
            "short",
            panels.BAD_ABOVE_ZERO,
        ),
        panels.stat(
            "Longest wait", "The age of the oldest operation in flight.", f"max({oldest})", "s"
        ),
    ]
    states = panels.timeline(
        "Rank states",
        f"The {_WORST} ranks in the worst state at each moment.",
        Query(f"topk({_WORST}, {_state_code()})", "rank {{rank}}"),
        [(state.value, colour) for state, colour in _STATES],
    )
    waiting = panels.table(
        "Who is waiting",
        "The oldest operations in flight. A member of the group that is not listed has not come.",
        f"topk({_WORST}, max by (rank, group, instance) ({oldest}) > 0)",
        {"rank": "Rank", "group": "Group", "instance": "Agent", "Value": "Waiting for"},
        "s",
    )
    ages = panels.series(
        "Oldest operation in flight",
        "By group, against the threshold past which a rank that makes no progress is stuck.",
        [
            Query(f"topk({_WORST}, max by (group) ({oldest}))", "group {{group}}"),
            Query(f"min({_of_job(catalogue.STUCK_AFTER)})", "threshold"),
        ],
        "s",
    )
    counts = panels.series(
        "Operations in flight",
        "Enqueued and not finished, added up over the members of each group.",
        [Query(f"topk({_WORST}, sum by (group) ({in_flight}))", "group {{group}}")],
        "short",
    )
    done = f"rate({_of_job(catalogue.COMPLETED)}[$__rate_interval])"
    throughput = panels.series(
        "Operations completed",
        "Per second and member, in the busiest groups.",
        [Query(f"topk({_WORST}, avg by (group) ({done}))", "group {{group}}")],
        "ops",
    )
    waited = f"rate({_of_job(catalogue.WAIT_SECONDS)}[$__rate_interval])"
    counters = panels.series(
        "Time in torch's wait counters",
        "The share of time that the worst rank spent in waits that have ended. Needs torch 2.10.",
        [Query(f"topk(10, max by (counter) ({waited}))", "{{counter}}")],
        "percentunit",
    )
    slow = panels.series(
        "Time lost to stragglers",
        "The share of the job's time that it lost to each of its slowest ranks.",
        [Query(f"topk(5, max by (rank) ({_of_job(catalogue.STRAGGLER_SCORE)}))", "rank {{rank}}")],
        "percentunit",
    )
    share = f"rate({_of_job(catalogue.WAITED)}[$__rate_interval])"
    shares = panels.series(
        "Time spent waiting",
        "The share of time with something in flight, on average over each group's members.",
        [Query(f"topk({_WORST}, avg by (group) ({share}))", "group {{group}}")],
        "percentunit",
    )
    info = catalogue.WORKER_INFO
    return panels.dashboard(
        "rankwatch-job",
        "rankwatch / Job",
        "One training job: who is stuck, who is unhealthy, and what is in flight.",
        [
            panels.variable("cluster", str(info), optional=True),
            panels.variable("namespace", f'{info}{{cluster=~"$cluster"}}', optional=True),
            panels.variable("run", f"{info}{{{_PLACE}}}"),
        ],
        [
            (4, numbers),
            (9, [states, waiting]),
            (8, [ages, counts]),
            (8, [slow, shares]),
            (8, [throughput, counters]),
        ],
    )


def every() -> list[Json]:
    return [job()]


def provisioning() -> Json:
    """For Grafana's ``provisioning/dashboards`` directory."""
    provider = {
        "name": "rankwatch",
        "folder": "rankwatch",
        "type": "file",
        "options": {"path": "/var/lib/grafana/dashboards/rankwatch"},
    }
    return {"apiVersion": 1, "providers": [provider]}
