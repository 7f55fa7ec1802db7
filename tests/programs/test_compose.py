"""The compose example, as far as it can be checked without a Docker engine."""

import json
import os
import subprocess
from urllib.parse import urlsplit

import yaml

from tests.harness import examples, needs
from tests.harness.site import ROOT


def output(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def inner_address(name):
    (published,) = examples.services()[name]["ports"]
    return f"{name}:{published.rpartition(':')[2]}"


def test_ports_are_published_on_loopback_only():
    ports = [port for service in examples.services().values() for port in service["ports"]]
    assert [port.rsplit(":", 2)[0] for port in ports] == ["127.0.0.1"] * 3


def test_prometheus_finds_its_rules_its_targets_and_alertmanager(tmp_path):
    path = examples.config_file("prometheus", examples.container("prometheus", tmp_path))
    assert "1 rule files found" in output(needs.program("promtool"), "check", "config", path)
    config = yaml.safe_load(path.read_text())
    (pattern,) = config["scrape_configs"][0]["file_sd_configs"][0]["files"]
    assert (path.parent / pattern).parent.is_dir()
    (alertmanager,) = config["alerting"]["alertmanagers"]
    assert alertmanager["static_configs"] == [{"targets": [inner_address("alertmanager")]}]


def test_alertmanager_routes_a_page(tmp_path):
    path = examples.config_file("alertmanager", examples.container("alertmanager", tmp_path))
    amtool = needs.program("amtool")
    assert "SUCCESS" in output(amtool, "check-config", path)
    labels = ["alertname=TorchRankCulprit", "severity=critical", "run=4711"]
    routed = output(amtool, "config", "routes", "test", f"--config.file={path}", *labels)
    assert routed.split() == ["rankwatch-pages"]


def test_grafana_finds_every_dashboard_and_prometheus(tmp_path):
    provisioning = examples.container("grafana", tmp_path) / "etc/grafana/provisioning"
    (providers,), (sources,) = (
        [yaml.safe_load(path.read_text()) for path in (provisioning / kind).glob("*.yml")]
        for kind in ("dashboards", "datasources")
    )
    folder = tmp_path / providers["providers"][0]["options"]["path"].lstrip("/")
    found = {path.name for path in folder.glob("*.json")}
    assert found == {path.name for path in ROOT.glob("dashboards/*.json")} != set()
    (source,) = sources["datasources"]
    assert urlsplit(source["url"]).netloc == inner_address("prometheus")
    scraping = yaml.safe_load((examples.COMPOSE / "prometheus.yml").read_text())["global"]
    assert source["jsonData"]["timeInterval"] == scraping["scrape_interval"]


def test_compose_accepts_the_file_and_mounts_the_directory_that_is_named(tmp_path):
    program = needs.program("docker-compose")
    env = {**os.environ, "RANKWATCH_TARGETS_DIR": str(tmp_path)}
    parsed = json.loads(output(program, "config", "--format=json", cwd=examples.COMPOSE, env=env))
    volumes = [volume for service in parsed["services"].values() for volume in service["volumes"]]
    mounted = [volume for volume in volumes if volume["type"] == "bind"]
    assert all(volume["read_only"] and os.path.exists(volume["source"]) for volume in mounted)
    assert str(tmp_path) in {volume["source"] for volume in mounted}
