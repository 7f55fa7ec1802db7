"""What ``rankwatch generate`` writes, and the copies that are checked in."""

import json
import re
import subprocess

import pytest

from rankwatch import catalogue, runbooks
from rankwatch.diagnosis.verdict import Cause
from rankwatch.mixin import dashboards, files, reference, rules
from tests.harness import needs
from tests.harness.site import RANKWATCH, ROOT

PANELS = [panel for board in dashboards.every() for panel in board["panels"]]


def tree(root):
    paths = [path for name in ("alerts", "dashboards") for path in (root / name).rglob("*")]
    return {str(path.relative_to(root)): path.read_text() for path in paths if path.is_file()}


def test_the_checked_in_files_are_fresh(tmp_path):
    subprocess.run([*RANKWATCH, "generate", "--out", tmp_path], check=True)
    assert tree(ROOT) == tree(tmp_path), "run: make generate"
    assert (ROOT / "docs/metrics.md").read_text() == reference.page(), "run: make generate"


def test_an_unusable_out_says_so(tmp_path):
    (tmp_path / "file").touch()
    command = [*RANKWATCH, "generate", "--out", tmp_path / "file"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--out: cannot write" in done.stderr


def test_the_rules_pass_their_promtool_tests():
    promtool = needs.program("promtool")
    subprocess.run([promtool, "check", "rules", ROOT / "alerts/rankwatch.rules.yml"], check=True)
    subprocess.run([promtool, "test", "rules", ROOT / "alerts/rankwatch.tests.yml"], check=True)


def test_every_alert_fires_in_some_promtool_test():
    told = files.contents()["alerts/rankwatch.tests.yml"]
    assert set(re.findall(r'alertname="(\w+)"', told)) == {alert.name for alert in rules.ALERTS}


def test_every_alert_has_a_runbook_and_every_cause_is_in_the_culprits():
    assert runbooks.every().keys() == {alert.name for alert in rules.ALERTS}
    of_ranks = set(Cause) - {Cause.NETWORK, Cause.IDLE}
    assert all(f"| `{cause.value}` |" in runbooks.every()["TorchRankCulprit"] for cause in of_ranks)


def test_amtool_accepts_the_routing():
    example = ROOT / "alerts/alertmanager.example.yml"
    subprocess.run([needs.program("amtool"), "check-config", example], check=True)


def test_no_metric_has_a_label_that_prometheus_owns():
    assert not {"job", "instance"} & {label for m in catalogue.METRICS for label in m.labels}


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_follows_the_dashboard_linters_rules(panel):
    defaults = panel["fieldConfig"]["defaults"]
    assert panel["description"]
    assert defaults["unit"]
    assert defaults["thresholds"]["steps"][0]["value"] is None
    assert panel["datasource"] == {"type": "prometheus", "uid": "${datasource}"}
    assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])
    for target in panel["targets"]:
        assert set(re.findall(r"\[(.*?)\]", target["expr"])) <= {"$__rate_interval"}


def test_every_variable_that_a_dashboard_uses_is_declared():
    for board in dashboards.every():
        used = set(re.findall(r"\$\{?([a-z]+)", json.dumps(board)))
        assert used == {variable["name"] for variable in board["templating"]["list"]}
