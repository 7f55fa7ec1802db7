"""Is a rank that is 20% slower named in time, and is a healthy job on a busy machine left alone?"""

import os
import sys
import time

from benchmarks.figure import Figure
from tests.harness.monitoring import monitoring
from tests.harness.site import together
from tests.harness.waiting import until

STEP = 0.1
HEALTHY_FOR = float(os.environ.get("HEALTHY_FOR", "600"))
# Rank 3 is as late as rank 2 at the second collective, but only because it waited for it.
TRAIN = f"""
import pathlib
rank = dist.get_rank()
tp = [dist.new_group(ranks, group_desc="tp") for ranks in ([0, 1], [2, 3])][rank // 2]
dp = [dist.new_group(ranks, group_desc="dp") for ranks in ([0, 2], [1, 3])][rank % 2]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))

def train():
    while True:
        time.sleep({STEP})
        if pathlib.Path(f"slow-{{rank}}").exists():
            time.sleep({0.2 * STEP})
        inputs = torch.ones(8, 64)
        dist.all_reduce(inputs, group=tp)
        dist.all_reduce(inputs, group=dp)
        model(inputs).sum().backward()
"""
ALERTED = 'ALERTS{alertname="TorchStraggler", alertstate="firing"}'


def start(site, watched):
    ranks = site.puppets(4)
    together(ranks, TRAIN)
    for rank in ranks:
        rank.begin("train()")
    until(lambda: len(watched.query("torch_worker_straggler_score")) == 4)


def run(site):
    with monitoring(site, interval="2s") as watched:
        start(site, watched)
        for rank in range(4):
            began = time.monotonic()
            (site.directory / f"slow-{rank}").touch()
            until(lambda rank=rank: watched.query(ALERTED[:-1] + f', rank="{rank}"}}'), 120)
            seconds = time.monotonic() - began
            named = watched.query(f"last_over_time({ALERTED}[{seconds:.0f}s])")
            score = site.metrics().value("torch_worker_straggler_score", rank=rank)
            (site.directory / f"slow-{rank}").unlink()
            yield Figure(
                f"rank {rank}, with a score of {score:.2f}, is named after", seconds, "s", 60
            )
            yield Figure("others named", len(named) - 1, "ranks", 0)
            until(lambda: not watched.query(ALERTED))


def run_healthy(site):
    for _ in range(os.cpu_count()):
        site.start([sys.executable, "-c", "while True: pass"])
    with monitoring(site, interval="2s") as watched:
        start(site, watched)
        time.sleep(HEALTHY_FOR)
        alerts = watched.query("last_over_time(ALERTS[1h])")
        ((_, highest),) = watched.query("max(max_over_time(torch_worker_straggler_score[1h]))")
    yield Figure(f"alerts, even pending, in {HEALTHY_FOR:g} s", len(alerts), "alerts", 0)
    yield Figure("highest score", highest, "of the job's time")
