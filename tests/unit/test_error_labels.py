"""An exception's message reaches the verdict and the page, and metric labels stay bounded."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.probe import exit_report

VERDICT, PAGE_TEXT = "torch_job_verdict_info", "torch_job_page_text"
MESSAGES = {
    "huge": "corrupt shard " + "x y " * 100_000,
    "many lines": "corrupt shard\n" + "a later line\n" * 10_000,
    "a blank first line": "\n\ncorrupt shard\r\na later line",
    "quotes and escapes": 'corrupt shard "a\\b" {c="d"} 1 # \t\x1b[31m',
    "wide characters": "corrupt shard " + "\N{COLLISION SYMBOL}" * 5000,
    "a file name that is not UTF-8": "corrupt shard " + b"\xff".decode(errors="surrogateescape"),
}


def fail(job, report):
    job.ranks[1].raise_error(**report)
    job.seconds_until(job.hosts[0].named, at_most=10)
    return job.hosts[0].get("/metrics")


def labels(text):
    samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
    return [(one.name, *label) for one in samples for label in one.labels.items()]


@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
def test_the_first_line_is_in_the_summary_and_in_no_other_label(start_job, message):
    job = start_job()
    text = fail(job, exit_report.describe(ValueError(message)))
    (verdict,) = job.hosts[0].metrics().select(VERDICT)
    assert "ValueError: corrupt shard" in verdict.labels["summary"]
    assert len(verdict.labels["summary"]) <= 1000
    holders = [(name, label) for name, label, value in labels(text) if "corrupt shard" in value]
    assert sorted(holders) == [(PAGE_TEXT, "summary"), (VERDICT, "summary")]
    assert "a later line" not in text
    (culprit,) = json.loads(job.hosts[0].get("/diagnosis"))["culprits"]
    assert culprit["error"].startswith("ValueError: corrupt shard")
    assert len(culprit["error"]) < 400


def test_the_label_is_bounded_even_if_a_probe_does_not_cut_the_message(start_job):
    job = start_job()
    text = fail(job, {"error": "ValueError", "message": "x" * 20_000})
    assert max(len(value) for _, _, value in labels(text)) <= 1000


def test_the_summary_stays_one_series_while_the_failure_lasts(start_job):
    job = start_job()
    fail(job, exit_report.describe(ValueError("corrupt shard 17")))
    summaries = set()
    for _ in range(20):
        job.run_for(3)
        summaries |= {found.labels["summary"] for found in job.hosts[0].metrics().select(VERDICT)}
    assert len(summaries) <= 2


def test_an_error_of_a_dataloader_worker_is_told_by_its_own_message():
    wrapped = (
        "Caught KeyError in DataLoader worker process 0.\nOriginal Traceback:\nKeyError: 'x'\n"
    )
    assert exit_report.describe(RuntimeError(wrapped))["message"].endswith("KeyError: 'x'")
