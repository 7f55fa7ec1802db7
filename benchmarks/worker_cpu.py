"""What the probe and torch's worker server cost a busy worker."""

import statistics
import time
from pathlib import Path

from benchmarks.figure import Figure
from tests.harness.site import together

WINDOW = 60
SCRAPE_INTERVAL = 15
# A thread that exists only because of rankwatch inherits the probe's blocked signals.
SIGTERM_BIT = 1 << 14

TRAIN = """
for _ in range(%d):
    for group in groups:
        dist.all_reduce(torch.ones(4), group=group)
    time.sleep(0.02)
"""
PARSE_WHOLE_DUMP = """
began = time.thread_time()
json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))
result = time.thread_time() - began
"""


def our_cpu_seconds(pid):
    total = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        blocked = (task / "status").read_text().partition("SigBlk:")[2].split()[0]
        if int(blocked, 16) & SIGTERM_BIT:
            total += int((task / "schedstat").read_text().split()[0])
    return total / 1e9


def run(site):
    ranks = site.puppets(2)
    together(ranks, "groups = [None, dist.new_group(), dist.new_group()]")
    together(ranks, TRAIN % 700)  # fills the ring
    for rank in ranks:
        rank.begin(TRAIN % (WINDOW * 50))
    began, before = time.monotonic(), [our_cpu_seconds(rank.pid) for rank in ranks]
    while time.monotonic() - began < WINDOW:
        site.get("/metrics")
        time.sleep(1)
    used = [our_cpu_seconds(rank.pid) - then for rank, then in zip(ranks, before, strict=True)]
    share = 100 * max(used) / (time.monotonic() - began)
    assert share > 0, "the probe's threads were not found"
    for rank in ranks:
        rank.finish()
    parse = statistics.median(ranks[0].do(PARSE_WHOLE_DUMP) for _ in range(9))
    baseline = "parsing the whole dump in the worker every 15 s", 100 * parse / SCRAPE_INTERVAL
    yield Figure("probe and server", share, "% of a core", 0.1, baseline)
