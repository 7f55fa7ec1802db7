"""Is planted lost time counted rightly, across hosts, restarts, launches and deaths of agents?"""

import contextlib
import io
import os
import signal

from benchmarks.figure import Figure
from tests.harness.losses import LosingJob
from tests.harness.site import Site

ALL = [0, 1, 2, 3]
TRAIN = ["train", [], 3]


def errors(job, at_most):
    job.wait_for_note("end")
    (counted, share), planted = job.counted(), job.planted()
    for cause, seconds in planted.items():
        what = f"{cause}: {counted[cause]:.1f} s counted of {seconds:.1f} s, off by"
        yield Figure(what, 100 * abs(counted[cause] / seconds - 1), "%", at_most.get(cause, 5))
    others = sum(seconds for cause, seconds in counted.items() if cause not in planted)
    yield Figure("counted under causes that were not planted", others, "s")
    yield Figure("all counted time", 100 * share, "% of ranks times wall time", 100)


def run(site):
    """Two hosts. The first one's agent is killed in the hang, and the job is launched twice."""
    first = [["load", [0], 5], TRAIN]
    for loss in [
        ["checkpoint", [0], 6],
        ["checkpoint", [3], 6],
        ["checkpoint", ALL, 6],
        ["input", [3], 6],
        ["input", ALL, 6],
    ]:
        first += [loss, TRAIN]
    first += [TRAIN, ["hang", [2], 20], TRAIN, ["hang", [1], 15], TRAIN, ["crash", [2], 0]]
    other = Site(site.directory / "other")
    try:
        job = LosingJob([site, other], 2, first, [["load", [0], 5], TRAIN, TRAIN])
        job.launch("--stuck-after=9s", "--linger=1s")
        job.wait_for_note("hang")
        os.kill(site.agent_pid(), signal.SIGKILL)
        job.wait_for_exit()
        job.launch("--stuck-after=30s")
        yield from errors(job, {})
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            other.close()


def run_steady(site):
    """One host, where torchrun restarts the job. A straggler's loss is known only to a fifth, and
    short waits for input come from three samples a second."""
    first = [["load", [0], 0], ["slow input", [0, 1, 2], 100], ["crash", [1], 0]]
    second = [["load", [0], 5], ["straggler", [2], 120], ["train", [], 25]]
    job = LosingJob([site], 3, first, second)
    job.launch(restarts=1)
    yield from errors(job, {"input": 20, "straggler": 20})
