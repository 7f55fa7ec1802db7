"""The rules under promtool, of Prometheus 2 and 3."""

import dataclasses
import functools
import subprocess

import pytest

from rankwatch import catalogue
from rankwatch.mixin import flags, rules, scenarios
from rankwatch.mixin.files import to_yaml
from rankwatch.mixin.promtool import Scenario, ScrapedJob
from rankwatch.mixin.settings import DEFAULTS
from tests.harness import needs
from tests.harness.promtool import check_with
from tests.harness.site import RANKWATCH, ROOT

EVERY_FLAG = [
    '--selector=job="50% \\"ours\\""',
    "--selector={run=~'l.*'}",
    "--label=team=100% ü",
    "--severity=critical=page",
    "--severity=TorchStraggler=info",
    "--runbook-base=https://wiki.example/ml/",
    "--dashboard-base=https://grafana.example/",
    "--agent-base=https://proxy.example/to/{instance}",
]
OURS = {"job": '50% "ours"'}


@pytest.fixture(params=[pytest.param("promtool", marks=pytest.mark.slow), "promtool3"])
def promtool(request):
    needs.program(request.param)  # so that a test skips before it makes its scenarios
    return functools.partial(check_with, request.param)


@pytest.fixture(scope="module")
def customised(tmp_path_factory):
    out = tmp_path_factory.mktemp("generated")
    subprocess.run([*RANKWATCH, "generate", "--out", out, *EVERY_FLAG], check=True)
    return out / "alerts"


def play(promtool, folder, rule_file, scenario, **more):
    test_file_content = scenarios.test_file(str(rule_file), [scenario])
    test_file_content["tests"][0] |= more
    (folder / "tests.yml").write_text(to_yaml(test_file_content))
    promtool("test", "rules", folder / "tests.yml")


def side_by_side(cases, label, **target):
    """All scenarios in one Prometheus. Their jobs differ in nothing but that label."""
    combined, checks = Scenario("all", cases[0].step), []
    for number, scenario in enumerate(cases):

        def placed(labels, number=number):
            return {**labels, label: f"{number}-{labels.get(label, '')}"}

        for (name, labels), samples in scenario.series.items():
            combined.series[name, frozenset({**placed(dict(labels)), **target}.items())] = samples
        own = {at: tuple(map(placed, firing)) for at, firing in scenario.checks.items()}
        for check in Scenario("", scenario.step, checks=own).as_test()["promql_expr_test"]:
            checks.append(
                {**check, "expr": check["expr"].replace("}", f',{label}=~"{number}-.*"}}')}
            )
    return combined, checks


def test_the_shipped_rules_pass_the_shipped_tests(promtool):
    promtool("check", "rules", ROOT / "alerts/rankwatch.rules.yml")
    promtool("test", "rules", ROOT / "alerts/rankwatch.tests.yml")


@pytest.mark.parametrize(
    ("step", "label"),
    [pytest.param(2, "cluster", marks=pytest.mark.slow), (30, "cluster"), (60, "namespace")],
)
def test_the_rules_hold_at_any_interval_and_for_jobs_that_share_a_name(
    promtool, tmp_path, step, label
):
    combined, checks = side_by_side(scenarios.every(step), label)
    play(promtool, tmp_path, ROOT / "alerts/rankwatch.rules.yml", combined, promql_expr_test=checks)


