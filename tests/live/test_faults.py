"""The demo job's faults that need no threshold, as the verdict's metric shows them."""

import pytest

from tests.harness import needs
from tests.harness.client import PROMETHEUS, blame
from tests.harness.site import FAULTY_JOB, torchrun
from tests.harness.waiting import becomes, until


def start(site, fault, *options):
    needs.torch_at_least(2, 8)
    script = [FAULTY_JOB, f"--fault={fault}", "--rank=1", "--steps=100000"]
    return site.run([*torchrun(4), *script], *options)


def culprits(site):
    return site.metrics(PROMETHEUS).label_by_rank("cause", "torch_job_culprit_info")


def site_of(site, culprit):
    return site.metrics().label_by_rank("site", "torch_job_culprit_info").get(culprit)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("op-mismatch", {1: "mismatch"}), ("order-deadlock", {0: "deadlock", 1: "deadlock"})],
)
def test_what_cannot_heal_skips_the_threshold(site, fault, expected):
    start(site, fault, "--stuck-after=1h")
    assert until(lambda: culprits(site)) == expected
    # A verdict does not wait long for the stacks, which give the site.
    assert until(lambda: site_of(site, min(expected))).startswith("job.py:")
    becomes(lambda: blame(site.verdict()), expected)


@pytest.mark.slow
def test_a_mismatch_that_hangs_nothing_is_found_only_on_request(site):
    job = start(site, "dtype-mismatch")
    until(lambda: "sum=" in job.output)
    becomes(lambda: (blame(v := site.verdict()), v["status"]), ({1: "mismatch"}, "failed"))
    assert culprits(site) == {}


def test_an_abort_never_blames_the_innocent_rank_that_it_hits(site):
    start(site, "size-mismatch")
    metrics = until(lambda: (p := site.metrics(PROMETHEUS)).select("torch_job_verdict_info") and p)
    named = metrics.label_by_rank("cause", "torch_job_culprit_info")
    (verdict,) = metrics.select("torch_job_verdict_info", status="failed")
    assert named.keys() == {1} or (not named and "unknown" in verdict.labels["summary"])


def test_a_job_in_which_nothing_moves_is_idle_and_shows_the_shared_stack(site):
    job = start(site, "all-stall", "--stuck-after=3s")
    until(lambda: "FAULT" in job.output)
    # A slow start is idle too, for a moment, so wait for the verdict that is about the fault.
    verdicts = "torch_job_verdict_info"
    until(
        lambda: any(
            "ranks 0-3 are in load_batch" in sample.labels["summary"]
            for sample in site.metrics().select(verdicts, cause="idle")
        )
    )
    verdict = site.verdict()
    assert (verdict["cause"], verdict["culprits"]) == ("idle", [])
    assert "ranks 0-3 are in load_batch (job.py:" in verdict["summary"]
