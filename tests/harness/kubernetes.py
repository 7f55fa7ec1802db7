"""Helm, and a real Kubernetes control plane on loopback. tests/cluster adds a node to it."""

import base64
import contextlib
import json
import os
import secrets
import subprocess

import yaml

from rankwatch.demo.processes import free_port, running
from tests.harness import needs
from tests.harness.site import ROOT
from tests.harness.waiting import TIMEOUT

CHART = ROOT / "helm/rankwatch"
EVERYTHING = CHART / "ci/everything-values.yaml"


class Refused(Exception):
    pass


def _call(program, *arguments, kubeconfig, text=None):
    """The kubeconfig is always named, so that no test can reach the developer's own cluster."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBE"))}
    done = subprocess.run(
        [needs.program(program), *map(str, arguments)],
        env={**env, "KUBECONFIG": str(kubeconfig), "NO_PROXY": "127.0.0.1"},
        input=text,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


def helm(*arguments, values=None, kubeconfig=os.devnull):
    given = ["--values=-"] if values else []
    return _call("helm", *arguments, *given, kubeconfig=kubeconfig, text=json.dumps(values))


def rendered(values=None):
    """The chart's objects, by kind."""
    found = {}
    text = helm("template", "rankwatch", CHART, "--namespace=monitoring", values=values)
    for document in filter(None, yaml.load_all(text, _Loader)):
        found.setdefault(document["kind"], []).append(document)
    return found


class _Loader(yaml.SafeLoader):
    pass


# To PyYAML, but not to Kubernetes, a bare = is something other than a string.
_Loader.add_constructor("tag:yaml.org,2002:value", _Loader.construct_scalar)


class Cluster:
    def __init__(self, directory, url, token):
        self.kubeconfig = directory / "kubeconfig"
        self._cache = directory / "cache"
        authority = str(directory / "apiserver.crt")
        self.kubeconfig.touch(0o600)
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "test", "cluster": {"server": url, "certificate-authority": authority}}
            ],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def kubectl(self, *arguments, text=None):
        cache = f"--cache-dir={self._cache}"
        return _call("kubectl", cache, *arguments, kubeconfig=self.kubeconfig, text=text)

    def helm(self, *arguments, values=None):
        return helm(*arguments, values=values, kubeconfig=self.kubeconfig)

    def is_ready(self):
        with contextlib.suppress(Refused):
            return self.kubectl("get", "--raw=/readyz")

    def serves(self, kinds):
        with contextlib.suppress(Refused):
            return self.get(kinds) is not None

    def create(self, *documents):
        """An unknown field is an error, and so is a warning, such as Pod Security's."""
        text = yaml.safe_dump_all(documents)
        self.kubectl("create", "--validate=strict", "--warnings-as-errors", "-f-", text=text)

    def get(self, kinds, *flags):
        found = self.kubectl("get", kinds, "--all-namespaces", "--output=json", *flags)
        return json.loads(found)["items"]

    def namespaces(self, *names, profile="restricted"):
        labels = {f"pod-security.kubernetes.io/{mode}": profile for mode in ("enforce", "warn")}
        documents = []
        for name in names:
            documents += [
                {"kind": "Namespace", "metadata": {"name": name, "labels": labels}},
                {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
            ]
        self.create(*({"apiVersion": "v1", **document} for document in documents))

    def set_pod_status(self, pod, ip="127.0.0.1", phase="Running"):
        """Report the status that a kubelet would."""
        name = ["pod", pod["metadata"]["name"], "--namespace", pod["metadata"]["namespace"]]
        patch = {"status": {"phase": phase, "podIP": ip, "podIPs": [{"ip": ip}]}}
        self.kubectl("patch", *name, "--subresource=status", "--patch", json.dumps(patch))

    def tokens(self):
        return {
            secret["metadata"]["namespace"]: base64.b64decode(secret["data"]["token"]).decode()
            for secret in self.get("secrets", "--selector=app.kubernetes.io/name=rankwatch")
        }


@contextlib.contextmanager
def control_plane(directory, controllers=("job-controller",)):
    names = ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm"]
    programs = {name: needs.program(name) for name in names}
    etcd, peers, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    token, key = secrets.token_hex(16), directory / "accounts.key"
    (directory / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    generate = ["genpkey", "-algorithm", "RSA", "-out", key]
    subprocess.run([needs.program("openssl"), *generate], check=True, capture_output=True)
    cluster = Cluster(directory, f"https://127.0.0.1:{port}", token)

    with contextlib.ExitStack() as cleanup:

        def start(name, *flags):
            command = [programs[name], *flags]
            return cleanup.enter_context(running(command, directory / f"{name}.log"))

        start(
            "etcd",
            f"--data-dir={directory / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peers}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={directory}",
            f"--token-auth-file={directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-cluster-ip-range=127.0.1.0/24",
        ).wait_for("the API server", cluster.is_ready, TIMEOUT)
        start(
            "kube-controller-manager",
            f"--kubeconfig={cluster.kubeconfig}",
            f"--controllers={','.join(controllers)}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        yield cluster
