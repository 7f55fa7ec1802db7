"""What Helm renders, the example manifests and the Dockerfile, without a cluster."""

import itertools
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

import rankwatch
from rankwatch.mixin import chart, dashboards, flags, routing, rules
from rankwatch.options import DEFAULT_PORT
from tests.harness import needs
from tests.harness.kubernetes import CHART, EVERYTHING, Refused, helm, rendered
from tests.harness.site import ROOT

ALL_VALUES = yaml.safe_load(EVERYTHING.read_text())
SETTINGS = ["selector", "labels", "severities", "runbookBase", "dashboardBase", "agentBase"]
SETTINGS += ["incidentsBase"]


def as_flags(values):
    """The same settings, as ``rankwatch generate`` reads them."""
    return flags.parse(
        [values.get("selector", "")],
        [f"{name}={value}" for name, value in values.get("labels", {}).items()],
        [f"{name}={value}" for name, value in values.get("severities", {}).items()],
        *(values.get(name) for name in SETTINGS[3:]),
    )


def test_the_generated_files_are_fresh():
    folder = CHART / chart.FOLDER
    found = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    assert found == chart.contents(), "run: make generate"


def test_the_chart_and_the_examples_name_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == rankwatch.__version__
    examples = "".join(path.read_text() for path in ROOT.glob("examples/kubernetes/*.yaml"))
    assert set(re.findall(r"/rankwatch:(\S+)", examples)) == {rankwatch.__version__}
    assert yaml.safe_load((CHART / "values.yaml").read_text())["port"] == DEFAULT_PORT


@pytest.mark.parametrize("values", sorted(CHART.glob("ci/*.yaml")), ids=lambda path: path.stem)
def test_lint(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, f"--values={values}")


