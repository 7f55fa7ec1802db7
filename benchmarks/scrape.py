"""A scrape of eight workers with eight groups each."""

import signal
import statistics
import time

from benchmarks.figure import Figure
from tests.harness.site import together
from tests.harness.waiting import until

WORKERS = GROUPS = 8


def milliseconds(site, path):
    times = []
    for _ in range(500):
        began = time.perf_counter()
        assert site.get(path).status == 200
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.01)
    return statistics.median(times), statistics.quantiles(times, n=100)[-1]


def run(site):
    ranks = site.puppets(WORKERS)
    together(ranks, f"groups = [None] + [dist.new_group() for _ in range({GROUPS - 1})]")
    together(ranks, "for group in groups: dist.all_reduce(torch.ones(4), group=group)")
    completed = "torch_collectives_completed_total"
    until(lambda: sum(s.value > 0 for s in site.metrics().select(completed)) == WORKERS * GROUPS)
    baseline = "an empty reply", milliseconds(site, "/-/healthy")[0]
    for case in ("all running", "one frozen"):
        if case == "one frozen":
            ranks[0].signal(signal.SIGSTOP)
            until(lambda: site.states()[0] == "frozen")
        median, tail = milliseconds(site, "/metrics")
        yield Figure(f"scrape of 8 workers, {case}, median", median, "ms", 25, baseline)
        yield Figure(f"scrape of 8 workers, {case}, 99th percentile", tail, "ms", 50, baseline)
    series = sum(sample.labels.get("rank") == "1" for sample in site.metrics().samples)
    yield Figure("series per rank with 8 groups", series, "series", 150)
