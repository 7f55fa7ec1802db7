"""What a person finds who follows a page's link: during the hang, and after the job has ended."""

import html
import json
import signal
import socket
import time

import pytest

from rankwatch import catalogue
from rankwatch.agent.monitor import ended
from rankwatch.agent.sinks import incidents
from rankwatch.incidents import index, report
from tests.harness.incidents import read


def hang(job, rank=2):
    job.ranks[rank].trains = False
    job.seconds_until(lambda: any(map(is_complete, job.incident_dir.glob("*/incident.json"))))
    job.run_for(3)
    return job.incidents()[0]


def is_complete(manifest):
    return json.loads(manifest.read_text())["complete"]


def verdict(host, query="", token=None):
    return host.request(f"/diagnosis{query}", token=token).json()


def cancel(job):
    for host in job.hosts:
        host.launcher.write("stop_requested", at=time.monotonic())
        host.launcher.write("signalled", at=time.monotonic())
    for rank in job.ranks:
        rank.kill(signal.SIGTERM)
    wait_for_end(job)


def crash(job, rank=1):
    traceback = "Traceback (most recent call last):\n  File <train.py>\nKeyError: 'label'"
    job.ranks[rank].raise_error("KeyError", message="'label'", traceback=traceback)
    job.run_for(1)
    for other in job.ranks:
        if other.is_alive:
            other.raise_error("RuntimeError", lost_peer=True, traceback="RuntimeError: closed")
    wait_for_end(job)


def wait_for_end(job):
    job.seconds_until(lambda: not any(host.agent.runs for host in job.hosts))


def text_of_report(folder):
    return html.unescape((folder / "report.html").read_text())


def test_every_agent_says_where_the_incident_is_until_the_job_recovers(start_job):
    job = start_job(hosts=2)
    assert verdict(job.hosts[1])["incident"] is None
    folder = hang(job)
    assert read(folder, "verdict.json")["incident"] == str(folder)
    for host in job.hosts:
        assert verdict(host)["incident"] == str(folder)
        assert host.agent.jobs["llm"].cached_verdict().incident == str(folder)
        (text,) = host.metrics().select(catalogue.PAGE_TEXT.name)
        assert text.labels["incident"] == f"{socket.gethostname()}:{folder}"
        assert f"<code>{folder}</code>" in host.get("/live")
    job.hosts[0].stop_agent()
    job.hosts[0].start_agent()
    job.run_for(12)
    assert [verdict(host)["incident"] for host in job.hosts] == [str(folder)] * 2

    job.ranks[2].trains = True
    job.run_for(5)
    job.ranks[1].trains = False
    job.run_for(10)
    assert [verdict(host)["incident"] for host in job.hosts] == [None] * 2
    job.seconds_until(lambda: len(job.incidents()) == 2)
    job.run_for(3)
    assert {verdict(host)["incident"] for host in job.hosts} == {str(job.incidents()[1])}


def test_the_report_is_saved_and_tells_how_the_hang_then_ended(start_job):
    job = start_job(linger=1)
    folder = hang(job)
    text = text_of_report(folder)
    saved = read(folder, "verdict.json")
    assert all(part in text for part in (saved["summary"], saved["advice"], "load_batch"))
    assert "partial" not in text.partition('id="runbook"')[0]
    events = text.partition('id="events"')[2]
    order = ["began to wait", "stuck: waiting", "This incident was saved"]
    assert sorted(order, key=events.index) == order

    job.ranks[0].raise_error("RuntimeError", lost_peer=True, traceback="RuntimeError: Timed out")
    job.seconds_until(lambda: "RuntimeError: Timed out" in text_of_report(folder))
    assert "When the job then failed" in text_of_report(folder)


def test_evidence_takes_the_reports_room_and_a_broken_report_costs_nothing(start_job, monkeypatch):
    job = start_job(incident_bytes=30_000)
    folder = hang(job)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 30_000
    assert not (folder / "report.html").exists()
    assert "load_batch" in job.hosts[0].get(f"/incidents/{folder.name}/report.html")

    monkeypatch.setattr(report, "render", lambda *_: 1 / 0)
    saved = job.hosts[0].request("/incidents", "POST").json()
    assert (saved["complete"], saved["lacks"]) == (True, [])


def test_a_crashed_jobs_verdict_stays_with_its_traceback_and_incident(start_job):
    job = start_job(linger=1)
    crash(job)
    (folder,) = job.incidents()
    for query in ("", "?run=llm"):
        last = verdict(job.hosts[0], query)
        (culprit,) = last["culprits"]
        assert (last["status"], culprit["rank"], last["incident"]) == ("failed", 1, str(folder))
        assert culprit["traceback"].endswith("KeyError: 'label'")
        assert last["ended"].startswith("2027-01-15T08:")
    assert "File <train.py>" in text_of_report(folder)
    assert job.hosts[0].request("/diagnosis?run=other").status == 404


