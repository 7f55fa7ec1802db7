"""Links between the dashboards, and from them to the agents.

Grafana leaves ``&`` and ``#`` as they are in a value unless it is told to encode them.
"""

from rankwatch.mixin.panels import Link
from rankwatch.mixin.settings import Settings

FLEET, JOB, RANK = "rankwatch-fleet", "rankwatch-job", "rankwatch-rank"

_ROW, _SERIES = "__data.fields", "__field.labels"
_RUN = "${run:percentencode}"
_SAME_TIME = "${__url_time_range}"
_AROUND_VALUE = "time=${__value.raw}&time.window=3600000"


def _to(uid: str, source: str, labels: list[str], *more: str) -> str:
    """A label that is missing becomes an empty value, which matches just such series."""
    values = [f"var-{name}=${{{source}.{name}:percentencode}}" for name in labels]
    return f"/d/{uid}?" + "&".join(["var-datasource=${datasource:percentencode}", *values, *more])


_SCOPE = ["cluster", "namespace"]
ROWS_JOB = Link("This job", _to(JOB, _ROW, [*_SCOPE, "run"], _SAME_TIME))
ROWS_JOB_LATELY = Link("This job", _to(JOB, _ROW, [*_SCOPE, "run"], "from=now-7d&to=now"))
ROWS_JOB_THEN = Link("The job at that time", _to(JOB, _ROW, [*_SCOPE, "run"], _AROUND_VALUE))
ROWS_RANK = Link("This rank", _to(RANK, _ROW, [*_SCOPE, "rank"], f"var-run={_RUN}", _SAME_TIME))
SERIES_RANK = Link(
    "This rank", _to(RANK, _SERIES, [*_SCOPE, "rank"], f"var-run={_RUN}", _SAME_TIME)
)


def to_agent(settings: Settings, title: str, route: str = "") -> Link:
    """To the agent in a row's ``instance``: its status page, or a route for the row's rank."""
    agent = settings.agent_url(f"${{{_ROW}.instance:raw}}")
    rank = f"&rank=${{{_ROW}.rank}}" if route else ""
    return Link(title, f"{agent}/{route}?run={_RUN}{rank}")


def to_incidents(settings: Settings) -> list[Link]:
    """To the job's incidents on their server, if there is one."""
    url = f"{settings.incidents_url('${namespace:percentencode}')}/incidents?run={_RUN}"
    return [Link("Incidents", url)] if settings.incidents_base else []
