"""The chart and the example manifests, on a real API server."""

import contextlib
import json
import signal

import psutil
import pytest
import yaml

from rankwatch.demo.processes import free_port
from rankwatch.mixin import dashboards, rules
from tests.harness import kubelet, kubernetes_operators, needs
from tests.harness.kubernetes import CHART, EVERYTHING, control_plane, rendered
from tests.harness.site import ROOT
from tests.harness.waiting import becomes, until

EXAMPLES = ROOT / "examples/kubernetes"
JOBS = sorted(path.stem for path in EXAMPLES.glob("*job*.yaml"))
# These cover each kind of job, with and without a sidecar. The other three examples are made of the
# same parts.
ENDINGS = {"job": "completes", "jobset-sidecar": "completes", "pytorchjob-sidecar": "is deleted"}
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
    often = {"interval": "1s"}
    objects = rendered({"port": port_of(shared_site), "podMonitor": often, "rules": often})
    with kubernetes_operators.prometheus(
        cluster, objects, tmp_path_factory.mktemp("prometheus")
    ) as started:
        yield started
        assert started.rule_errors() == []


@pytest.fixture(scope="module")
def example_pods(cluster):
    """Each example's two pods, as admitted to a namespace with the restricted security profile."""
    created = [
        {**child, "metadata": {**child["metadata"], "namespace": "training"}}
        for path in EXAMPLES.glob("*.yaml")
        for document in yaml.safe_load_all(path.read_text())
        for child in kubernetes_operators.children(document)
    ]
    cluster.create(*created)
    ours = "--field-selector=metadata.namespace=training"
    becomes(lambda: len(cluster.get("pods", ours)), 2 * len(JOBS))
    pods = cluster.get("pods", ours)
    return {job: [pod for pod in pods if job in pod["metadata"]["labels"].values()] for job in JOBS}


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
    ports = [{"containerPort": number} for number in (6006, 23456)]
    with_ports = spec | {"containers": [spec["containers"][0] | {"ports": ports}]}
    cases = [
        ("pending", "ml", spec, {"phase": "Pending"}),
        ("finished", "ml", spec, {"phase": "Succeeded"}),
        ("unlabelled", "ml", spec, {}),
        ("no-ports", "ml", spec, {}),
        ("other-ports", "research", with_ports, {}),
        ("ipv6", "research", spec, {"ip": "::1"}),
    ]
    for name, namespace, own, status in cases:
        labels = {} if name == "unlabelled" else {"rankwatch/scrape": "true"}
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": own}
        cluster.create(pod)
        cluster.set_pod_status(pod, **status)

    def targets():
        found = [target["labels"] for target in prometheus.api("targets")["activeTargets"]]
        return sorted((t for t in found if t["namespace"] != "training"), key=lambda t: t["pod"])

    same = {"job": "rankwatch", "node": "node-7"}
    expected = [
        {"pod": "ipv6", "namespace": "research", "instance": f"[::1]:{port}", **same},
        {"pod": "no-ports", "namespace": "ml", "instance": address, **same},
        {"pod": "other-ports", "namespace": "research", "instance": address, **same},
    ]
    becomes(targets, expected)
    until(lambda: prometheus.query('rankwatch_build_info{pod="no-ports"}'))


@pytest.fixture(scope="module")
def frozen_jobs(cluster, prometheus, example_pods, tmp_path_factory):
    """Run the pods' own commands and variables. In each job, rank 1 stops itself at step two."""
    services = cluster.get("services", "--field-selector=metadata.namespace=training")
    started = {job: [] for job in ENDINGS}
    with contextlib.ExitStack() as cleanup:
        for job, ending in ENDINGS.items():
            directory = tmp_path_factory.mktemp(job)
            local = dict.fromkeys(kubelet.dns_names(example_pods[job][0], services), "127.0.0.1")
            local |= dict.fromkeys(["29500", "23456"], str(free_port()))
            fault = ["--fault=sigstop", "--rank=1", "--at-step=1"]
            fault += ["--steps=3"] * (ending == "completes")
            for pod in example_pods[job]:
                site = kubelet.Pod(pod, directory / pod["metadata"]["name"], directory, local)
                started[job].append(cleanup.enter_context(contextlib.closing(site)))
                site.launch(*fault, RANKWATCH_STUCK_AFTER="1s")
                cluster.set_pod_status(pod, port_of(site))
        yield started


@pytest.mark.parametrize(("job", "ending"), ENDINGS.items())
@pytest.mark.slow
def test_an_example_pages_and_then_ends_cleanly(prometheus, frozen_jobs, job, ending):
    pods, of_job = frozen_jobs[job], f'namespace="training", run="{job}"'
    page_labels = 'alertname="TorchRankCulprit", alertstate="firing", rank="1", cause="frozen"'
    until(lambda: prometheus.query(f"ALERTS{{{page_labels}, {of_job}}}"))
    becomes(lambda: len(prometheus.query(f"torch_worker_healthy{{{of_job}}}")), 2)
    until(lambda: "sigstop" in pods[0].get("/stacks?rank=1").text)
    volume = pods[0].directory.parent / "rankwatch-incidents"
    until(lambda: list(volume.glob(f"incidents/*-{job}-stuck-*/verdict.json")))

    for process in psutil.Process(pods[1].job.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGCONT)
    if ending == "completes":
        assert [pod.job.wait() for pod in pods] == [0, 0]
    else:
        becomes(pods[0].states, {0: "running", 1: "running"})
    kubelet.stop(pods)
    assert [pod.job.our_lines("warning") for pod in pods] == [[], []]
    last = f"last_over_time(torch_worker_state{{{of_job}}}[5m]) == 1"
    becomes(lambda: [labels["state"] for labels, _ in prometheus.query(last)], ["exited"] * 2)
