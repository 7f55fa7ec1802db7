"""Reports and the incidents' server in Chromium. SCREENSHOTS names a folder for pictures."""

import datetime

import msgspec
import pytest

from rankwatch.agent.web import status_page
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.incidents import report
from tests.harness import incidents, proxy
from tests.harness.browser import check_looks, chromium, new_page
from tests.harness.incidents import RELEASED, make, read, write

MARKUP = '<img src=x onerror=alert(1)>"ü'
LONG = "/lustre/projects/" + "a_very_long_folder_name/" * 5
TRACEBACK = f"""Traceback (most recent call last):
  File "{LONG}train.py", line 47, in load_batch
    return shard["{MARKUP}"]
KeyError: '{MARKUP}'
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def crash(directory, number, **more):
    """Every text that a job or a host can choose holds markup, and the culprit left no trace."""
    saved = read(RELEASED[0], "incident.json")
    at = datetime.datetime.fromisoformat(saved["created"]).timestamp()
    summary = f"rank 2 on {MARKUP} is dead: raised KeyError: '{MARKUP}'"
    missing = {step: {"2": f"it has ended: {MARKUP}"} for step in ("trace", "stacks", MARKUP)}
    expired = {"1": {"run_id": MARKUP, "scopes": [MARKUP], "at": at - 2}}
    told = {"summary": summary, "missing": missing, "expired": expired, "trigger": "death"}
    folder = make(directory, number, MARKUP, MARKUP, created=saved["created"], **told, **more)
    verdict, workers, stacks = (read(folder, f"{n}.json") for n in ("verdict", "workers", "stacks"))
    verdict |= {"status": "failed", "summary": summary, "cause": "dead", "notes": [MARKUP]}
    verdict |= {"advice": f"Tell the author of {MARKUP}", "evidence": [MARKUP], "hosts": [MARKUP]}
    verdict["culprits"][0] |= {"cause": "dead", "error": f"KeyError: '{MARKUP}'", "site": MARKUP}
    verdict["waits"][0]["text"] += MARKUP
    ending = {"how": f"raised KeyError: '{MARKUP}'", "at": at - 1, "is_first": True}
    workers["2"] |= {"exception": TRACEBACK, "end": ending, "torch": MARKUP}
    workers["0"]["history"][-1]["phase"] = MARKUP
    stacks["0"]["threads"][0]["frames"][0] |= {"name": MARKUP, "filename": LONG + MARKUP}
    del stacks["2"]
    event = {"source": "kernel", "text": f"Xid 79 {MARKUP}", "after": at - 4, "at": at - 3}
    files = {"verdict": verdict, "workers": workers, "stacks": stacks, f"source-{MARKUP}": {}}
    files["hosts"] = [{"name": MARKUP, "host": {"events": [event]}, "ranks": {}}]
    files["final-verdict"] = {"status": "failed", "summary": f"all timed out {MARKUP}"}
    files["endings"] = {
        "0": {"exception": "RuntimeError: Timed out", "end": {"how": "x", "at": at + 600}}
    }
    for name, value in files.items():
        write(folder, f"{name}.json", value)
    (folder / "rank_2").unlink()
    return folder


def open_from_disk(browser, folder):
    (path := folder / "report.html").write_bytes(report.render(folder))
    page, requests = new_page(browser), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    return page


def test_a_released_incidents_report_opens_from_the_disk(browser, tmp_path):
    folder = make(tmp_path, 1, origin=None, created=read(RELEASED[0], "incident.json")["created"])
    page = open_from_disk(browser, folder)
    assert page.inner_text("h1") == read(folder, "verdict.json")["summary"]
    assert page.inner_text("#chain .culprit").startswith("rank 2: absent")
    assert page.inner_text(".stack[open] li").startswith("load_batch")
    events = page.locator("#events li").all_inner_texts()
    assert "rank 2: last progress" in "".join(events[:-1])
    assert "This incident was saved" in events[-1]
    check_looks(page, "report-released")
    page.get_by_text("stacks.txt").first.click()
    assert "load_batch" in page.inner_text("body")


def test_a_crash_leads_with_its_exception_and_all_text_stays_text(browser, tmp_path):
    page = open_from_disk(browser, crash(tmp_path, 1))
    assert page.inner_text(".exception[open] pre").strip() == TRACEBACK.strip()
    assert "no trace of the culprit, rank 2" in page.inner_text("#lacks")
    assert f"{MARKUP}: Xid 79 {MARKUP}" in page.inner_text("#events")
    assert page.locator("img, script").count() == 0
    check_looks(page, "report-crash")
    page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")
    check_looks(page, "report-crash-unfolded")


def test_from_a_chat_link_through_a_proxy_to_the_report_and_its_files(browser, site):
    for number in range(120):
        make(site.incidents, number, f"llm-{number % 2}", f"node-{number % 3}")
    folder = crash(site.incidents, 500, token_file=site.script("sesame", "token"))
    incidents.serve(site)
    with proxy.nginx(site) as url:
        page = new_page(browser)
        page.goto(f"{url}/incidents?run=llm-1&utm_source=slack")
        assert page.inner_text("#count") == "1 to 50 of 60 incidents"
        page.get_by_text("Older").click()
        assert page.inner_text("#count") == "51 to 60 of 60 incidents"
        page.fill("[name=host]", "node-2")
        page.get_by_role("button").click()
        assert page.inner_text("#count") == "1 to 20 of 20 incidents"
        page.get_by_text("Show all").click()
        assert page.inner_text("#locked").startswith("1 more needs the token")

        page = new_page(browser, http_credentials={"username": "", "password": "sesame"})
        page.goto(f"{url}/")
        page.get_by_text("Sign in").click()
        page.goto(f"{url}/incidents?limit=3")
        assert "no trace of the culprit" in page.inner_text("#list li")
        check_looks(page, "list")
        page.get_by_role("link", name=MARKUP, exact=True).first.click()
        assert page.input_value("[name=run]") == MARKUP
        assert page.locator("img, script").count() == 0
        page.click(".report")
        assert "KeyError" in page.inner_text("h1")
        page.goto(f"{url}/incidents/{folder.name}?utm_source=slack")
        with page.expect_download() as download:
            page.get_by_text("Download all").click()
        assert incidents.diagnose(download.value.path())["status"] == "failed"
        page.get_by_text("All incidents").click()
        assert page.url == f"{url}/incidents"
        page.goto(f"{url}/runbooks/TorchRankCulprit?utm_source=slack")
        assert page.inner_text("h1") == "TorchRankCulprit"


def test_the_status_page_of_a_job_that_has_ended(browser, tmp_path):
    folder = crash(tmp_path, 1)
    verdict = msgspec.convert(read(folder, "verdict.json"), Verdict).with_tracebacks({2: TRACEBACK})
    verdict = msgspec.structs.replace(verdict, ended="2026-12-25T09:44:00+00:00")
    last = verdict.with_incident(f"{MARKUP}:{LONG}{MARKUP}/{folder.name}")
    content = status_page.Content(MARKUP, ended=last, ended_runs=[MARKUP, f"2{MARKUP}"])
    (tmp_path / "page.html").write_text(status_page.render(content))
    page = new_page(browser)
    page.goto((tmp_path / "page.html").as_uri())
    assert page.inner_text("#verdict strong") == "ENDED: FAILED"
    assert f"{LONG}{MARKUP}/{folder.name} on {MARKUP}" in page.inner_text("#saved")
    assert page.locator("img").count() == 0
    check_looks(page, "ended")
