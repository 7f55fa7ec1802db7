"""The chart and the example manifests, on a real API server. tests/cluster runs their pods."""

import collections
import itertools
import json

import pytest
import yaml

from rankwatch.demo.processes import free_port
from rankwatch.mixin import dashboards, rules
from tests.harness import kubernetes_operators, needs
from tests.harness.kubernetes import CHART, EVERYTHING, control_plane, rendered
from tests.harness.site import ROOT
from tests.harness.waiting import becomes, until

EXAMPLES = ROOT / "examples/kubernetes"
JOBS = sorted(path.stem for path in EXAMPLES.glob("*job*.yaml"))
KINDS = "podmonitors,prometheusrules,alertmanagerconfigs,configmaps,secrets,networkpolicies"


def port_of(site):
    return int(site.address.rpartition(":")[2])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as started:
        started.namespaces("monitoring", "grafana", "ml", "research", "training")
        yield started


@pytest.fixture(scope="module")
def prometheus(cluster, shared_site, tmp_path_factory):
    objects = rendered({"port": port_of(shared_site), "podMonitor": {"interval": "1s"}})
    directory = tmp_path_factory.mktemp("prometheus")
    with kubernetes_operators.monitoring(cluster, objects, directory) as started:
        yield started


@pytest.fixture(scope="module")
def example_pods(cluster):
    """Each example's two pods, as admitted to a namespace with the restricted security profile."""
    created = [
        {**child, "metadata": {**child["metadata"], "namespace": "training"}}
        for path in EXAMPLES.glob("*.yaml")
        if path.stem != "trainer"  # it runs as root, as Trainer's own runtimes do
        for child in kubernetes_operators.expanded(yaml.safe_load_all(path.read_text()))
    ]
    cluster.create(*created)
    ours = "--field-selector=metadata.namespace=training"
    becomes(lambda: len(cluster.get("pods", ours)), 2 * len(JOBS))
    pods = cluster.get("pods", ours)
    return {job: [pod for pod in pods if job in pod["metadata"]["labels"].values()] for job in JOBS}


def test_the_incidents_server_is_admitted_under_the_restricted_profile(cluster):
    objects = rendered(yaml.safe_load((CHART / "ci/incidents-values.yaml").read_text()))
    deployment = objects["Deployment"][0]
    pod = {"apiVersion": "v1", "kind": "Pod", **deployment["spec"]["template"]}
    pod["metadata"] = {"name": "incidents", "namespace": deployment["metadata"]["namespace"]}
    text = yaml.safe_dump_all([deployment, objects["Service"][0], pod])
    said = cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", text=text)
    assert said.count("created") == 3


def test_install_upgrade_and_uninstall(cluster):
    crds = [f"--filename={path}" for path in needs.recordings("crds").glob("*.yaml")]
    cluster.kubectl("apply", "--server-side", *crds)
    until(lambda: cluster.serves(KINDS))
    release = ["rankwatch", CHART, "--namespace=monitoring"]

    def installed():
        found = cluster.get(KINDS, "--selector=app.kubernetes.io/instance=rankwatch")
        return {(o["kind"], o["metadata"]["namespace"], o["metadata"]["name"]): o for o in found}

    def has_all_of(values):
        """The server drops fields that the CRDs do not know, so compare what it kept."""
        stored = installed()
        for kind, objects in rendered(values).items():
            for wanted in objects:
                kept = stored.pop(
                    (kind, wanted["metadata"]["namespace"], wanted["metadata"]["name"])
                )
                assert kept["metadata"]["labels"] == wanted["metadata"]["labels"]
                assert kept.get("spec") == wanted.get("spec")
                assert kind == "Secret" or kept.get("data") == wanted.get("data")
        return not stored

    notes = cluster.helm("install", *release)
    assert "rankwatch run --" in notes
    assert '"release":"kube-prometheus-stack"' in notes
    assert has_all_of({})
    stored = installed()
    assert stored["PrometheusRule", "monitoring", "rankwatch"]["spec"] == rules.rule_file()
    board = stored["ConfigMap", "monitoring", "rankwatch-job"]["data"]["rankwatch-job.json"]
    assert json.loads(board) in dashboards.every()

    everything = yaml.safe_load(EVERYTHING.read_text())
    assert "WARNING" not in cluster.helm("upgrade", *release, values=everything)
    assert has_all_of(everything)
    tokens = cluster.tokens()
    assert tokens.keys() == {"ml", "research"}
    assert len(set(tokens.values())) == 2

    moved = everything | {"namespaces": ["ml", "training"], "networkPolicy": {"enabled": True}}
    cluster.helm("upgrade", *release, values=moved)
    assert has_all_of(moved)
    assert cluster.tokens()["ml"] == tokens["ml"]

    chosen = {"fullnameOverride": "watch", "token": {"enabled": True, "value": "chosen"}}
    cluster.helm("upgrade", *release, values=chosen | {"namespaces": ["ml"]})
    assert cluster.tokens() == {"ml": "chosen"}
    assert "only jobs in monitoring" in cluster.helm("upgrade", *release, values=chosen)

    cluster.helm("uninstall", "rankwatch", "--namespace=monitoring")
    assert installed() == {}