def test_hosts_scraped_at_different_moments_page_once_and_not_for_a_checkpoint(promtool, tmp_path):
    """Each host is scraped once a minute, half a minute apart, and rules run every 10 s."""
    scenario = Scenario("skewed", 10)
    job = ScrapedJob(scenario, stop=900)
    job.waits("0", 50, 250)
    job.put(catalogue.PAUSED, 1, 50, 250 + 90, rank="1")
    job.waits("0", 480, 780)
    blamed = {"rank": "1", "host": "node", "cause": "absent"}
    for suspected, named, over in [(60, 180, 250), (540, 610, 780)]:
        job.put(catalogue.SUSPECT, 1, suspected, named, **blamed)
        job.put(catalogue.CULPRIT, 1, named, over, **blamed)
    for (_, labels), samples in scenario.series.items():
        phase, truth = 30 * (("rank", "1") in labels), dict(samples)
        samples.clear()  # between its scrapes a series keeps the value that was last seen
        seen = {at: at - (at - phase) % 60 for at in range(0, 900, 10)}
        samples |= {at: truth[then] for at, then in seen.items() if then in truth}
    firing = [
        (range(180, 300), job.alert("TorchJobPaused", "warning")),
        (range(630, 810), job.alert("TorchRankCulprit", **blamed)),
        (range(660, 780), job.alert("TorchCollectiveStuck")),  # which the culprit inhibits
    ]
    for at in range(0, 900, 10):
        scenario.expect(at, *(alert for times, alert in firing if at in times))
    play(promtool, tmp_path, ROOT / "alerts/rankwatch.rules.yml", scenario)


@pytest.mark.slow
def test_customised_rules_pass_their_own_tests_and_amtool_takes_the_routing(promtool, customised):
    promtool("test", "rules", customised / "rankwatch.tests.yml")
    routes = ["config", "routes", "test", f"--config.file={customised}/alertmanager.example.yml"]
    for severity, receiver in [("page", "rankwatch-pages"), ("info", "rankwatch-warnings")]:
        found = subprocess.check_output([needs.program("amtool"), *routes, f"severity={severity}"])
        assert found.decode().strip() == receiver
    by_origin = {"code": ["authors"], "machine": ["operators"], "unknown": []}
    for origin, receivers in by_origin.items():
        command = [needs.program("amtool"), *routes, "severity=page", f"origin={origin}"]
        found = subprocess.check_output(command, text=True).strip().split(",")
        assert found == [f"rankwatch-{name}" for name in (*receivers, "pages")]


def test_a_selector_keeps_other_series_out(promtool, customised, tmp_path):
    settings = flags.parse(
        labels=["team=100% ü"], severities=["critical=page", "TorchStraggler=info"]
    )
    combined, checks = side_by_side(scenarios.every(60, settings), "cluster", **OURS)
    theirs = ScrapedJob(combined, job="theirs")
    theirs.waits("0", 0)
    theirs.becomes("1", "failed", 0, reason="dead")
    checks.append({"expr": 'ALERTS{cluster=""}', "eval_time": "600s", "exp_samples": []})
    play(promtool, tmp_path, customised / "rankwatch.rules.yml", combined, promql_expr_test=checks)


def test_two_rule_sets_with_different_labels_stay_apart(promtool, tmp_path):
    scenario, groups = Scenario("two teams", 60), []
    for team in "ab":
        settings = dataclasses.replace(DEFAULTS, selector=f'job="{team}"', labels={"team": team})
        groups.append({**rules.rule_file(settings)["groups"][0], "name": team})
        ScrapedJob(scenario, job=team, run=team).waits("0", 0)
    firing = {"alertname": "TorchCollectiveStuck", "severity": "critical", "origin": "unknown"}
    scenario.expect(300, *({**firing, "run": team, "team": team} for team in "ab"))
    (tmp_path / "rules.yml").write_text(to_yaml({"groups": groups}))
    play(promtool, tmp_path, tmp_path / "rules.yml", scenario)


