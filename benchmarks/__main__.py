"""``python -m benchmarks [NAME...]``"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    agent,
    dump_files,
    fire_drill,
    healthy_jobs,
    http_client,
    incident_list,
    large_jobs,
    large_rings,
    log_files,
    lost_time,
    one_of_many,
    recovery,
    rules,
    scrape,
    site_wide,
    slow_jobs,
    slow_nccl_jobs,
    start_up,
    states,
    step_time,
    straggler,
    worker_cpu,
)
from tests.harness.site import Site

BENCHMARKS = {
    "worker-cpu": worker_cpu.run,
    "step-time": step_time.run,
    "start-up": start_up.run,
    "one-of-many": one_of_many.run,
    "site-wide": site_wide.run,
    "agent": agent.run,
    "scrape": scrape.run,
    "large-jobs": large_jobs.run,
    "large-rings": large_rings.run,
    "http-client": http_client.run,
    "dump-files": dump_files.run,
    "log-files": log_files.run,
    "incident-list": incident_list.run,
    "rules": rules.run,
    "states": states.run,
    "recovery": recovery.run,
    "fire-drill": fire_drill.run,
    "slow-jobs": slow_jobs.run,
    "nccl-loader": slow_nccl_jobs.run_loader,
    "cpu-ahead": slow_nccl_jobs.run_ahead,
    "slow-gpu": slow_nccl_jobs.run_gpu,
    "healthy-jobs": healthy_jobs.run,
    "lost-time": lost_time.run,
    "lost-time-steady": lost_time.run_steady,
    "straggler": straggler.run,
    "busy-and-healthy": straggler.run_healthy,
}


def main(names):
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"no benchmark {', '.join(unknown)}; there are: {', '.join(BENCHMARKS)}")
    missed = 0
    for name in names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            site = Site(Path(directory))
            try:
                for figure in BENCHMARKS[name](site):
                    print(figure, flush=True)
                    missed += figure.is_missed
            finally:
                with contextlib.redirect_stdout(io.StringIO()):
                    site.close()
    sys.exit(1 if missed else 0)


main(sys.argv[1:])
