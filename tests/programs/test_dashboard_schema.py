"""The dashboards against Grafana's schema, which TypeScript's compiler checks."""

import copy

from tests.harness import grafana
from tests.unit.test_dashboards import BOARDS


def test_they_fit_grafanas_schema_which_refuses_mistakes(tmp_path):
    def with_mistake(kind, *path, value):
        panel = copy.deepcopy(next(p for p in BOARDS["job"]["panels"] if p["type"] == kind))
        holder = panel
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        return {**BOARDS["job"], "panels": [panel]}

    mistakes = {
        "steps": with_mistake("stat", "fieldConfig", "defaults", "thresholds", "steps", value=""),
        "misplaced": with_mistake("table", "mappings", value=[]),
        "choice": with_mistake("timeseries", "options", "legend", "placement", value="under"),
        "unknown": with_mistake(
            "state-timeline", "fieldConfig", "defaults", "custom", "x", value=1
        ),
    }
    errors = grafana.type_errors(BOARDS | mistakes, tmp_path)
    assert errors.keys() == mistakes.keys(), errors
