"""What it costs the agent to save, and then to serve, eight rings of 20,000 entries."""

import time

from benchmarks.figure import Figure
from benchmarks.usage import megabytes, peak_megabytes
from tests.harness import large_rings
from tests.harness.monitoring import monitoring
from tests.harness.waiting import until

RANKS = 8


def run(site):
    pid = site.agent().process.pid
    idle = "the agent without workers", megabytes(pid)
    with monitoring(site, interval="2s") as watched:
        large_rings.hang(site, RANKS)
        until(lambda: site.saved(complete=False), 120)
        began = time.monotonic()
        (folder,) = until(site.saved, 240)
        yield Figure("saving the incident takes", time.monotonic() - began, "s")
        yield Figure("traces that it lacks", RANKS - len(list(folder.glob("rank_*"))), "", 0)
        yield Figure("the agent's peak memory", peak_megabytes(pid), "MB", 150, idle)
        began = time.monotonic()
        served = site.get("/trace").json()["ranks"]
        yield Figure("/trace takes", time.monotonic() - began, "s")
        yield Figure("traces that it lacks", RANKS - len(served), "", 0)
        yield Figure("the peak after that", peak_megabytes(pid), "MB", None, idle)
        watched.wait_until_sent()
        yield Figure("pages other than the one", abs(len(watched.pages()) - 1), "", 0)
