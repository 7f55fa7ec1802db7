"""What the agent costs its host with eight busy workers, and whether that grows over time."""

import os
import signal
import statistics
import time

import psutil

from benchmarks.figure import Figure
from benchmarks.usage import megabytes, peak_megabytes
from tests.harness.site import together
from tests.harness.waiting import until

WORKERS = GROUPS = 8
SCRAPE_INTERVAL = 15
SOAK_FOR = float(os.environ.get("SOAK_FOR", "1200"))
ATTEMPT = 120
PREPARE = f"""
import rankwatch
groups = [dist.new_subgroups(1)[0], None] + [dist.new_group() for _ in range({GROUPS - 2})]
for _ in range(2000):  # fills the ring
    dist.all_reduce(torch.ones(4), group=groups[0])
"""
TRAIN = """
while True:
    for group in groups:
        dist.all_reduce(torch.ones(4), group=group)
    rankwatch.step()
    time.sleep(0.5)
"""


def attempt(site, agent, seconds):
    """Returns the agent's share of a core while a new job trains. That job ends in a death."""
    ranks = site.puppets(WORKERS, "--run=llm")
    together(ranks, PREPARE)
    for rank in ranks:
        rank.begin(TRAIN)
    began, before = time.monotonic(), sum(agent.cpu_times()[:4])
    while time.monotonic() - began < seconds:
        site.get("/metrics")
        time.sleep(SCRAPE_INTERVAL)
    share = 100 * (sum(agent.cpu_times()[:4]) - before) / (time.monotonic() - began)
    held = megabytes(agent.pid), agent.num_fds()
    ranks[3].signal(signal.SIGKILL)
    until(lambda: not site.metrics().states() and site.job.process.poll() is not None)
    return share, *held


def run(site):
    agent = psutil.Process(site.agent().process.pid)
    empty, began, attempts = megabytes(agent.pid), time.monotonic(), []
    while time.monotonic() - began < SOAK_FOR:
        attempts.append(attempt(site, agent, ATTEMPT))
    shares, memory, descriptors = zip(*attempts, strict=True)
    half = len(attempts) // 2
    idle = "the agent without workers", empty
    yield Figure("agent with 8 workers, median", statistics.median(shares), "% of a core", 2)
    yield Figure("its memory, highest while training", max(memory), "MB", 80, idle)
    yield Figure("its peak memory, incidents included", peak_megabytes(agent.pid), "MB", 80, idle)
    what = f"over the later half of {len(attempts)} jobs that each end in a death"
    yield Figure(f"growth of its memory {what}", memory[-1] - memory[half], "MB", 2)
    yield Figure(f"growth of its descriptors {what}", descriptors[-1] - descriptors[half], "", 2)
