"""What ``rankwatch generate`` writes, and the copies that are checked in."""

import subprocess

from rankwatch import catalogue, runbooks
from rankwatch.diagnosis.verdict import Cause
from rankwatch.mixin import reference, rules
from tests.harness import needs
from tests.harness.site import RANKWATCH, ROOT


def tree(root):
    paths = [path for name in ("alerts", "dashboards") for path in (root / name).rglob("*")]
    return {str(path.relative_to(root)): path.read_text() for path in paths if path.is_file()}


def test_the_checked_in_files_are_fresh(tmp_path):
    subprocess.run([*RANKWATCH, "generate", "--out", tmp_path], check=True)
    assert tree(ROOT) == tree(tmp_path), "run: make generate"
    for path, text in reference.contents(ROOT).items():
        assert path.read_text() == text, f"{path} is stale; run: make generate"


def test_an_unusable_out_says_so(tmp_path):
    (tmp_path / "file").touch()
    command = [*RANKWATCH, "generate", "--out", tmp_path / "file"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--out: cannot write" in done.stderr


def test_every_alert_has_a_runbook_and_every_cause_is_in_the_culprits():
    assert runbooks.every().keys() == {alert.name for alert in rules.ALERTS}
    of_ranks = set(Cause) - {Cause.NETWORK, Cause.IDLE, Cause.PAUSE}
    assert all(f"| `{cause.value}` |" in runbooks.every()["TorchRankCulprit"] for cause in of_ranks)


def test_amtool_accepts_the_routing():
    example = ROOT / "alerts/alertmanager.example.yml"
    subprocess.run([needs.program("amtool"), "check-config", example], check=True)


def test_no_metric_has_a_label_that_prometheus_owns():
    assert not {"job", "instance"} & {label for m in catalogue.METRICS for label in m.labels}
