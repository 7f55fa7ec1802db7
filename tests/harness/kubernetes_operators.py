"""Stand-ins for the controllers that cannot run here. Each does only what our objects need."""

import contextlib
import copy
import re

from rankwatch.demo import stack
from tests.harness import needs
from tests.harness.monitoring import Monitoring


def expanded(documents):
    """What the controllers create for a manifest. Kubernetes's own kinds stand for themselves."""
    runtimes = {}
    for document in documents:
        name, spec = document["metadata"]["name"], document["spec"]
        match document["kind"]:
            case "JobSet":
                yield from _of_jobset(name, spec)
            case "PyTorchJob":
                yield from _of_pytorchjob(name, spec)
            case "ClusterTrainingRuntime":
                runtimes[name] = spec
            case "TrainJob":
                runtime = runtimes[spec["runtimeRef"]["name"]]
                yield from _of_jobset(name, _of_trainjob(name, spec["trainer"], runtime))
            case _:
                yield document


def _service(name, selector, **more):
    spec = {"clusterIP": "None", "selector": selector, **more}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def _of_jobset(name, spec):
    label = {"jobset.sigs.k8s.io/jobset-name": name}
    yield _service(name, label, publishNotReadyAddresses=True)
    for replicated in spec["replicatedJobs"]:
        for index in range(replicated["replicas"]):
            job = copy.deepcopy(replicated["template"])
            job["spec"]["template"]["metadata"]["labels"] |= label
            job["spec"]["template"]["spec"]["subdomain"] = name
            job["spec"]["template"]["spec"].setdefault("restartPolicy", "OnFailure")
            job["spec"].setdefault("completionMode", "Indexed")
            metadata = {"name": f"{name}-{replicated['name']}-{index}"}
            yield {**job, "apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}


def _of_trainjob(name, trainer, runtime):
    """The spec of the JobSet that Kubeflow Trainer makes."""
    assert "torch" in runtime["mlPolicy"]
    jobset = copy.deepcopy(runtime["template"]["spec"])
    (replicated,) = jobset["replicatedJobs"]
    replicated["replicas"], job = 1, replicated["template"]
    assert job["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    job["spec"] |= dict.fromkeys(["parallelism", "completions"], trainer["numNodes"])
    (node,) = (c for c in job["spec"]["template"]["spec"]["containers"] if c["name"] == "node")
    node |= {key: trainer[key] for key in ("image", "command", "args") if key in trainer}
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    added = [
        *trainer.get("env", []),
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": str(trainer["numProcPerNode"])},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": index}}},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    node["env"] = list({found["name"]: found for found in node["env"] + added}.values())
    node["ports"] = [{"containerPort": 29500}]
    return jobset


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


def scrape_config(monitor, kubeconfig, shards):
    """The operator's own relabelings, the PodMonitor's, and then those of the first shard."""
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
    hashed = {"source_labels": ["__tmp_hash"], "target_label": "__tmp_hash"}
    steps += [
        {**hashed, "source_labels": ["__address__", "__tmp_hash"], "regex": "(.+);"},
        {**hashed, "action": "hashmod", "modulus": shards},
        {"action": "keep", "source_labels": ["__tmp_hash"], "regex": "0"},
    ]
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
def monitoring(cluster, objects, directory, shards=1):
    """A real Prometheus that finds pods through the API server, as the chart's PodMonitor says."""
    (monitor,) = objects["PodMonitor"]
    config = scrape_config(monitor, cluster.kubeconfig, shards)
    alertmanager = needs.program("alertmanager", "prometheus-alertmanager")
    programs = needs.program("prometheus-kubernetes"), alertmanager
    with stack.monitoring(programs, directory, config, config["scrape_interval"]) as running:
        started = Monitoring(running)
        yield started
        assert started.rule_errors() == []
