"""An agent, as its users see it."""

import http.client
import json
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.waiting import until

# With this header, the agent treats a client as a Prometheus that will scrape again.
PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


class Metrics:
    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def select(self, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [s for s in self.samples if s.name == name and wanted <= s.labels.items()]

    def value(self, name, **labels):
        found = self.select(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, label, name, **labels):
        return {_plain(label, s): s.value for s in self.select(name, **labels)}

    def label_by_rank(self, label, name, **labels):
        return {int(s.labels["rank"]): s.labels[label] for s in self.select(name, **labels)}

    def states(self, **labels):
        current = [s for s in self.select("torch_worker_state", **labels) if s.value]
        return {int(s.labels["rank"]): s.labels["state"] for s in current}

    def reasons(self):
        return self.label_by_rank("reason", "torch_worker_unhealthy_seconds")

    def in_flight(self, rank):
        """Only the groups that have something in flight."""
        counts = self.by("group", "torch_collectives_in_flight", rank=rank)
        return {group: count for group, count in counts.items() if count}


def blame(verdict):
    return {culprit["rank"]: culprit["cause"] for culprit in verdict["culprits"]}


def from_all(reply):
    return not reply.json()["no_data"]


def _plain(label, sample):
    return int(sample.labels[label]) if label == "rank" else sample.labels[label]


class Client:
    def __init__(self, address):
        self.address = address
        self.url = f"http://{address}"

    def get(self, path, headers=None, method="GET"):
        connection = http.client.HTTPConnection(self.address, timeout=60)
        try:
            connection.request(method, path, headers=headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, dict(reply.headers), reply.read())
        finally:
            connection.close()

    def answer(self, path, is_complete=lambda reply: True):
        """Repeat the request until the reply is complete.

        An agent answers partly or with 503 rather than wait for a rank, and with 429 when it
        throttles reads.
        """

        def complete_reply():
            reply = self.get(path)
            return reply.status not in (429, 503) and is_complete(reply) and reply

        return until(complete_reply)

    def is_up(self):
        try:
            return self.get("/-/healthy").status == 200
        except OSError:
            return False

    def metrics(self, headers=None):
        """Scrape the agent. The result is empty while the agent is down."""
        try:
            return Metrics(self.get("/metrics", headers).text)
        except OSError:
            return Metrics("")

    def verdict(self, headers=None):
        return self.get("/diagnosis", headers).json()

    def states(self):
        """Read the ranks' states from /health, which does not count as a scrape."""
        try:
            workers = self.get("/health").json()["workers"]
        except OSError:
            return {}
        return {worker["rank"]: worker["state"] for worker in workers}
