"""The dashboards against the rules of Grafana's dashboard-linter."""

import json
import re

import pytest

from rankwatch import catalogue
from rankwatch.mixin import dashboards, records, summaries
from rankwatch.mixin.settings import Settings

BOARDS = {board["uid"].removeprefix("rankwatch-"): board for board in dashboards.every()}
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
SCRAPED = {metric.name for metric in catalogue.METRICS}
SELECTOR = re.compile(r"(?<![\w:])(\w*:?(?:torch|rankwatch)_[\w:]+)(\{(?:`.*?`|[^}])*\})?")

every_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)


def targets(board):
    return [target for panel in board["panels"] for target in panel["targets"]]


def queries(board):
    variables = [variable["query"] for variable in board["templating"]["list"][1:]]
    return [*variables, *(target["expr"] for target in targets(board))]


@every_board
def test_variables_follow_the_linters_rules(board):
    source, *variables = board["templating"]["list"]
    assert (source["name"], source["label"]) == ("datasource", "Data source")
    assert (source["type"], source["query"]) == ("datasource", "prometheus")
    assert board["editable"] is False
    for variable in variables:
        assert (variable["type"], variable["datasource"]) == ("query", SOURCE)
        assert variable["refresh"] == 2  # when the time range changes
    used = set(re.findall(r"\$\{?([a-z]+)", json.dumps(board)))
    assert used == {variable["name"] for variable in [source, *variables]}


@every_board
def test_panels_follow_the_linters_rules(board):
    """Units are looked up in Grafana's list where panels are displayed."""
    assert len({panel["title"] for panel in board["panels"]}) == len(board["panels"])
    for panel in board["panels"]:
        defaults = panel["fieldConfig"]["defaults"]
        assert all([panel["title"], panel["description"], panel["targets"], defaults["unit"]])
        assert defaults["thresholds"]["steps"][0]["value"] is None
        assert all(each["datasource"] == SOURCE for each in [panel, *panel["targets"]])
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])


@every_board
def test_queries_follow_the_linters_rules(board):
    for expr in queries(board):
        assert set(re.findall(r"\[(.*?)\]", expr)) <= {"$__rate_interval", "$__range"}
        assert set(re.findall(r"rate\(.*?\[(.*?)\]", expr)) <= {"$__rate_interval"}
        assert set(re.findall(r"([\w]*)\(*\w+_total\b", expr)) <= {"rate", "irate", "increase"}


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("fleet", ["cluster", "namespace"]),
        ("job", ["cluster", "namespace", "run"]),
        ("rank", ["cluster", "namespace", "run", "rank"]),
    ],
)
def test_every_selector_names_a_series_that_exists_and_heeds_the_variables(name, variables):
    """This test replaces the linter's rules on the job and instance labels."""
    for target in targets(BOARDS[name]):
        for metric, matchers in SELECTOR.findall(target["expr"]):
            assert metric in {*SCRAPED, *records.RECORDS, *summaries.RECORDS}
            of_job = metric in (summaries.STATUS, summaries.SUMMARY)
            expected = [variable for variable in variables if not (of_job and variable == "rank")]
            assert re.findall(r"\$\{?(\w+)", matchers) == expected


@pytest.mark.parametrize("name", ["fleet", "job"])
def test_no_panel_reads_the_history_of_every_rank(name):
    for target in targets(BOARDS[name]):
        for found in SELECTOR.finditer(target["expr"]):
            is_history = target["range"] or target["expr"][found.end() :].startswith("[")
            assert not (is_history and found[1] in SCRAPED), found[0]


def test_settings_reach_every_selector_and_leave_nothing_behind():
    plain = json.dumps(dashboards.every())
    for board in dashboards.every(Settings(selector='job="ours"', labels={"team": "ml"})):
        for expr in queries(board):
            for metric, matchers in SELECTOR.findall(expr):
                assert ('job="ours"' if metric in SCRAPED else 'team="ml"') in matchers
    assert json.dumps(dashboards.every()) == plain
