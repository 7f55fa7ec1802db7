"""The step time of a DDP job with all defaults, against the same job without rankwatch.

The machine's speed drifts by far more than the effect. So both jobs are up at once and take turns,
step by step, in random order. Two starts of one job differ too, so each pair of jobs is one sample.
"""

import contextlib
import io
import math
import os
import random
import statistics
import time

from benchmarks.figure import Figure
from tests.harness.site import PUPPET, Site, together, torchrun

PAIRS = max(int(os.environ.get("STEP_PAIRS", "0")), 24)
STUDENTS_T = 2.069  # two-sided 95% for 24 samples, and a little wide for more
SECONDS = 12
# How long a step waits after the CPU's work, as it would for a device.
WAITS = {"a step that waits 100 ms for a device": 0.1, "a step on the CPU alone": 0}
# Without these settings, it is chance whether a process page-faults on its tensors at each step.
STEADY = {
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "PYTHONHASHSEED": "0",
}
PREPARE = """
import os
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cores[dist.get_rank() % len(cores)]})
layers = [torch.nn.Linear(128, 128) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(1024, 128)

def step(wait):
    dist.barrier()
    began = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if wait:
        time.sleep(wait)
    return time.perf_counter() - began

for _ in range(10):
    step(0)
"""


def mean_steps(jobs, wait):
    times, ends_at = [[] for _ in jobs], time.monotonic() + SECONDS
    while time.monotonic() < ends_at:
        for ranks, own in random.sample(list(zip(jobs, times, strict=True)), len(jobs)):
            own += together(ranks, f"result = step({wait})")
    return [statistics.fmean(own) for own in times]


def pair(directory):
    """For each kind of step, its time with rankwatch and without it."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(contextlib.redirect_stdout(io.StringIO()))
        watched, plain = (
            cleanup.enter_context(contextlib.closing(Site(directory / name))) for name in "ab"
        )
        plain.start([*torchrun(2), PUPPET], env=STEADY)
        jobs = watched.puppets(2, env=STEADY), plain.ranks(2)
        for ranks in jobs:
            together(ranks, PREPARE)
        times = {what: mean_steps(jobs, wait) for what, wait in WAITS.items()}
        assert watched.states() == {0: "running", 1: "running"}
        return times


def run(site):
    pairs = [pair(site.directory / str(index)) for index in range(PAIRS)]
    for what in WAITS:
        samples = [times[what] for times in pairs]
        added = [100 * (watched / plain - 1) for watched, plain in samples]
        mean, margin = (
            statistics.fmean(added),
            STUDENTS_T * statistics.stdev(added) / math.sqrt(PAIRS),
        )
        watched, plain = (1000 * statistics.fmean(times) for times in zip(*samples, strict=True))
        yield Figure(what, watched, "ms", None, ("the same job without rankwatch", plain))
        yield Figure(f"added, give or take {margin:.2f} at 95%", mean, "%")
        yield Figure("the upper end of that interval", mean + margin, "%", 0.5)
