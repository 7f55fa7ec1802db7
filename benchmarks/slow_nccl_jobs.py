"""Is a rank that slows a job on the model of NCCL named in time, with its reason and its loss?"""

import math
import os
import statistics
import time
from dataclasses import dataclass

from benchmarks.figure import Figure
from tests.drill.case import Case
from tests.harness import standin
from tests.harness.waiting import until

STEPS = [float(seconds) for seconds in os.environ.get("STEP_SECONDS", "0.1 1 5").split()]
BACKENDS = os.environ.get("BACKENDS", " ".join(standin.VERSIONS)).split()
WATCHED_FOR, WATCHED_ONCE_NAMED = 240, 20


@dataclass(frozen=True)
class Fault:
    scenario: str
    activity: str
    loss: float
    options: tuple = ()


LOADER = Fault("slow_loader", "input", 0.2)
GPU = Fault("slow_gpu", "gpu", 0.2, ("--gpu-timing",))
# Ten steps take 10.8 times the loader's time, where the GPU alone needs 8 times that.
LOADER_AHEAD = Fault("slow_loader_ahead", "input", 1 - 8 / 10.8)
HIDDEN_LOADER = Fault("hidden_loader", "input", 0)


def run_loader(site):
    for backend in BACKENDS:
        for step in STEPS:
            yield from follow(site, backend, LOADER, step, max(45, 30 * step))


def run_ahead(site):
    for fault in (LOADER_AHEAD, HIDDEN_LOADER):
        yield from follow(site, BACKENDS[0], fault, 0.2)


def run_gpu(site):
    for backend in BACKENDS:
        yield from follow(site, backend, GPU, 1)


def follow(site, backend, fault, step, within=None):
    what, healthy_for = f"{fault.scenario} on {backend}, steps of {step:g} s", max(30, 6 * step)
    command = f"nccl_job {fault.scenario} --step={step} --healthy-for={healthy_for}"
    case = Case(command, 3, threshold=300, options=fault.options, standin=standin.VERSIONS[backend])
    job, right = case.start(site), {(1, fault.activity)} if fault.loss else set()
    until(site.is_up)
    began, wrong, scores = math.inf, set(), {}
    ends_at = time.monotonic() + healthy_for + (WATCHED_FOR if fault.loss else WATCHED_FOR / 2)
    while (now := time.monotonic()) < min(ends_at, min(scores, default=now) + WATCHED_ONCE_NAMED):
        began = min(began, now) if "FAULT" in job.output else began
        metrics = site.metrics()
        named = metrics.label_by_rank("activity", "torch_job_straggler_info").items()
        wrong |= named - right
        if named & right:
            scores[now] = metrics.value("torch_worker_straggler_score", rank=1)
        time.sleep(1)
    site.kill_all()
    assert began < math.inf, job.output
    if fault.loss:
        yield Figure(f"{what}: named after", min(scores, default=math.inf) - began, "s", within)
    if scores:
        score = statistics.median(scores.values())
        error = 100 * abs(score / fault.loss - 1)
        yield Figure(f"{what}: its score of {score:.3f} is off by", error, "%", 20)
    yield Figure(f"{what}: wrongly named {sorted(wrong)}", len(wrong), "ranks", 0)