@pytest.mark.parametrize(
    "given",
    [
        [],
        SETTINGS,
        ["selector", "runbookBase"],
        ["labels", "dashboardBase", "agentBase"],
        ["selector", "incidentsBase"],
    ],
    ids="+".join,
)
def test_rules_and_dashboards_are_the_generators(given, tmp_path):
    values = {name: ALL_VALUES[name] for name in given}
    objects, settings = rendered(values), as_flags(values)
    (rule,) = objects["PrometheusRule"]
    assert rule["spec"] == rules.rule_file(settings)
    boards = {n: json.loads(text) for o in objects["ConfigMap"] for n, text in o["data"].items()}
    assert boards == {f"{board['uid']}.json": board for board in dashboards.every(settings)}
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rule["spec"]))
    subprocess.run(
        [needs.program("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True
    )


def test_by_default_kube_prometheus_stack_finds_everything():
    objects = rendered()
    assert objects.keys() == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    labels = [o["metadata"]["labels"] for o in itertools.chain(*objects.values())]
    assert {found["release"] for found in labels} == {"kube-prometheus-stack"}
    assert {o["metadata"]["labels"]["grafana_dashboard"] for o in objects["ConfigMap"]} == {"1"}
    assert objects["PodMonitor"][0]["spec"]["namespaceSelector"] == {"any": True}


def test_what_works_only_beside_the_pods_goes_to_each_of_their_namespaces():
    namespaces = {
        kind: {o["metadata"]["namespace"] for o in objects}
        for kind, objects in rendered(ALL_VALUES).items()
    }
    assert namespaces == {
        **{kind: {"ml", "research"} for kind in ("Secret", "NetworkPolicy", "AlertmanagerConfig")},
        **{kind: {"monitoring"} for kind in ("PodMonitor", "PrometheusRule")},
        "ConfigMap": {"grafana"},
    }


def test_the_incidents_server_reads_the_examples_volume_and_is_no_training_pod():
    objects = rendered(yaml.safe_load((CHART / "ci/incidents-values.yaml").read_text()))
    claim = yaml.safe_load((ROOT / "examples/kubernetes/incidents.yaml").read_text())
    parts = zip(objects["Deployment"], objects["Service"], objects["Secret"], strict=True)
    for deployment, service, secret in parts:
        assert len({found["metadata"]["namespace"] for found in (deployment, service, secret)}) == 1
        pod = deployment["spec"]["template"]
        assert service["spec"]["selector"] == pod["metadata"]["labels"]
        assert "rankwatch/scrape" not in pod["metadata"]["labels"]
        volume, _, token = pod["spec"]["volumes"]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert token["secret"]["secretName"] == secret["metadata"]["name"]
        directory = pod["spec"]["containers"][0]["command"][2]
        assert f"RANKWATCH_INCIDENT_DIR={directory}" in (ROOT / "Dockerfile").read_text().split()


def test_the_incidents_server_asks_for_its_image():
    with pytest.raises(Refused, match=r"incidents\.image: give the image"):
        rendered({"incidents": {"enabled": True}})


def spelled(matchers):
    return [f"{m['name']}{m['matchType']}{json.dumps(m['value'])}" for m in matchers]


def test_the_alertmanager_config_is_the_generators_and_takes_only_our_alerts(tmp_path):
    values = ALL_VALUES | {"labels": {"team": "ml"}}
    specs = [found["spec"] for found in rendered(values)["AlertmanagerConfig"]]
    wanted = routing.config(as_flags(values))
    assert wanted["inhibit_rules"] == [
        {
            "source_matchers": spelled(rule["sourceMatch"]),
            "target_matchers": spelled(rule["targetMatch"]),
            "equal": rule["equal"],
        }
        for rule in specs[0]["inhibitRules"]
    ]
    assert specs[0]["route"]["groupBy"] == wanted["route"]["group_by"]
    given = values["alertmanagerConfig"]
    assert specs[0]["receivers"] == [
        {"name": f"rankwatch-{name}", **given.get(name, {})}
        for name in ("pages", "warnings", "authors", "operators")
    ]

    # Merge the configs as the operator does when it is told to add no namespace matcher.
    def route(found):
        inner = [route(child) for child in found.get("routes", [])]
        matchers = spelled(found["matchers"])
        return {"receiver": found["receiver"], "matchers": matchers, "routes": inner}

    routes = [route(spec["route"]) | {"continue": True} for spec in specs]
    receivers = [*wanted["receivers"], {"name": "theirs"}]
    config = tmp_path / "alertmanager.yml"
    config.write_text(
        json.dumps({"route": {"receiver": "theirs", "routes": routes}, "receivers": receivers})
    )

    def receiver(alert, severity, namespace):
        labels = [f"alertname={alert}", f"severity={severity}", f"namespace={namespace}", "team=ml"]
        test = [needs.program("amtool"), "config", "routes", "test", f"--config.file={config}"]
        return subprocess.check_output([*test, *labels], text=True).strip()

    assert receiver("TorchRankCulprit", "page", "research") == "rankwatch-pages"
    assert receiver("RankwatchBlind", "ticket", "ml") == "rankwatch-warnings"
    assert receiver("KubePodCrashLooping", "page", "ml") == "theirs"


@pytest.mark.parametrize("port", [DEFAULT_PORT, 65535])
def test_the_network_policy_closes_only_the_agents_port(port):
    (policy,) = rendered({"networkPolicy": {"enabled": True}, "port": port})["NetworkPolicy"]
    job, scraper, anyone = policy["spec"]["ingress"]
    assert policy["spec"]["policyTypes"] == ["Ingress"]
    assert job == {"from": [{"podSelector": policy["spec"]["podSelector"]}]}
    assert scraper["ports"] == [{"protocol": "TCP", "port": port}]
    assert "from" not in anyone
    spans = [range(p["port"], p["endPort"] + 1) for p in anyone["ports"] if p["protocol"] == "TCP"]
    assert all(spans)
    assert set(range(1, 65536)).difference(*spans) == {port}


def test_a_network_policy_without_scrapers_is_not_open_to_all():
    """An empty ``from`` means anyone."""
    values = {"networkPolicy": {"enabled": True, "from": [], "openOtherPorts": False}}
    (policy,) = rendered(values)["NetworkPolicy"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"selector": 'job="a'}, "expected PromQL matchers"),
        ({"selector": 'job=~"a("'}, "expected a regular expression"),
        ({"selector": 'rank="3"'}, "not all of a job's series have the label rank"),
        ({"selector": 'job="a`b"'}, "cannot hold a backtick"),
        ({"labels": {"host": "a"}}, "the rules use this label themselves"),
        ({"labels": {"cluster": "a"}}, "podMonitor.cluster"),
        ({"labels": {"team": "{{ .x }}"}}, "cannot hold a backtick, {{"),
        ({"labels": {"my-team": "a"}}, "my-team"),
        ({"severities": {"TorchStragler": "info"}}, "expected one of critical, warning, Rankwatch"),
        ({"incidentsBase": "https://incidents.example.com/{cluster}"}, "incidentsBase"),
        ({"dashboardBase": "grafana.example.com"}, "dashboardBase"),
        ({"agentBase": "https://proxy"}, "expected {instance}"),
    ],
)
def test_what_the_generator_refuses_stops_the_install(values, message):
    with pytest.raises(ValueError, match="cannot use"):
        as_flags(values)
    with pytest.raises(Refused, match=re.escape(message)):
        rendered(values)


