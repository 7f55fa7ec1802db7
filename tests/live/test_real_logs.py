"""``rankwatch diagnose`` on the log of a real Gloo job that ran without rankwatch."""

import sys

from tests.unit.log_lines import named, verdict


def test_the_installed_torchrun_is_understood(site):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--fault=crash", "--rank=1", "--at-step=0"]
    job = site.start([*torchrun, "-m", "rankwatch.demo.job", *options])
    assert job.wait() == 1
    found = verdict("-", input=job.output)
    assert (named(found), found["victims"]) == (({1: "dead"}, "unknown", []), [0]), job.output
