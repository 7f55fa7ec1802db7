"""A real Prometheus and Alertmanager on loopback, with the shipped rules and routing."""

import contextlib
import json
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from rankwatch.demo.processes import fetch, free_port, running
from rankwatch.mixin import routing, rules
from rankwatch.mixin.files import to_yaml

_START_TIMEOUT = 60.0

Notification = dict[str, Any]
"""The body of Alertmanager's webhook."""


@dataclass(frozen=True)
class Stack:
    prometheus: str
    alertmanager: str
    notifications: list[Notification]


def programs() -> tuple[str, str] | None:
    prometheus = shutil.which("prometheus")
    alertmanager = shutil.which("alertmanager") or shutil.which("prometheus-alertmanager")
    return (prometheus, alertmanager) if prometheus and alertmanager else None


def static(agents: Sequence[str]) -> dict[str, Any]:
    return {"static_configs": [{"targets": list(agents)}]}


@contextlib.contextmanager
def monitoring(
    programs: tuple[str, str], directory: Path, discovery: Mapping[str, Any], interval: str = "1s"
) -> Iterator[Stack]:
    """``discovery`` goes into the scrape config. Only the intervals are unlike production."""
    with contextlib.ExitStack() as cleanup:
        hook, notifications = cleanup.enter_context(_webhook())

        def start(name: str, program: str, config: object, *flags: str) -> str:
            address, path = f"127.0.0.1:{free_port()}", directory / f"{name}.yml"
            path.write_text(to_yaml(config))
            command = [program, f"--config.file={path}", f"--web.listen-address={address}"]
            command += [f"--web.external-url=http://{address}", *flags]
            started = cleanup.enter_context(running(command, directory / f"{name}.log"))
            started.wait_for(name, lambda: fetch(f"http://{address}/-/ready"), _START_TIMEOUT)
            return address

        route = routing.config()
        # Like the shipped values, these make Alertmanager send between two evaluations. During
        # one, it could find a page resolved and its companion not yet.
        route["route"] |= {"group_wait": "2s500ms", "group_interval": "2s"}
        for receiver in route["receivers"]:
            if receiver["name"] in routing.RECEIVERS:
                receiver["webhook_configs"] = [{"url": hook}]
        storage = f"--storage.path={directory / 'alertmanager'}"
        alertmanager = start(
            "alertmanager", programs[1], route, storage, "--cluster.listen-address="
        )

        rule_file = directory / "rules.yml"
        rule_file.write_text(to_yaml(rules.rule_file()))
        config = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "rule_files": [str(rule_file)],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [{"job_name": "rankwatch", **discovery}],
        }
        storage = f"--storage.tsdb.path={directory / 'prometheus'}"
        prometheus = start("prometheus", programs[0], config, storage)
        yield Stack(f"http://{prometheus}", f"http://{alertmanager}", notifications)


@contextlib.contextmanager
def _webhook() -> Iterator[tuple[str, list[Notification]]]:
    received: list[Notification] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object, **__: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", received
        finally:
            server.shutdown()
