"""The rules as they are generated, and the flags that change them. promtool is not needed."""

import re

import pytest

from rankwatch import catalogue
from rankwatch.cli.app import app
from rankwatch.mixin import flags, rules, scenarios


@pytest.fixture(scope="module")
def shipped():
    return scenarios.every()


@pytest.mark.parametrize("alert", rules.ALERTS, ids=lambda alert: f"{alert.name}-{alert.severity}")
def test_some_scenario_has_each_alert_silent_then_firing_then_resolved(alert, shipped):
    def alert_history(scenario):
        return "".join(
            "F"
            if (alert.name, alert.severity) in [(a["alertname"], a["severity"]) for a in firing]
            else "-"
            for _, firing in sorted(scenario.checks.items())
        )

    assert any(c.startswith("-") and "F-" in c for c in map(alert_history, shipped))


def test_a_severity_for_an_unhealthy_worker_does_not_make_a_restart_page():
    (group,) = rules.rule_file(flags.parse(severities=["TorchWorkerUnhealthy=page"]))["groups"]
    both = [rule for rule in group["rules"] if rule.get("alert") == "TorchWorkerUnhealthy"]
    restarts = [rule["labels"]["severity"] for rule in both if "restarting" in rule["expr"]]
    assert (restarts, {rule["labels"]["severity"] for rule in both}) == (
        ["warning"],
        {"page", "warning"},
    )


def test_a_paging_rule_reads_only_what_the_agents_export():
    exported = {metric.name for metric in catalogue.METRICS}
    for alert in (alert for alert in rules.ALERTS if alert.is_page):
        assert set(re.findall(r"[\w:]*(?:torch|rankwatch)_[\w:]+", alert.expr)) <= exported
        assert "offset" not in alert.expr


@pytest.mark.parametrize("name", ["user", "account", "partition", "page", "pod"])
def test_a_label_that_the_first_release_took_is_still_taken(name):
    (group,) = rules.rule_file(flags.parse(labels=[f"{name}=ours"]))["groups"]
    assert {rule["labels"][name] for rule in group["rules"]} == {"ours"}


@pytest.mark.parametrize(
    ("given", "spelled"),
    [
        ("job=rankwatch", 'job="rankwatch"'),
        (" { job = \"a,b\", ns!~'x\\\\d+', } ", 'job="a,b", ns!~"x\\\\d+"'),
        ("run=~llm-\\d+$,pod!=", 'run=~"llm-\\\\d+$", pod!=""'),
        ("{}", ""),
    ],
)
def test_a_selector_is_read_as_people_type_it(given, spelled):
    assert flags.parse([given]).selector == spelled


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        ("--selector=job", 'expected PromQL matchers, such as job="rankwatch"'),
        ('--selector=job=="a"', "expected PromQL matchers"),
        ('--selector=job="a" ns="b"', "expected PromQL matchers"),
        ('--selector=job=~"("', "expected a regular expression"),
        ('--selector=job=~"(?!a).*"', "use !~"),
        ('--selector=job=~"\\d"', "must be doubled"),
        ("--selector=rank=0", "select by run, or by a label of the scrape target"),
        ("--label=team", "expected NAME=VALUE"),
        ("--label=my-team=ml", "expected NAME=VALUE"),
        ("--label=cluster=prod", "set it on the scrape targets"),
        ("--label=host=a", "choose another name"),
        ("--label=role=training", "choose another name"),
        ("--label=severity=page", "use --severity"),
        ("--label=team={{ .x }}", "cannot hold"),
        ("--severity=TorchStuck=page", "TorchCollectiveStuck"),
        ("--runbook-base=wiki.example", "expected an http or https URL"),
        ("--agent-base=https://proxy.example", "expected {instance}"),
    ],
)
def test_a_bad_flag_is_named_with_its_fix_and_nothing_is_written(tmp_path, capfd, flag, fix):
    assert app(["generate", "--out", str(tmp_path), flag], standalone_mode=False) == 2
    said = capfd.readouterr().err
    assert f"{flag.partition('=')[0]}: cannot use" in said
    assert fix in said
    assert list(tmp_path.iterdir()) == []
