"""Names are the user's text, and stay text wherever they go."""

import json
import subprocess
from html.parser import HTMLParser
from urllib.parse import urlencode

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from rankwatch.demo.processes import free_port
from tests.harness import needs, training
from tests.harness.monitoring import monitoring
from tests.harness.site import PUPPET, PYTHON, rank_variables, together
from tests.harness.waiting import becomes, until

ODD = "'; touch a; '\"$(touch b)`touch c`\ntouch d\n\\n</title><script>e()</script>{{ 1 }}%s&# ü火"
RUN, GROUP, PHASE, COUNTER = (f"{kind}{ODD}" for kind in ("run", "group", "phase", "counter"))


class StatusPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_in_metrics_alerts_the_status_page_and_commands(site):
    needs.torch_at_least(2, 10)
    needs.program("curl")
    port, flags = free_port(), [f"--run={RUN}", "--stuck-after=3s", "--linger=0"]
    jobs = [site.run([PYTHON, PUPPET], *flags, env=rank_variables(n, 2, port)) for n in range(2)]
    with monitoring(site) as watched:
        ranks = training.begin(site.ranks(2))
        together(ranks, f"odd = dist.new_group(group_desc={GROUP!r}); dist.barrier(odd)")
        ranks[0].do(f"with torch.monitor._WaitCounter({COUNTER!r}).guard(): pass")
        ranks[1].do(f"import rankwatch; pause = rankwatch.phase({PHASE!r}, 1); pause.__enter__()")
        ranks[0].begin("dist.barrier(odd)")
        names = {RUN, GROUP, PHASE, COUNTER}
        everything = '{__name__=~"torch_.+"}'
        until(
            lambda: names <= {v for found, _ in watched.query(everything) for v in found.values()}
        )

        alert = watched.first_page()["alerts"][0]
        assert alert["labels"]["run"] == RUN
        assert RUN in alert["annotations"]["description"]

        def alert_text():
            alerts = watched.api("alerts")["alerts"]
            return " ".join(text for one in alerts for text in one["annotations"].values())

        until(lambda: PHASE in alert_text())
        assert "error expanding template" not in alert_text()

    promtool = [needs.program("promtool"), "check", "metrics"]
    subprocess.run(promtool, input=site.get("/metrics").body, check=True)
    reply = site.get("/metrics", {"Accept": "application/openmetrics-text; version=1.0.0"})
    samples = [s for family in text_string_to_metric_families(reply.text) for s in family.samples]
    for found in (samples, site.metrics().samples):
        assert names <= {value for sample in found for value in sample.labels.values()}

    # The status page and the commands leave out a rank that is slow to answer.
    def not_on_the_status_page():
        page = StatusPage(site.get(alert["annotations"]["status_url"].removeprefix(site.url)).text)
        assert page.tags.count("script") == 1  # its own
        return [name for name in names if name not in page.text]

    becomes(not_on_the_status_page, [])
    assert (
        site.get("/stacks?" + urlencode({"run": ODD}))
        .headers["Content-Type"]
        .startswith("text/plain")
    )

    (shell := site.directory / "shell").mkdir()

    def output_of(name):
        return subprocess.check_output(alert["annotations"][name], shell=True, cwd=shell, env={})

    until(lambda: b"train.py" in output_of("stacks"))
    assert json.loads(output_of("trace"))["run"] == RUN
    assert list(shell.iterdir()) == []
    assert until(site.saved)[0].parent == site.incidents
    assert all(" rankwatch: run=" in line for line in site.agent_log().splitlines())

    ranks[1].do("pause.__exit__(None, None, None); dist.barrier(odd)")
    ranks[0].finish()
    assert training.outcome(ranks, *jobs) == training.baseline(2)