@pytest.mark.parametrize(
    "values",
    [
        {"podmonitor": {"enabled": False}},
        {"namespaces": "ml"},
        {"podSelector": {"app": "trainer"}},
        {"podMonitor": {"interval": "5m"}},
        {"alertmanagerConfig": {"pages": {"pagerduty_configs": []}}},
        {"token": {"value": "two\nlines"}},
    ],
    ids=lambda values: next(iter(values)),
)
def test_the_schema_names_a_bad_value(values):
    with pytest.raises(Refused, match=next(iter(values))):
        rendered(values)


def pod_template(example):
    *_, job = yaml.safe_load_all((ROOT / f"examples/kubernetes/{example}.yaml").read_text())
    if job["kind"] == "PyTorchJob":
        master, worker = job["spec"]["pytorchReplicaSpecs"].values()
        assert master == worker
        return master["template"]
    if job["kind"] == "JobSet":
        job = job["spec"]["replicatedJobs"][0]["template"]
    return job["spec"]["template"]


def test_the_examples_are_made_of_the_same_parts():
    """How a job starts depends on its kind alone, and the rest on where the agent is."""
    launches, common_parts = {}, {}
    for kind, suffix in itertools.product(["job", "jobset", "pytorchjob"], ["", "-sidecar"]):
        pod = pod_template(kind + suffix)
        spec, (trainer,) = pod["spec"], pod["spec"]["containers"]
        assert spec.pop("subdomain", kind + suffix) == kind + suffix
        launch = [trainer.pop("name"), trainer.pop("args"), trainer["env"].pop(0)]
        assert launches.setdefault(kind, launch) == launch
        assert spec.pop("restartPolicy", "Never") == "Never"
        assert common_parts.setdefault(suffix, pod) == pod

    for suffix, pod in common_parts.items():
        containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        assert all(c["securityContext"]["readOnlyRootFilesystem"] for c in containers)
        assert not any("runAsUser" in c["securityContext"] for c in containers)
        assert pod["spec"]["automountServiceAccountToken"] is False
        assert pod["spec"].get("shareProcessNamespace", False) == bool(suffix)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the image's Python has tomllib")
def test_the_image_gets_every_dependency_but_torch(tmp_path):
    steps = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    (listing,) = (step[4:] for step in steps if step.endswith("> requirements.txt"))
    (tmp_path / "pyproject.toml").write_bytes((ROOT / "pyproject.toml").read_bytes())
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    subprocess.run(listing, shell=True, cwd=tmp_path, env={"PATH": path}, check=True)

    def names(requirements):
        return {re.match(r"[\w.-]+", text)[0].lower() for text in requirements}

    declared = names(text for text in metadata.requires("rankwatch") if "extra ==" not in text)
    listed = names((tmp_path / "requirements.txt").read_text().splitlines())
    assert declared ^ listed == {"torch"}
