"""A real Prometheus and Alertmanager, as the demo starts them."""

import contextlib
import json
from urllib.parse import urlencode, urlsplit

from rankwatch.demo import stack
from tests.harness import needs
from tests.harness.client import Client
from tests.harness.waiting import until


class Monitoring:
    def __init__(self, running):
        self.notifications = running.notifications
        self._prometheus = Client(running.prometheus.removeprefix("http://"))

    def api(self, path, **parameters):
        reply = self._prometheus.get(f"/api/v1/{path}?{urlencode(parameters)}")
        assert reply.status == 200, reply.text
        return json.loads(reply.body)["data"]

    def query(self, expr):
        found = self.api("query", query=expr)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def pages(self, status="firing"):
        return [
            sent
            for sent in self.notifications
            if sent["receiver"] == "rankwatch-pages" and sent["status"] == status
        ]

    def first_page(self):
        return until(self.pages)[0]

    def wait_for_evaluation(self):
        evaluations = set()  # the last before now, one that may overlap it, and one after

        def has_evaluated():
            evaluations.add(self.api("rules")["groups"][0]["lastEvaluation"])
            return len(evaluations) >= 3

        until(has_evaluated)

    def wait_until_sent(self):
        """Wait until every page that the latest scrape gives rise to has been delivered."""
        (_, now), *_ = self.query("vector(time())")
        until(lambda: self.query(f"timestamp(up) > {now}"))
        self.wait_for_evaluation()
        firing = 'last_over_time(ALERTS{alertstate="firing", severity="critical"}[1h])'
        until(lambda: self.pages() or not self.query(firing))

    def alerts_so_far(self):
        """Returns the alerts that have been pending or firing so far.

        A missed scrape rightly makes RankwatchAgentDown pending until the next scrape, so that case
        is left out.
        """
        passing = 'last_over_time(ALERTS{alertname="RankwatchAgentDown", alertstate="pending"}[1h])'
        passing += " and on (instance) changes(up[1h]) > resets(up[1h])"
        return self.query(f"ALERTS or (last_over_time(ALERTS[1h]) unless ({passing}))")

    @property
    def alertmanager(self):
        (active,) = self.api("alertmanagers")["activeAlertmanagers"]
        return Client(urlsplit(active["url"]).netloc)

    def rule_errors(self):
        rules = [rule for group in self.api("rules")["groups"] for rule in group["rules"]]
        return [rule["lastError"] for rule in rules if rule.get("lastError")]


@contextlib.contextmanager
def monitoring(*sites, interval="1s", targets_dir=None, server="prometheus"):
    """With ``targets_dir``, Prometheus scrapes the agents that are listed there instead."""
    programs = needs.program(server), needs.program("alertmanager", "prometheus-alertmanager")
    agents = stack.static([site.address for site in sites])
    if targets_dir:
        agents = {"file_sd_configs": [{"files": [str(targets_dir / "*.json")]}]}
    with stack.monitoring(programs, sites[0].directory, agents, interval) as running:
        started = Monitoring(running)
        until(lambda: targets_dir or len(started.query("up")) == len(sites))
        until(lambda: started.api("alertmanagers")["activeAlertmanagers"])
        yield started
        assert started.rule_errors() == []
