"""An example manifest, running on real pods."""

import contextlib
import re
import shlex
import threading

import yaml

from tests.harness import kubernetes_operators
from tests.harness.kubernetes import Refused
from tests.harness.site import ROOT
from tests.harness.waiting import becomes, until

EXAMPLES = ROOT / "examples/kubernetes"
NAMESPACE, ROOTS_NAMESPACE = "ml", "baseline"
_TIMEOUT = 240
# Importing torch takes a whole core, and a pod that starts far later than its peer is a hang.
_starting = threading.Semaphore(2)


def _objects(example, name, edits):
    """As a user would edit it: the name, the images and the script."""
    text = (EXAMPLES / f"{example}.yaml").read_text()
    text = re.sub(rf"(name|subdomain): {example}$", rf"\1: {name}", text, flags=re.M)
    text = re.sub(r"registry\.example\.com/(\w+):\S+", r"localhost/\1:test", text)
    text = text.replace("requests: {cpu: 500m", "requests: {cpu: 10m")  # to fit on a small node
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    text = re.sub(r"- --module\s+- rankwatch.demo.job\s+- --steps=3000", "- train.py", text)
    return list(kubernetes_operators.expanded(yaml.safe_load_all(text)))


@contextlib.contextmanager
def running_job(cluster, monitoring, incidents, example, name, edits=()):
    """``edits`` are more replacements in the manifest's text."""
    job = Job(cluster, monitoring, incidents, example, name, dict(edits))
    try:
        with _starting:
            job.create()
        yield job
    except Exception as error:
        raise AssertionError(job.describe()) from error
    finally:
        job.delete()


class Job:
    def __init__(self, cluster, monitoring, incidents, example, name, edits):
        self.name, self.incidents = name, incidents
        self._cluster, self._monitoring = cluster, monitoring
        self._objects = _objects(example, name, edits)
        self.namespace = ROOTS_NAMESPACE if example == "trainer" else NAMESPACE
        for found in self._objects:
            found["metadata"]["namespace"] = self.namespace
        self.pods = []
        """Their names, by rank."""

    def kubectl(self, *arguments, **more):
        return self._cluster.kubectl(f"--namespace={self.namespace}", *arguments, **more)

    def run_as_user(self, command):
        """A kubectl command from a page, with no namespace but its own."""
        program, *arguments = shlex.split(command)
        assert program == "kubectl"
        return self._cluster.kubectl(*arguments)

    def query(self, expr):
        """``%s`` stands for the job's matchers."""
        return self._monitoring.query(expr.replace("%s", f'run="{self.name}"'))

    def create(self):
        self._cluster.create(*self._objects)
        self.wait_until_it_trains()

    def wait_until_it_trains(self, without=""):
        """``without`` is a pod that no longer counts."""

        def training():
            found = self.query(f'torch_worker_state{{%s, state="running", pod!="{without}"}} == 1')
            return {int(labels["rank"]): labels["pod"] for labels, _ in found}

        becomes(lambda: sorted(training()), [0, 1], _TIMEOUT)
        self.pods = [pod for _, pod in sorted(training().items())]

    def execute(self, rank, *command):
        return self.kubectl("exec", self.pods[rank], "--", *command)

    def evict(self, rank):
        """As `kubectl drain` does."""
        pod = self.pods[rank]
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        body = f'{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{pod}"}}}}'
        self.kubectl("create", f"--raw={path}", "-f-", text=body)

    def delete(self):
        text = yaml.safe_dump_all(self._objects)
        self.kubectl("delete", "--ignore-not-found", "--wait=false", "-f-", text=text)

    def logs(self):
        return "".join(self.kubectl("logs", "--all-containers", pod) for pod in self.pods)

    def phases(self):
        return [pod["status"]["phase"] for pod in self._own_pods()]

    def wait_until_gone(self):
        """Until the rules have seen that no agent of the job is left."""
        becomes(lambda: self.query("torch_job_info{%s}"), [], _TIMEOUT)
        until(lambda: set(self.phases()) <= {"Succeeded", "Failed"})
        self._monitoring.wait_for_evaluation()

    def alerts(self):
        """The names of those that have been pending or firing."""
        found = self.query("last_over_time(ALERTS{%s}[1h])")
        return {labels["alertname"] for labels, _ in found}

    def notifications(self):
        return [
            sent
            for sent in self._monitoring.notifications
            if sent["groupLabels"]["run"] == self.name and sent["status"] == "firing"
        ]

    def describe(self):
        parts = [str(self.alerts()), yaml.safe_dump([s["alerts"] for s in self.notifications()])]
        for name in (pod["metadata"]["name"] for pod in self._own_pods()):
            with contextlib.suppress(Refused):
                parts.append(self.kubectl("events", f"--for=pod/{name}"))
                parts.append(
                    self.kubectl("logs", "--all-containers", "--prefix", "--tail=40", name)
                )
        return "\n".join(parts)

    def _own_pods(self):
        pods = self._cluster.get("pods")
        return [pod for pod in pods if self.name in pod["metadata"]["labels"].values()]
