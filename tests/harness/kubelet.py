"""A stand-in for the kubelet: a pod's commands and variables, as processes on loopback.

Volumes become folders and DNS names become 127.0.0.1. Nothing is isolated.
"""

import os
import re
import sys
from pathlib import Path

from tests.harness.site import Site

_BIN = str(Path(sys.executable).parent)


def dns_names(pod, services):
    """The names under which a namespace's headless services publish the pod."""
    labels, spec = pod["metadata"]["labels"].items(), pod["spec"]
    for service in services:
        name, selector = service["metadata"]["name"], service["spec"]["selector"]
        if service["spec"]["clusterIP"] == "None" and selector.items() <= labels:
            yield f"{spec['hostname']}.{name}" if spec.get("subdomain") == name else name


class Pod(Site):
    """A pod whose containers run as local processes.

    ``local`` has the replacements for the first pod's name and port. ``volume_claims`` is the
    folder that holds the persistent volumes.
    """

    def __init__(self, pod, directory, volume_claims, local):
        super().__init__(directory)
        self.pod, self._volume_claims, self._local = pod, volume_claims, local
        self.sidecars = []
        # The manifest must set these itself. Only the port is the test's.
        del self.env["RANKWATCH_INCIDENT_DIR"]
        self.env["PATH"] = os.pathsep.join([_BIN, os.environ["PATH"]])

    def launch(self, *more_arguments, **more_variables):
        for container in self.pod["spec"].get("initContainers", []):
            assert container["restartPolicy"] == "Always", "training would wait for it to end"
            self.script("raise ImportError('the image has no torch')", "no-torch/torch.py")
            without_torch = {"PYTHONPATH": str(self.directory / "no-torch")}
            self.sidecars.append(self._start(container, (), without_torch))
        (container,) = self.pod["spec"]["containers"]
        self.job = self._start(container, more_arguments, more_variables)

    def start_hooks(self):
        return [
            self.start(sidecar["lifecycle"]["preStop"]["exec"]["command"], self._variables(sidecar))
            for sidecar in self.pod["spec"].get("initContainers", [])
        ]

    def _start(self, container, more_arguments, more_variables):
        variables = self._variables(container)
        words = [*container["command"], *container.get("args", []), *more_arguments]
        words = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in words]
        return self.start(list(map(self._localised, words)), variables | more_variables)

    def _variables(self, container):
        # The default is under /tmp, which is each container's own.
        found = {"RANKWATCH_RUNTIME_DIR": str(self.directory / "private" / container["name"])}
        for variable in container["env"]:
            if "valueFrom" in variable:
                path = variable["valueFrom"]["fieldRef"]["fieldPath"]
                field, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
                value = self.pod["metadata"][field][key]
            else:
                value = self._localised(variable["value"])
            found[variable["name"]] = self._mounted(container, value) if value[0] == "/" else value
        return found

    def _localised(self, word):
        flag, equals, value = word.rpartition("=")
        return flag + equals + self._local.get(value, value)

    def _mounted(self, container, path):
        """The root file system is read-only, so a path must be on a volume."""
        (mount,) = (
            m for m in container["volumeMounts"] if Path(path).is_relative_to(m["mountPath"])
        )
        (volume,) = (v for v in self.pod["spec"]["volumes"] if v["name"] == mount["name"])
        claim = volume.get("persistentVolumeClaim")
        folder = (
            self._volume_claims / claim["claimName"] if claim else self.directory / volume["name"]
        )
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder / Path(path).relative_to(mount["mountPath"]))


def stop(pods):
    """Stop the pods as when their job ends or is deleted.

    A sidecar is stopped only after its hook and the job have ended.
    """
    hooks = [pod.start_hooks() for pod in pods]
    for pod in pods:
        pod.job.process.terminate()
    for pod, own in zip(pods, hooks, strict=True):
        pod.job.wait()
        for hook, sidecar in zip(own, pod.sidecars, strict=True):
            assert hook.wait() == 0
            sidecar.process.terminate()
            assert sidecar.wait() == 0