def test_with_the_incidents_server_a_pages_links_outlive_the_job(promtool, tmp_path):
    settings = flags.parse(incidents_base="https://saved.example/{namespace}/")
    (tmp_path / "rules.yml").write_text(to_yaml(rules.rule_file(settings)))
    scenario, name = Scenario("page", 60), "20270115T080000Z-l-m-stuck-0a1b2c"
    job = ScrapedJob(scenario, run="l & m", namespace="ml", stop=181).introduced()
    job.pages("TorchInitStuck", 60, until=181)
    job.put(catalogue.PAGE_TEXT, 60, 60, 120, summary="it waits")
    job.put(catalogue.PAGE_TEXT, 120, 120, 181, summary="it waits", incident=f"n7:/a <b>/{name}")

    def check(at, saved, path):
        where = "?run=l+%26+m'  # on node, through ssh or kubectl exec"
        annotations = {
            "summary": "The rendezvous does not finish.",
            "description": "Ranks of l & m have been in init_process_group for too long. "
            f"The verdict: it waits.{saved}",
            "runbook_url": "https://saved.example/ml/runbooks/TorchInitStuck",
            "incident_url": f"https://saved.example/ml/incidents{path}",
            "status_url": "http://node:29310/?run=l+%26+m",
            "stacks": f"curl 'http://localhost:29310/stacks{where}",
            "trace": f"curl 'http://localhost:29310/trace{where}",
        }
        labels = {"severity": "critical", "origin": "unknown", "run": "l & m", "namespace": "ml"}
        alerts = [{"exp_labels": labels, "exp_annotations": annotations}]
        return {"alertname": "TorchInitStuck", "eval_time": f"{at}s", "exp_alerts": alerts}

    saved = f" The incident is saved in n7:/a <b>/{name}", f"/{name}/report.html"
    checks = [check(60, "", "?run=l+%26+m"), check(120, *saved), check(660, *saved)]
    play(promtool, tmp_path, tmp_path / "rules.yml", scenario, alert_rule_test=checks)


def test_a_customised_page_has_its_text_and_links(promtool, customised, tmp_path):
    scenario = Scenario("page", 60)
    job = ScrapedJob(scenario, run="l & m", namespace="ml", **OURS).introduced()
    job.waits("0", 0)
    job.put(catalogue.HOST_STALLED, None, group="0")
    job.put(catalogue.HOST_TIME_LEFT, lambda waited: 600 - waited, group="0")
    job.pages("TorchCollectiveStuck", 120, origin="storage")
    job.put(catalogue.PAGE_TEXT, 1, 120, summary="it is older", instance="follower:29310")
    job.put(catalogue.PAGE_TEXT, 9, 120, summary="it is full", advice="Free 10% <now>")
    where = "?run=l+%26+m'  # on node, through ssh or kubectl exec"
    expected = {
        "exp_labels": {"severity": "page", "team": "100% ü", "origin": "storage"}
        | {"run": "l & m", "namespace": "ml"},
        "exp_annotations": {
            "summary": "Free 10% <now>.",
            "description": "Free 10% <now>. Ranks of l & m have waited 3m 0s for a collective. The "
            "verdict: it is full. In no collective: rank 1. torch times out in 7m 0s.",
            "runbook_url": "https://wiki.example/ml/TorchCollectiveStuck.md",
            "dashboard_url": "https://grafana.example/d/rankwatch-job?var-run=l+%26+m"
            "&var-namespace=ml",
            "status_url": "https://proxy.example/to/node:29310/?run=l+%26+m",
            "stacks": f"curl 'http://localhost:29310/stacks{where}",
            "trace": f"curl 'http://localhost:29310/trace{where}",
        },
    }
    check = {"alertname": "TorchCollectiveStuck", "eval_time": "180s", "exp_alerts": [expected]}
    play(promtool, tmp_path, customised / "rankwatch.rules.yml", scenario, alert_rule_test=[check])


