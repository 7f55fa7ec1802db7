"""What rankwatch costs one rank of 16,384, beside one of 8. torch's fake backend plays the others.

torch records that backend from 2.15 on, so RANKWATCH_TEST_PYTHON must name a Python that has it.
"""

import os
import subprocess
import time

from benchmarks.figure import Figure
from benchmarks.worker_cpu import our_cpu_seconds
from tests.harness.large_rank import LAYOUTS, LargeRank, missing_features, start_two
from tests.harness.site import PYTHON
from tests.harness.waiting import until

SIZES = [int(size) for size in os.environ.get("SIZES", "8 16384").split()]
ROUNDS = int(os.environ.get("START_ROUNDS", "5"))
WINDOW = float(os.environ.get("CPU_WINDOW", "90"))
HAS_RECORDER = "import torch.distributed as d; d.distributed_c10d._FR_SELF_RECORDING_BACKENDS"
# The most CPU time that the probe's thread got between two turns of a loop that wants the GIL.
MAX_GIL_HOLD = """
import threading
probe = next(thread for thread in threading.enumerate() if thread.name == "rankwatch")
clock, until, result = time.pthread_getcpuclockid(probe.ident), time.monotonic() + 20, 0
last = time.clock_gettime(clock)
while time.monotonic() < until:
    if time.monotonic() > next_step:
        next_step = time.monotonic() + 0.1
        step()
    used = time.clock_gettime(clock)
    result, last = max(result, used - last), used
"""


def run(site):
    if subprocess.run([PYTHON, "-c", HAS_RECORDER], capture_output=True).returncode:
        print("one-of-many is skipped: set RANKWATCH_TEST_PYTHON to a Python with torch 2.16")
        return
    for layout in os.environ.get("LAYOUTS", " ".join(LAYOUTS)).split():
        for size in SIZES:
            yield from start_up(site, layout, size)
            yield from training(site, layout, size)


def start_up(site, layout, size):
    def milliseconds(is_watched):
        took = LargeRank(site, layout, size, is_watched=is_watched).set_up()
        site.kill_all()
        return 1000 * took

    pairs = [(milliseconds(True), milliseconds(False)) for _ in range(ROUNDS)]
    ours, plain = map(min, zip(*pairs, strict=True))
    baseline = "making the groups without rankwatch", plain
    yield Figure(f"{layout}, {size} ranks: added to start-up", ours - plain, "ms", 100, baseline)


def training(site, layout, size):
    what, (rank, peer) = f"{layout}, {size} ranks", start_two(site, layout, size)
    for one in (rank, peer):
        one.puppet.do("for _ in range(700): step()")  # fills the ring
    peer.puppet.begin("train(1e6)")
    rank.puppet.begin("while not Path(f'stop-{os.getpid()}').exists(): train(1)")
    began = time.monotonic()
    until(lambda: not missing_features(site.metrics()), 300, every=1)
    yield Figure(
        f"{what}: steps, time by activity and a score after", time.monotonic() - began, "s"
    )
    began, before = time.monotonic(), our_cpu_seconds(rank.puppet.pid)
    while time.monotonic() - began < WINDOW:
        metrics = site.metrics()
        time.sleep(1)
    share = 100 * (our_cpu_seconds(rank.puppet.pid) - before) / (time.monotonic() - began)
    (site.directory / f"stop-{rank.puppet.pid}").touch()
    rank.puppet.finish()
    yield Figure(f"{what}: probe and server", share, "% of a core", 0.15)
    hold = rank.puppet.do("next_step = 0" + MAX_GIL_HOLD)
    yield Figure(f"{what}: longest hold of the GIL", 1000 * hold, "ms", 2)
    own = [sample for sample in metrics.samples if sample.labels.get("rank") == "0"]
    yield Figure(f"{what}: series", len(own), "series", 150)
    site.kill_all()