def test_a_hang_that_was_cancelled_is_still_the_last_verdict(start_job):
    job = start_job(hosts=2, linger=1)
    folder = hang(job)
    cancel(job)
    for host in job.hosts:
        last = verdict(host)
        assert (last["status"], last["incident"]) == ("stuck", str(folder))
        assert last["ended"]
    job.seconds_until(lambda: "The job was cancelled" in text_of_report(folder), at_most=2)


def test_an_agent_that_leaves_with_its_job_still_records_the_cancellation(start_job, monkeypatch):
    monkeypatch.setattr(incidents, "_LOOK_EVERY", 3600)
    job = start_job(linger=1)
    folder = hang(job)
    cancel(job)
    assert read(folder, "incident.json")["outcome"] is None
    job.loop.run_until_complete(job.hosts[0].agent.prepare_to_leave())
    assert read(folder, "incident.json")["outcome"]["what"] == "was cancelled"


def test_a_hang_that_passed_is_not(start_job):
    job = start_job(linger=1)
    folder = hang(job)
    assert read(folder, "incident.json")["outcome"] is None
    job.ranks[2].trains = True
    job.run_for(10)
    cancel(job)
    assert "The job went on" in text_of_report(folder)
    last = verdict(job.hosts[0])
    assert (last["status"], last["culprits"], last["incident"]) == ("healthy", [], None)
    assert "ended from outside" in last["summary"]


def test_many_short_jobs_do_not_push_out_the_one_that_failed(start_job):
    job = start_job(linger=1)
    agent = job.hosts[0].agent
    monitor = agent.jobs["llm"]
    cancel(job)
    healthy = agent.ended.jobs.pop("llm")
    failed = ended.replace(healthy.verdict, status=ended.Status.FAILED)
    agent.ended.jobs["failed"] = ended.EndedJob("failed", 0, failed, {}, frozenset())
    for number in range(2 * ended.MAX_JOBS):
        monitor.job.run = str(number)
        agent.ended.add(monitor)
    assert len(agent.ended.jobs) == ended.MAX_JOBS
    assert verdict(job.hosts[0], "?run=failed")["status"] == "failed"


@pytest.fixture
def token(tmp_path):
    (tmp_path / "token").write_text("sesame\n")
    return tmp_path / "token"


def statuses(host, folder, token):
    paths = ["", "?run=llm", f"/{folder.name}", f"/{folder.name}/verdict.json?run=other"]
    paths.append(f"/{folder.name}/report.html")
    return {host.request(f"/incidents{path}", token=token).status for path in paths}


def test_the_token_guards_the_incidents_after_the_job_and_after_its_file(start_job, token):
    job = start_job(linger=1, token_file=str(token))
    (host,) = job.hosts
    crash(job)
    (folder,) = job.incidents()
    assert [statuses(host, folder, t) for t in (None, "sesam", "sesame")] == [{401}, {401}, {200}]
    assert verdict(host)["culprits"][0]["traceback"] is None
    assert verdict(host, token="sesame")["culprits"][0]["traceback"]
    assert not any(b"sesame" in path.read_bytes() for path in folder.iterdir())
    assert b".guard" not in host.request(f"/incidents/{folder.name}", token="sesame").body
    assert host.request(f"/incidents/{folder.name}/.guard", token="sesame").status == 404

    token.write_text("rotated")
    assert [statuses(host, folder, t) for t in ("sesame", "rotated")] == [{401}, {200}]
    token.unlink()
    assert [statuses(host, folder, t) for t in (None, "sesame")] == [{401}, {200}]


def test_it_also_guards_those_that_an_older_agent_saved_for_the_job(start_job, token):
    job = start_job(linger=1, token_file=str(token))
    crash(job)
    (folder,) = job.incidents()
    (folder / ".guard").unlink()
    assert [statuses(job.hosts[0], folder, t) for t in (None, "sesame")] == [{401}, {200}]


def test_the_status_page_of_an_ended_job_has_its_verdict_and_guards_the_rest(start_job, token):
    job = start_job(linger=1, token_file=str(token))
    crash(job)
    (folder,) = job.incidents()
    for path in ("/", "/?run=llm", "/live?run=llm&incidents=1"):
        locked, opened = (job.hosts[0].request(path, token=t).text for t in (None, "sesame"))
        for page in (locked, opened):
            assert "This was its last verdict" in page
            assert f'"./incidents/{folder.name}/report.html?run=llm"' in page
        assert ("train.py&gt;" in locked, "train.py&gt;" in opened) == (False, True)
    assert job.hosts[0].request("/?login=1").status == 401
    assert 'href="./?run=llm"' in job.hosts[0].get("/?run=other")


def test_strangers_cannot_keep_the_agent_listing(start_job, token, monkeypatch):
    job = start_job(token_file=str(token))

    def slow_listing(*_):
        job.loop.now += 1
        return index.Listing()

    monkeypatch.setattr(index, "listing", slow_listing)
    began = job.loop.now
    assert {job.hosts[0].request("/incidents", token="guess").status for _ in range(8)} == {401}
    assert job.loop.now - began > 2 * 8