def test_each_running_training_pod_is_one_target(cluster, prometheus, example_pods, shared_site):
    """The pods are found although none is ready and none declares the agent's port."""
    shared_site.agent()
    address, port = shared_site.address, port_of(shared_site)
    spec = example_pods["job-sidecar"][0]["spec"] | {"nodeName": "node-7"}
    own_port = str(free_port())
    ports = [{"containerPort": number} for number in (6006, 23456)]
    with_ports = spec | {"containers": [spec["containers"][0] | {"ports": ports}]}
    cases = [
        ("pending", "ml", spec, {"phase": "Pending"}),
        ("finished", "ml", spec, {"phase": "Succeeded"}),
        ("unlabelled", "ml", spec, {}),
        ("no-ports", "ml", spec, {}),
        ("other-ports", "research", with_ports, {}),
        ("own-port", "ml", spec, {}),
        ("ipv6", "research", spec, {"ip": "::1"}),
    ]
    for name, namespace, own, status in cases:
        labels = {} if name == "unlabelled" else {"rankwatch/scrape": "true"}
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        metadata["annotations"] = {"rankwatch/port": own_port} if name == "own-port" else {}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": own}
        cluster.create(pod)
        cluster.set_pod_status(pod, **status)

    def targets():
        found = [target["labels"] for target in prometheus.api("targets")["activeTargets"]]
        return sorted(found, key=lambda labels: labels["pod"])

    same = {"job": "rankwatch", "node": "node-7"}
    expected = [
        {"pod": "ipv6", "namespace": "research", "instance": f"[::1]:{port}", **same},
        {"pod": "no-ports", "namespace": "ml", "instance": address, **same},
        {"pod": "other-ports", "namespace": "research", "instance": address, **same},
        {"pod": "own-port", "namespace": "ml", "instance": f"127.0.0.1:{own_port}", **same},
    ]
    becomes(targets, expected)
    until(lambda: prometheus.query('rankwatch_build_info{pod="no-ports"}'))


def test_a_jobs_pods_are_on_one_shard(cluster, shared_site, tmp_path):
    """A JobSet's pods belong to several Jobs. Pods of an unknown kind go by their namespace.

    Each kind has two jobs, whose names hash to different shards.
    """
    job, names = "batch.kubernetes.io/job-name", ["a", "e"]
    kinds = [job, "jobset.sigs.k8s.io/jobset-name", "training.kubeflow.org/job-name", "other"]
    cluster.namespaces(*names)
    template = yaml.safe_load((EXAMPLES / "job.yaml").read_text().split("---")[1])
    spec, pods = template["spec"]["template"]["spec"], []
    for kind, name, index in itertools.product(kinds, names, range(2)):
        own = f"{name}-{kinds.index(kind)}-{index}"
        labels = {job: own} if "jobset" in kind else {}
        labels |= {"sharded": "true", kind: name}
        metadata = {"name": own, "namespace": name if kind == "other" else "a", "labels": labels}
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    cluster.create(*pods)
    for number, pod in enumerate(pods, 2):
        cluster.set_pod_status(pod, ip=f"127.0.0.{number}")

    selector = {"matchLabels": {"sharded": "true"}}
    objects = rendered({"port": port_of(shared_site), "podSelector": selector})
    with kubernetes_operators.monitoring(cluster, objects, tmp_path, shards=2) as shard:

        def targets(which):
            found = (target["discoveredLabels"] for target in shard.api("targets")[which])
            return {labels["__meta_kubernetes_pod_name"] for labels in found} & everyone

        everyone = {pod["metadata"]["name"] for pod in pods}
        becomes(lambda: targets("activeTargets") | targets("droppedTargets"), everyone)
        kept = collections.Counter(name[:3] for name in targets("activeTargets"))
    assert set(kept.values()) == {2}
    assert sorted(name[2] for name in kept) == ["0", "1", "2", "3"]
