"""TorchComms cannot be installed without a GPU, so stand-in workers give its replies."""

import signal
import sys

from rankwatch import runtime
from rankwatch.demo.processes import free_port
from tests.harness.client import blame, from_all
from tests.harness.incidents import diagnose
from tests.harness.site import ROOT, rank_variables
from tests.harness.waiting import becomes, until


def test_its_trace_and_health_feed_the_metrics_the_verdict_and_incidents(site):
    port, command = free_port(), [sys.executable, str(ROOT / "tests/standin/comms_worker.py")]
    jobs = [
        site.run(
            command,
            "--stuck-after=4s",
            "--no-spawn-agent",
            env=rank_variables(n, 3, port) | {"STANDIN_TORCH": "2.16"},
        )
        for n in range(3)
    ]
    # The agent starts last, or the incident could be saved before a late rank has begun to wait.
    becomes(lambda: len(list(site.runtime.glob(f"*/worker-*/{runtime.TORCH_SOCKET}"))), 3)
    site.agent()
    becomes(site.states, {0: "stuck", 1: "stuck", 2: "idle"})
    metrics = site.metrics()
    assert metrics.by("rank", "torch_collectives_in_flight", group="world") == {0: 1, 1: 1, 2: 0}
    assert metrics.select("torch_collectives_completed_total") == []
    verdict = site.answer("/diagnosis", from_all).json()
    assert blame(verdict) == {2: "absent"}
    assert "has not entered all_reduce of ncclx (group world)" in verdict["summary"]
    trace = site.answer("/trace?rank=1").json()
    assert len(trace["entries"]) == 3
    (incident,) = until(site.saved)
    assert blame(diagnose(incident)) == blame(diagnose(*incident.glob("rank_*"))) == {2: "absent"}

    jobs[1].process.send_signal(signal.SIGUSR1)
    becomes(lambda: site.metrics().reasons(), {1: "backend"})
    assert site.get("/health").json()["workers"][1]["detail"] == "torchcomms reports an error"
