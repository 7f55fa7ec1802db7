"""One evaluation of all rules, on a real Prometheus that scrapes 10,000 simulated ranks.

Their metrics are copies of a real rank's, with eight groups: first healthy, and then in a hang.
"""

import contextlib
import re
import statistics
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from benchmarks.figure import Figure
from rankwatch.agent.cluster.roster import SEEDS
from rankwatch.demo.processes import free_port
from rankwatch.mixin import records, rules
from rankwatch.mixin.files import to_yaml
from tests.harness import needs
from tests.harness.monitoring import Monitoring
from tests.harness.site import together
from tests.harness.waiting import until

RANKS, PER_HOST, GROUPS = 10_000, 8, 8
INTERVAL = 30
TRAIN = f"""
import rankwatch
groups = [None] + [dist.new_group() for _ in range({GROUPS - 1})]
for _ in range(330):
    for group in groups:
        dist.all_reduce(torch.ones(4), group=group)
    rankwatch.step()
    time.sleep(0.1)
"""


def real_scrapes(site):
    ranks = site.puppets(2, "--run=llm", "--stuck-after=8s")
    together(ranks, TRAIN)
    healthy = site.get("/metrics?rank=0").text
    ranks[0].begin("dist.barrier()")
    until(lambda: site.metrics().select("torch_job_page", alert="TorchCollectiveStuck"))
    hung = site.get("/metrics?rank=0").text
    site.kill_all()
    return healthy, hung


def exporters(line):
    """How many of a job's agents export this."""
    if line.startswith("torch_job_page"):
        return SEEDS
    return 1 if line.startswith("torch_job_") and not line.startswith("torch_job_info") else RANKS


def scrape_of(host, real):
    """Copy a real rank's metrics to each rank of a simulated host.

    Two of a rank's groups are its host's own, and the others span the job.
    """
    lines = []
    for line in real.splitlines():
        if 'rank="0"' in line:
            line = re.sub(r'group="([67])"', rf'group="\g<1>-{host}"', line)
            line = re.sub(r'host="[^"]*"', f'host="node-{host}"', line)
            ranks = range(host * PER_HOST, (host + 1) * PER_HOST)
            lines += [re.sub(r'\brank="0"', f'rank="{rank}"', line) for rank in ranks]
        elif host < exporters(line):
            lines.append(line)
    return "\n".join([*lines, ""]).encode()


@contextlib.contextmanager
def simulated_agents(scrapes):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(scrapes[int(self.path.lstrip("/"))])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def start_prometheus(site, agents):
    targets = [
        {
            "targets": [agents],
            "labels": {"__metrics_path__": f"/{n}", "instance": f"node-{n}:29310"},
        }
        for n in range(RANKS // PER_HOST)
    ]
    config = {
        "global": {"scrape_interval": f"{INTERVAL}s", "evaluation_interval": f"{INTERVAL}s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "rankwatch", "static_configs": targets}],
    }
    (site.directory / "prometheus.yml").write_text(to_yaml(config))
    (site.directory / "rules.yml").write_text(to_yaml(rules.rule_file()))
    address = f"127.0.0.1:{free_port()}"
    command = [needs.program("prometheus"), f"--web.listen-address={address}"]
    started = site.start([*command, "--config.file=prometheus.yml", "--storage.tsdb.path=data"])
    until(lambda: "ready to receive" in started.output)
    return Monitoring(SimpleNamespace(prometheus=address, notifications=[]))


def evaluations(watched, count):
    """Returns the seconds that each of the next ``count`` rule evaluations takes."""
    seen = {}
    while len(seen) <= count:
        groups = watched.api("rules")["groups"]
        seen[groups[0]["lastEvaluation"]] = sum(group["evaluationTime"] for group in groups)
        time.sleep(2)
    assert watched.rule_errors() == []
    return list(seen.values())[1:]


def one_pass(watched):
    began = time.perf_counter()
    watched.query("max(torch_collective_oldest_in_flight_seconds)")
    return time.perf_counter() - began


def figure(watched, case, has_arrived):
    until(lambda: [value for _, value in watched.query(has_arrived)] == [RANKS], 300)
    seconds = statistics.median(evaluations(watched, 3))
    baseline = "one pass over one metric", statistics.median(one_pass(watched) for _ in range(5))
    return Figure(f"all rules, {RANKS:,} ranks, {case}", seconds, "s", 2, baseline)


def run(site):
    healthy, hung = real_scrapes(site)
    hosts = range(RANKS // PER_HOST)
    scrapes = [scrape_of(host, healthy) for host in hosts]
    with simulated_agents(scrapes) as agents:
        watched = start_prometheus(site, agents)
        yield figure(watched, "healthy", f"{records.RANKS} unless on () ALERTS")
        scrapes[:] = [scrape_of(host, hung) for host in hosts]
        yield figure(watched, "all stuck", f'{records.STATES}{{state="stuck"}}')
        assert watched.query('ALERTS{alertname="TorchCollectiveStuck"}')
        ((_, series),) = watched.query("sum(scrape_samples_scraped)")
        yield Figure("series that it holds", series / 1e6, "million")
