"""How much later training begins, with rankwatch.start() and under rankwatch run."""

import statistics
import time

from benchmarks.figure import Figure
from rankwatch.demo.processes import free_port
from tests.harness.site import PYTHON, rank_variables
from tests.harness.waiting import until

ROUNDS = 9
# Importing torch takes seconds and varies by more than rankwatch adds, so it is not timed.
SCRIPT = """
import sys, time
entered = time.time()
import torch.distributed as dist
began = time.perf_counter()
if "start" in sys.argv:
    import rankwatch
    rankwatch.start()
dist.init_process_group("gloo")
groups = [dist.new_group() for _ in range(7)]
print("TOOK", time.perf_counter() - began, entered, flush=True)
"""


def milliseconds(site, way):
    """Returns the set-up time on the training thread, and the delay to the script's first line."""
    command, began = [PYTHON, site.script(SCRIPT), way], time.time()
    job = (site.run if way == "run" else site.start)(command, env=rank_variables(0, 1, free_port()))
    assert job.wait() == 0, job.output
    # Wait for the agent to exit, so that each run has to start its own.
    until(lambda: not site.is_up())
    took, entered = map(float, job.output.partition("TOOK")[2].split()[:2])
    return 1000 * took, 1000 * (entered - began)


def run(site):
    ways = "plain", "start", "run"
    rounds = [[milliseconds(site, way) for way in ways] for _ in range(ROUNDS)]
    plain, started, wrapped = (
        [statistics.median(figures) for figures in zip(*of_way, strict=True)]
        for of_way in zip(*rounds, strict=True)
    )
    baseline = "making eight groups without rankwatch", plain[0]
    yield Figure(
        "added to the training thread by start()", started[0] - plain[0], "ms", 100, baseline
    )
    launch = "starting Python", plain[1]
    yield Figure(
        "added by rankwatch run ahead of its command", wrapped[1] - plain[1], "ms", None, launch
    )
