"""The Grafana dashboards, one module for each."""

import copy

from rankwatch.mixin.dashboards import fleet, job, rank
from rankwatch.mixin.panels import Json
from rankwatch.mixin.settings import DEFAULTS, Settings


def every(settings: Settings = DEFAULTS) -> list[Json]:
    boards = [fleet.dashboard(), job.dashboard(settings), rank.dashboard(settings)]
    return [_narrowed(board, settings) for board in boards]


def _narrowed(board: Json, settings: Settings) -> Json:
    board = copy.deepcopy(board)  # the dashboards share their variables
    for variable in board["templating"]["list"]:
        variable["query"] = settings.select(variable["query"])
    for panel in board["panels"]:
        for target in panel["targets"]:
            target["expr"] = settings.select(target["expr"])
    return board


def provisioning() -> Json:
    """For Grafana's ``provisioning/dashboards`` directory."""
    provider = {
        "name": "rankwatch",
        "folder": "rankwatch",
        "type": "file",
        "options": {"path": "/var/lib/grafana/dashboards/rankwatch"},
    }
    return {"apiVersion": 1, "providers": [provider]}
