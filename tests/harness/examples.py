"""The example for docker-compose, without Docker."""

import contextlib
import re
import shutil
from types import SimpleNamespace

import yaml

from rankwatch.demo.processes import fetch, free_port, running
from tests.harness import needs
from tests.harness.monitoring import Monitoring
from tests.harness.site import ROOT

COMPOSE = ROOT / "examples/compose"


def services():
    """Returns the compose file's services, with every variable at its default."""
    text = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (COMPOSE / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


def container(name, root):
    """Copy what the service mounts to where it would see it, below ``root``."""
    for volume in services()[name]["volumes"]:
        is_long = isinstance(volume, dict)
        source, target = (volume["source"], volume["target"]) if is_long else volume.split(":")[:2]
        if source.startswith("."):
            copy = root / target.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (COMPOSE / source).is_dir() else shutil.copy)(
                COMPOSE / source, copy
            )
    return root


def config_file(name, root):
    (flag,) = (word for word in services()[name]["command"] if word.startswith("--config.file="))
    return root / flag.removeprefix("--config.file=/")


@contextlib.contextmanager
def prometheus(root):
    """Run Prometheus on a ``container``'s files, with short intervals and no Alertmanager."""
    path, address = config_file("prometheus", root), f"127.0.0.1:{free_port()}"
    config = yaml.safe_load(path.read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    del config["alerting"]
    path.write_text(yaml.safe_dump(config))
    flags = [f"--config.file={path}", f"--web.listen-address={address}"]
    flags.append("--scrape.discovery-reload-interval=200ms")
    command = [needs.program("prometheus"), *flags, f"--storage.tsdb.path={root / 'data'}"]
    with running(command, root / "prometheus.log") as started:
        started.wait_for("prometheus", lambda: fetch(f"http://{address}/-/ready"), 60)
        watching = Monitoring(SimpleNamespace(prometheus=address, notifications=[]))
        yield watching
        assert watching.rule_errors() == []
