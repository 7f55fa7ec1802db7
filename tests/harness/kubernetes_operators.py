"""Stand-ins for the controllers that cannot run here. Each does only what our objects need."""

import contextlib
import copy
import json
import re

from rankwatch.demo.processes import fetch, free_port, running
from rankwatch.demo.stack import Stack
from tests.harness import needs
from tests.harness.client import Client
from tests.harness.monitoring import Monitoring
from tests.harness.waiting import TIMEOUT


def children(document):
    """What a JobSet's or a PyTorchJob's controller creates. Anything else stands for itself."""
    expand = {"JobSet": _of_jobset, "PyTorchJob": _of_pytorchjob}.get(document["kind"])
    return list(expand(document["metadata"]["name"], document["spec"])) if expand else [document]


def _service(name, selector):
    spec = {"clusterIP": "None", "selector": selector}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def _of_jobset(name, spec):
    label = {"jobset.sigs.k8s.io/jobset-name": name}
    yield _service(name, label)
    for replicated in spec["replicatedJobs"]:
        for index in range(replicated["replicas"]):
            job = copy.deepcopy(replicated["template"])
            job["spec"]["template"]["metadata"]["labels"] |= label
            job["spec"]["template"]["spec"]["subdomain"] = name
            metadata = {"name": f"{name}-{replicated['name']}-{index}"}
            yield {**job, "apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}


def _of_pytorchjob(name, spec):
    roles = spec["pytorchReplicaSpecs"]
    replicas = [(role, i) for role in ("Master", "Worker") for i in range(roles[role]["replicas"])]
    for rank, (role, index) in enumerate(replicas):
        pod, own = copy.deepcopy(roles[role]["template"]), f"{name}-{role.lower()}-{index}"
        labels = {
            "training.kubeflow.org/job-name": name,
            "training.kubeflow.org/replica-type": role.lower(),
            "training.kubeflow.org/replica-index": str(index),
        }
        pod["metadata"] = {"name": own, "labels": pod["metadata"]["labels"] | labels}
        pod["spec"]["restartPolicy"] = roles[role]["restartPolicy"]
        master = {"MASTER_ADDR": f"{name}-master-0", "MASTER_PORT": 23456}
        variables = {
            **master,
            **{f"PET_{key}": value for key, value in master.items()},
            "RANK": rank,
            "WORLD_SIZE": len(replicas) * int(spec["nprocPerNode"]),
            "PET_NODE_RANK": rank,
            "PET_NNODES": len(replicas),
            "PET_NPROC_PER_NODE": spec["nprocPerNode"],
        }
        (container,) = (c for c in pod["spec"]["containers"] if c["name"] == "pytorch")
        container["env"] += [{"name": key, "value": str(value)} for key, value in variables.items()]
        container["ports"] = [{"name": "pytorchjob-port", "containerPort": 23456}]
        yield _service(own, labels)
        yield {**pod, "apiVersion": "v1", "kind": "Pod"}


def scrape_config(monitor, kubeconfig):
    """The Prometheus operator's own relabelings come first, and then the PodMonitor's."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert not {"port", "portNumber", "targetPort"} & endpoint.keys()
    steps = [
        {
            "action": "keep",
            "source_labels": ["__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", name)],
            "regex": value,
        }
        for name, value in monitor["spec"]["selector"]["matchLabels"].items()
    ]
    copied = {"namespace": "namespace", "container": "pod_container_name", "pod": "pod_name"}
    for label, source in copied.items():
        steps.append({"source_labels": [f"__meta_kubernetes_{source}"], "target_label": label})
    for step in endpoint["relabelings"]:
        steps.append({re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in step.items()})
    names = monitor["spec"]["namespaceSelector"].get("matchNames", [])
    return {
        "job_name": "podMonitor/{namespace}/{name}/0".format(**monitor["metadata"]),
        "metrics_path": endpoint["path"],
        "scrape_interval": endpoint["interval"],
        "kubernetes_sd_configs": [
            {"role": "pod", "kubeconfig_file": str(kubeconfig), "namespaces": {"names": names}}
        ],
        "relabel_configs": steps,
    }


@contextlib.contextmanager
def prometheus(cluster, objects, directory):
    """A real Prometheus that finds pods through the API server, set up from the chart's objects."""
    (monitor,), (rule,) = objects["PodMonitor"], objects["PrometheusRule"]
    config = {
        "rule_files": ["rules.json"],
        "scrape_configs": [scrape_config(monitor, cluster.kubeconfig)],
    }
    (directory / "rules.json").write_text(json.dumps(rule["spec"]))
    (directory / "prometheus.json").write_text(json.dumps(config))
    client = Client(f"127.0.0.1:{free_port()}")
    command = [
        needs.program("prometheus-kubernetes"),
        f"--config.file={directory / 'prometheus.json'}",
        f"--storage.tsdb.path={directory / 'data'}",
        f"--web.listen-address={client.address}",
    ]
    with running(command, directory / "prometheus.log") as started:
        started.wait_for("Prometheus", lambda: fetch(f"{client.url}/-/ready"), TIMEOUT)
        yield Monitoring(Stack(client.url, alertmanager="", notifications=[]))
