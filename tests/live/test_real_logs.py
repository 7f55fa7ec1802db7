"""``rankwatch diagnose`` on the log of a real Gloo job that ran without rankwatch."""

import sys

import pytest

from tests.unit.log_lines import named, verdict


@pytest.mark.parametrize(
    ("fault", "culprits", "suspects"), [("crash", {1: "dead"}, []), ("sleep", {}, [1])]
)
def test_a_failed_job(site, fault, culprits, suspects):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = [f"--fault={fault}", "--rank=1", "--at-step=0", "--timeout=5"]
    job = site.start([*torchrun, "-m", "rankwatch.demo.job", *options])
    assert job.wait() == 1
    found = verdict("-", input=job.output)
    assert named(found) == (culprits, "unknown", []), job.output
    assert ([suspect["rank"] for suspect in found["suspects"]], found["victims"]) == (suspects, [0])
