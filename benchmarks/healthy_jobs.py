"""Do healthy jobs of three frameworks stay free of alerts for half an hour, with all defaults?"""

import contextlib
import io
import os
import time
from pathlib import Path

from benchmarks.figure import Figure
from tests.harness.monitoring import monitoring
from tests.harness.site import Site, torchrun
from tests.harness.waiting import until

JOB = str(Path(__file__).with_name("jobs") / "healthy.py")
RANKS = {"trainer": 2, "fsdp2": 4, "1f1b": 3}
SECONDS = int(os.environ.get("HEALTHY_FOR", "1800"))
FORBIDDEN = "TorchStraggler", "TorchJobSlow"


def run(parent):
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(contextlib.redirect_stdout(io.StringIO()))
        sites = {
            kind: cleanup.enter_context(contextlib.closing(Site(parent.directory / kind)))
            for kind in RANKS
        }
        jobs = [
            site.run([*torchrun(RANKS[kind]), JOB, kind], f"--run={kind}")
            for kind, site in sites.items()
        ]
        until(lambda: all(site.is_up() for site in sites.values()))
        watched = cleanup.enter_context(monitoring(*sites.values(), interval="15s"))
        until(
            lambda: len(watched.query("torch_worker_straggler_score")) == sum(RANKS.values()), 300
        )
        time.sleep(SECONDS)
        assert all(job.process.poll() is None for job in jobs), "a job has ended"
        fired = watched.query('last_over_time(ALERTS{alertstate="firing"}[1d])')
        steps = watched.query("max by (run) (max_over_time(torch_worker_steps_total[1d]))")
    for labels, count in steps:
        yield Figure(f"{labels['run']} made", count, "steps")
    alerts = [labels for labels, _ in fired]
    bad = [a for a in alerts if a["severity"] == "critical" or a["alertname"] in FORBIDDEN]
    yield Figure(f"pages, stragglers and slow jobs {names(bad)}", len(bad), "alerts", 0)
    rest = [alert for alert in alerts if alert not in bad]
    yield Figure(f"other warnings {names(rest)}", len(rest), "alerts")


def names(alerts):
    return sorted(f"{alert['alertname']} in {alert.get('run')}" for alert in alerts)