@pytest.mark.parametrize(
    ("cause", "has_instance", "agent"),
    [
        ("absent", True, "its-pod:29310"),
        ("absent", False, "10.0.0.7:29310"),
        ("unreachable", True, "leader:29310"),
    ],
)
def test_a_page_says_whose_job_and_which_pod_and_keeps_its_links_without_scrapes(
    promtool, tmp_path, cause, has_instance, agent
):
    """Series that came by OTLP may have no instance."""
    scenario, of_job = Scenario("page", 60), {"run": "5", "namespace": "ml"}
    owner = {"user": "ada", "account": "nlp", "job_name": "sft", "partition": "gpu"}
    named = {"rank": "1", "host": "llm-1", "pod_key": "k", "cause": cause, "origin": "code"}
    pod = {"pod": "llm-1-x7", "node": "gpu-3"}
    leader, own = (
        {**of_job, "instance": f"{name}:29310" * has_instance} for name in ("leader", "its-pod")
    )
    about_pod = {"host": "llm-1", "pod_key": "k", "agent": "10.0.0.7:29310", **pod}
    scenario.put(catalogue.JOB_INFO, own | about_pod, 1, 0, 60)
    page = {"alert": "TorchRankCulprit", "page": "a", **named, **owner}
    scenario.put(catalogue.PAGE, leader | page, 1, 60, 120)
    text = {"agent": "10.0.0.6:29310", "summary": "it hangs", "advice": "Mend it"}
    scenario.put(catalogue.PAGE_TEXT, leader | text, 9, 60, 120)
    where = f"?run=5'  # on {agent.partition(':')[0]}, through ssh or kubectl exec"
    expected = {
        "exp_labels": {"severity": "critical", **of_job, **named, **owner, **pod},
        "exp_annotations": {
            "summary": "sft of ada: Mend it.",
            "description": "Mend it. In sft (job 5 of ada, account nlp, partition gpu), it hangs. "
            "Rank 1 is in the pod llm-1-x7 on gpu-3.",
            "logs": "kubectl logs -n ml llm-1-x7 --all-containers",
            "runbook_url": f"http://{agent}/runbooks/TorchRankCulprit",
            "status_url": f"http://{agent}/?run=5",
            "stacks": f"curl 'http://localhost:29310/stacks{where}",
            "trace": f"curl 'http://localhost:29310/trace{where}",
        },
    }
    checks = [
        {"alertname": "TorchRankCulprit", "eval_time": at, "exp_alerts": [expected]}
        for at in ("1m", "10m")
    ]
    play(promtool, tmp_path, ROOT / "alerts/rankwatch.rules.yml", scenario, alert_rule_test=checks)


def test_a_lost_agent_is_named_and_a_live_one_serves_the_runbook(promtool, tmp_path):
    owned = {
        "host": "node-7",
        "user": "ada",
        "account": "ml",
        "job_name": '{{ "a" }}',
        "partition": "p",
    }
    scenario = Scenario("lost", 60)
    ScrapedJob(scenario, stop=60).put(catalogue.JOB_INFO, 1, **owned)
    for run, instance, stop in [("llm", "peer:1", 240), ("other", "any:2", 360)]:
        scenario.put(catalogue.STUCK_AFTER, {"run": run, "instance": instance}, 300, 0, stop)
    links = {
        180: "http://peer:1/runbooks/RankwatchAgentDown",
        300: "http://any:2/runbooks/RankwatchAgentDown",
        420: "alerts/runbooks/RankwatchAgentDown.md",
    }
    said = {
        "summary": '{{ "a" }} of ada: An agent vanished while its workers were running.',
        "description": "The agent on node-7 at node:29310 no longer answers, and ranks of llm "
        '(job {{ "a" }} of ada) were running there. The host may be lost, or the job was killed '
        "outright. Check whether the host is up. If it is not, restart the job without it.",
    }
    labels = {"run": "llm", "instance": "node:29310", "severity": "warning", **owned}
    checks = [
        {
            "alertname": "RankwatchAgentDown",
            "eval_time": f"{at}s",
            "exp_alerts": [{"exp_labels": labels, "exp_annotations": said | {"runbook_url": link}}],
        }
        for at, link in links.items()
    ]
    play(promtool, tmp_path, ROOT / "alerts/rankwatch.rules.yml", scenario, alert_rule_test=checks)
