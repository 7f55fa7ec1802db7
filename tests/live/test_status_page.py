"""The status page in Chromium. SCREENSHOTS names a folder for pictures of it."""

import os
import re

import pytest
from playwright.sync_api import sync_playwright

from rankwatch.agent.web import status_page
from rankwatch.diagnosis.verdict import Cause, Culprit, Link, Status, Verdict
from tests.harness import needs
from tests.harness.site import FAULTY_JOB, together, torchrun
from tests.harness.waiting import becomes, until

MARKUP = '<img src=x onerror=alert(1)>"ü'
SILENT = re.compile(r"^ranks? \d[^:]*: ")


@pytest.fixture(scope="module")
def browser():
    path = needs.program("chromium", "chromium-browser", "google-chrome")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=offline)


def visit(browser, url, name, **context):
    page = browser.new_context(viewport={"width": 1150, "height": 900}, **context).new_page()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    assert set(requests) == {url}
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")
    return page


def visit_until_complete(browser, url, name, **context):
    """The status page leaves out the ranks and the store that are slow to answer, and says so."""

    def complete_page():
        page = visit(browser, url, name, **context)
        is_partial = page.locator("#stacks ~ p.faint", has_text=SILENT).count()
        if page.locator("#store").count() and not is_partial:
            return page
        return page.context.close()

    return until(complete_page)


def test_a_hang_from_the_verdict_down_to_the_evidence(site, browser):
    needs.torch_at_least(2, 10)
    script = [FAULTY_JOB, "--fault=subgroup-cascade", "--rank=2"]
    site.run([*torchrun(4), *script], "--run=llm-7b", "--stuck-after=4s")
    until(site.saved)
    # A slow start can be an incident too, so wait for the verdict that is about the fault.
    until(lambda: "it is in load_batch" in site.verdict({"Host": "elsewhere"})["summary"])
    becomes(site.states, {0: "stuck", 1: "stuck", 2: "idle", 3: "stuck"})
    page = visit_until_complete(browser, f"{site.url}/?run=llm-7b", "hang")
    assert page.inner_text("h1") == site.verdict()["summary"]
    cells = page.locator("#grid i")
    assert [cell.get_attribute("class") for cell in cells.all()] == [
        "stuck",
        "stuck",
        "idle culprit",
        "stuck",
    ]
    colours = cells.evaluate_all("all => all.map(cell => getComputedStyle(cell).backgroundColor)")
    assert colours[0] == colours[1] != colours[2]
    boxes = page.locator("#chain g").all()
    x = {box.locator("text").first.text_content(): box.bounding_box()["x"] for box in boxes}
    assert x["rank 1"] < x["rank 3"] == x["rank 0"] < x["rank 2: absent"]
    assert page.locator("details[open] pre").inner_text().startswith("load_batch (")
    assert "pytorch.wait_counter" in page.text_content("#counters")
    assert page.locator("#store tr").count() > 3

    page.get_by_text("Save an incident now").click()
    with page.expect_download() as download:
        page.get_by_text("-request-").click()
    (requested,) = (folder for folder in site.saved() if "-request-" in folder.name)
    assert download.value.suggested_filename == f"{requested.name}.tar"


def test_user_text_stays_text_and_the_evidence_needs_the_token(site, browser):
    needs.torch_at_least(2, 10)
    token = site.script("sesame", "token")
    ranks = site.joined_puppets(2, f"--run={MARKUP}", "--stuck-after=3s", f"--token-file={token}")
    together(ranks, f"odd = dist.new_group(group_desc={MARKUP!r})")
    ranks[1].do(f"dist.distributed_c10d._get_default_store().set('!' + {MARKUP!r}, {MARKUP!r})")
    ranks[0].begin("dist.barrier(odd)")
    ranks[1].begin(f"exec(compile('time.sleep(3600)', {MARKUP!r} + '.py', 'exec'))")
    until(site.saved)

    locked = visit(browser, f"{site.url}/", "locked")
    assert f"of {MARKUP} (group 1)" in locked.inner_text("h1")
    assert "Sign in" in locked.inner_text("#locked")
    assert locked.locator("pre, table, img").count() == 0
    credentials = {"username": "", "password": "sesame"}
    opened = visit_until_complete(
        browser, f"{site.url}/?login=1", "markup", http_credentials=credentials
    )
    assert f"{MARKUP}.py:1" in "".join(opened.locator("pre").all_text_contents())
    assert MARKUP in opened.text_content("#store")
    assert opened.locator("img, script").count() == 0


def test_ten_thousand_ranks_fit_on_the_first_screen(browser, tmp_path):
    size, culprit = 10_000, 7777
    verdict = Verdict(
        status=Status.STUCK,
        summary=f"rank {culprit} has not entered all_reduce #9 of default_pg",
        culprits=(Culprit(culprit, Cause.ABSENT),),
        waits=(Link("0-7776,7778-9999", str(culprit), "0", "all_reduce", 9, "they wait"),),
    )
    states = dict.fromkeys(range(size), "stuck") | {culprit: "idle"}
    html = status_page.render(status_page.Content("llm", ["llm"], verdict, size, states))
    assert len(html) < 1_000_000
    (tmp_path / "page.html").write_text(html)
    page = visit(browser, (tmp_path / "page.html").as_uri(), "large")
    assert page.locator("#grid i").count() == size
    assert page.get_attribute("#grid .culprit", "title") == f"rank {culprit}: idle"
    grid = page.locator("#grid").bounding_box()
    assert grid["y"] + grid["height"] < 900
