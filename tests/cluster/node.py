"""A real node: the scheduler, a kubelet and containerd, on the bridge of ``namespaces.network``.

dnsmasq stands in for CoreDNS. There is no kube-proxy, so only headless Services work.
"""

import contextlib
import json
import shutil
import signal
import threading
import uuid
from pathlib import Path

import pytest

from rankwatch.demo.processes import running
from tests.harness import needs
from tests.harness.site import ROOT
from tests.harness.waiting import until

NAME, ADDRESS = "node-1", "10.77.0.1"
IMAGES = (ROOT / ".tools/cluster").resolve()
CONTROLLERS = [
    "job-controller",
    "garbage-collector-controller",
    "endpointslice-controller",
    "persistentvolume-binder-controller",
    "node-lifecycle-controller",
    "root-ca-certificate-publisher-controller",
]
_START_TIMEOUT = 240

_CONTAINERD = """
version = 2
[plugins."io.containerd.internal.v1.opt"]
  path = "/run/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  restrict_oom_score_adj = true # works without CAP_SYS_RESOURCE
  disable_apparmor = true
  cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{directory}/cni"}}
"""
_POD_ADDRESSES = {"type": "host-local", "subnet": "10.77.0.0/24", "rangeStart": "10.77.0.100"}
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "bridge", "bridge": "br0", "ipam": _POD_ADDRESSES}],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    # It manages nothing of the machine, whose memory and disk are not its own.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "oomScoreAdj": 0,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
}


@contextlib.contextmanager
def node(cluster, directory):
    (directory / "cni").mkdir()
    (directory / "cni/pods.conflist").write_text(json.dumps(_NETWORK))
    (directory / "containerd.toml").write_text(_CONTAINERD.format(directory=directory))
    (directory / "kubelet.yaml").write_text(json.dumps(_KUBELET))
    shutil.copy(cluster.kubeconfig, directory / "kubeconfig")
    needs.program("kubelet")
    scheduler = [needs.program("kube-scheduler"), f"--kubeconfig={cluster.kubeconfig}"]
    scheduler += ["--leader-elect=false", "--secure-port=0"]
    unshare = ["setpriv", "--pdeathsig=KILL", "unshare", "--kill-child", "--mount-proc"]
    unshare += ["--cgroup", "--ipc", "--mount", "--pid", "--uts"]
    script = [Path(__file__).with_suffix(".sh"), directory, IMAGES, NAME, ADDRESS]

    def is_ready():
        return any(not found["spec"].get("taints") for found in cluster.get("nodes"))

    with contextlib.ExitStack() as cleanup:
        command = [*cleanup.enter_context(_cgroups()), *unshare, *script]
        kubelet = cleanup.enter_context(running(command, directory / "kubelet.log"))
        cleanup.enter_context(running(scheduler, directory / "scheduler.log"))
        cleanup.enter_context(_name_server(cluster, directory))
        kubelet.wait_for("the node", is_ready, _START_TIMEOUT)
        yield


@contextlib.contextmanager
def _cgroups():
    """A child of each of our cgroups. Gives the words to put before a command that runs in them."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    if len(lines) == 1:
        pytest.fail("the node needs cgroup v1: boot with systemd.unified_cgroup_hierarchy=0")
    name, made = f"rankwatch-test-{uuid.uuid4().hex[:8]}", []

    def remove():
        for top in made:
            for inner in [*sorted(top.glob("**/"), reverse=True), top]:
                with contextlib.suppress(OSError):
                    inner.rmdir()
        return not any(top.exists() for top in made)

    try:
        for _, controllers, own in lines:
            hierarchy = controllers.removeprefix("name=") or "unified"
            group = Path("/sys/fs/cgroup", hierarchy, own.lstrip("/"), name)
            group.mkdir()
            made.append(group)
            for file in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                (group / file).write_text((group.parent / file).read_text())
            if "cpu" in controllers.split(","):  # or the whole node would weigh as one process
                (group / "cpu.shares").write_text("8192")
        join = "".join(f"echo $$ > '{group}/cgroup.procs'; " for group in made)
        yield ["sh", "-ec", join + 'exec "$@"', "sh"]
    finally:
        until(remove)


@contextlib.contextmanager
def _name_server(cluster, directory):
    """Serves the names of each headless Service and its pods, from the real EndpointSlices."""
    hosts, is_over = directory / "names", threading.Event()
    hosts.touch()
    command = ["dnsmasq", "--keep-in-foreground", "--user=root", "--conf-file=/dev/null"]
    command += ["--pid-file", "--no-resolv", "--no-hosts", "--local=/#/", f"--addn-hosts={hosts}"]
    command += [f"--listen-address={ADDRESS}", "--bind-interfaces", "--log-facility=-"]

    def follow(server):
        while not is_over.wait(2):
            text = "".join(sorted(_names(cluster.get("endpointslices"))))
            if text != hosts.read_text():
                hosts.write_text(text)
                server.process.send_signal(signal.SIGHUP)

    with running(command, directory / "dnsmasq.log") as server:
        follower = threading.Thread(target=follow, args=[server])
        follower.start()
        try:
            yield
        finally:
            is_over.set()
            follower.join()


def _names(slices):
    for found in slices:
        service = found["metadata"]["labels"]["kubernetes.io/service-name"]
        name = f"{service}.{found['metadata']['namespace']}.svc.cluster.local"
        for endpoint in found["endpoints"] or ():
            if endpoint["conditions"]["ready"]:
                own = f"{endpoint['hostname']}.{name}" if "hostname" in endpoint else name
                yield f"{endpoint['addresses'][0]} {own}\n"
