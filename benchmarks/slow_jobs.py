"""Is each planted slowness explained rightly and in time, and is its cost right?

The true cost comes from the job's own clock, beside a healthy run of it without rankwatch.
"""

import contextlib
import io
import math
import os
import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.figure import Figure
from tests.harness.monitoring import monitoring
from tests.harness.site import Site, torchrun
from tests.harness.waiting import until

JOB = str(Path(__file__).with_name("jobs") / "slow.py")
WATCHED_FOR, ALL_SLOW_AFTER, USUAL_STEPS = 70, 25, 30


@dataclass(frozen=True)
class Case:
    ranks: int
    activity: str | None = None
    """Where rank 1 loses the time. With none, no rank is to be named."""


CASES = {
    "gc": Case(3, "gc"),
    "large-ddp": Case(2, "other"),
    "pipeline": Case(3, "other"),
    "loader": Case(3, "input"),
    "upload": Case(3),
    "rotating": Case(3),
    "all": Case(3),
}


def step_ends(job):
    return [float(at) for at in re.findall(r"STEP (\d+\.\d+)\n", job.output)]


def mean_step(ends):
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def usual_step(site, kind):
    job = site.start([*torchrun(CASES[kind].ranks), JOB, kind, "healthy"])
    ends = until(lambda: len(found := step_ends(job)) > USUAL_STEPS and found, 150)
    site.kill_all()
    return mean_step(ends[3:])


def follow(site, job):
    """Each second's stragglers and uneven work, from the first step on."""
    began, seen = until(lambda: step_ends(job), 150)[0], []
    while (elapsed := time.time() - began) < WATCHED_FOR:
        metrics = site.metrics()
        scores = metrics.by("rank", "torch_worker_straggler_score")
        reasons = {
            int(info.labels["rank"]): info.labels["activity"]
            for info in metrics.select("torch_job_straggler_info")
        }
        seen.append((elapsed, scores, reasons, metrics.value("torch_job_uneven_work_ratio")))
        time.sleep(1)
    return seen


def loss_figures(kind, found, true, step):
    """``found`` holds the loss at each time when there was the right answer."""
    first = min(found, default=math.inf)
    yield Figure(f"{kind}: the right answer after", first, "s", max(45, 30 * step))
    if found:
        loss = statistics.median(found.values())
        what = f"{kind}: its loss of {loss:.2f}, against a true {true:.2f}, is off by"
        yield Figure(what, 100 * abs(loss / true - 1), "%", 20)


def measure(site, kind):
    case, usual = CASES[kind], usual_step(site, kind)
    job = site.run([*torchrun(case.ranks), JOB, kind, "slow"])
    seen, step = follow(site, job), mean_step(step_ends(job)[3:])
    true = 1 - usual / step
    if case.activity:
        found = {at: scores.get(1, 0) for at, scores, why, _ in seen if why.get(1) == case.activity}
        yield from loss_figures(kind, found, true, step)
    elif kind == "rotating":
        # Each rank's own extra work is needed, so only the others' waiting for it is lost.
        found = {at: uneven for at, *_, uneven in seen if uneven}
        yield from loss_figures(kind, found, true * (1 - 1 / case.ranks), step)
    named = {rank for _, _, reasons, _ in seen for rank in reasons}
    yield Figure(f"{kind}: wrongly named", len(named - {case.activity and 1}), "ranks", 0)


def all_slower(site):
    with monitoring(site, interval="2s") as watched:
        job = site.run([*torchrun(CASES["all"].ranks), JOB, "all", "slow"])
        slowed_at = until(lambda: step_ends(job), 150)[0] + ALL_SLOW_AFTER
        alerts = until(lambda: watched.query('ALERTS{alertstate="firing"}'), 240)
        seconds, ((_, ratio),) = time.time() - slowed_at, watched.query("torch_job_slowdown_ratio")
    names = [labels["alertname"] for labels, _ in alerts]
    yield Figure(f"all ranks 20% slower: {names} at {ratio:.0%}, after", seconds, "s", 120)
    yield Figure("all ranks 20% slower: other alerts", len({*names} - {"TorchJobSlow"}), "", 0)


def run(parent):
    for kind in os.environ.get("SLOW_JOBS", " ".join(CASES)).split():
        site = Site(parent.directory / kind)
        try:
            yield from all_slower(site) if kind == "all" else measure(site, kind)
        finally:
            with contextlib.redirect_stdout(io.StringIO()):
                site.close()
