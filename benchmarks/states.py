"""How soon a held GIL, a stop and a death show in the metrics."""

import signal
import time

from benchmarks.figure import Figure
from tests.harness.waiting import until


def run(site):
    _, rank = site.puppets(2)

    def seconds_until(state, cause):
        began = time.monotonic()
        cause()
        until(lambda: site.metrics().states().get(1) == state, every=0.01)
        return time.monotonic() - began

    gil, frozen = [], []
    for _ in range(5):
        gil.append(seconds_until("gil", lambda: rank.begin("hold_gil()")))
        seconds_until("running", rank.release_gil)
        frozen.append(seconds_until("frozen", lambda: rank.signal(signal.SIGSTOP)))
        seconds_until("running", lambda: rank.signal(signal.SIGCONT))
    dead = seconds_until("failed", lambda: rank.signal(signal.SIGKILL))
    yield Figure("a held GIL shows after, worst of 5", max(gil), "s", 5)
    yield Figure("a stopped rank shows after, worst of 5", max(frozen), "s", 5)
    yield Figure("a dead rank shows after", dead, "s", 5)
