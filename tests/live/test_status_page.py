"""The status page and the runbooks in Chromium."""

import json
import signal

import msgspec
import pytest

from rankwatch import runbooks
from rankwatch.agent.web import status_page
from rankwatch.agent.web.live_status import LiveStatus
from rankwatch.catalogue import State
from rankwatch.demo.processes import free_port
from rankwatch.diagnosis.verdict import Cause, Culprit, Link, Status, Verdict
from rankwatch.webui import runbook
from rankwatch.webui.verdicts import headline
from tests.harness import needs, proxy
from tests.harness.browser import PHONE, check_looks, chromium, new_page
from tests.harness.site import FAULTY_JOB, RANKWATCH, together, torchrun
from tests.harness.waiting import becomes, until
from tests.unit.test_dump_files import GLOO, verdict

MARKUP = '<img src=x onerror=alert(1)>"ü'


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    opened, errors = new_page(browser), []
    opened.on("pageerror", lambda error: errors.append(error))
    yield opened
    opened.context.close()
    assert errors == []


def open_whole(page, url):
    """The status page leaves out the ranks and the store that are slow to answer, and says so."""

    def is_whole():
        page.goto("about:blank")
        page.goto(url)
        has_store = page.locator("#store").count() or "rank=" in url
        return has_store and page.locator(".stack").count() and not page.locator(".silent").count()

    until(is_whole)


def word(page):
    return page.text_content("#verdict > strong")


def facts(page):
    texts = page.locator("#facts dt, #facts dd").all_text_contents()
    return dict(zip(texts[::2], texts[1::2], strict=True))


def boxes(page, selector="#chain .box"):
    found = page.locator(selector).all()
    return {box.locator("b").text_content(): box.bounding_box() for box in found}


def is_grey(page):
    colour = page.eval_on_selector("#verdict", "e => getComputedStyle(e).borderLeftColor")
    return colour == page.eval_on_selector("footer", "e => getComputedStyle(e).color")


def click_and_read(page, text):
    """What the page says beside the link or the button."""
    control = page.get_by_text(text)
    control.click()
    output = control.locator("xpath=../output")
    return until(lambda: (said := output.text_content()) != "Working..." and said)


def show(page, found, states):
    status = LiveStatus(found, headline(found), len(states), dict(enumerate(states)))
    html = status_page.render(status_page.Content("llm", ["llm"], status))
    page.route("**/*", lambda route: route.fulfill(body=html, content_type="text/html"))
    page.goto("http://localhost/")
    return html


def test_a_hang_from_the_verdict_down_to_the_evidence_behind_a_proxy(site, page):
    needs.torch_at_least(2, 10)
    script = [FAULTY_JOB, "--fault=subgroup-cascade", "--rank=2"]
    site.run([*torchrun(4), *script], "--run=llm-7b", "--stuck-after=4s")
    until(site.saved)
    # A slow start can be an incident too, so wait for the verdict that is about the fault.
    until(lambda: "it is in load_batch" in site.verdict({"Host": "elsewhere"})["summary"])
    becomes(site.states, {0: "stuck", 1: "stuck", 2: "idle", 3: "stuck"})
    with proxy.nginx(site) as url:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        open_whole(page, f"{url}/?run=llm-7b&utm_source=chat")
        check_the_hang(site, page)

        page.get_by_label("rank 3 on").click()
        assert page.url == f"{url}/?run=llm-7b&rank=3#evidence"
        open_whole(page, page.url)
        assert page.inner_text(".stack[open] li").startswith("all_reduce distributed_c10d.py:")
        assert "tp (group 2)\tgloo\t2,3\t#6\tall_reduce #6" in page.inner_text("#evidence")
        assert "subgroup_cascade (job.py:" in page.inner_text("details:has-text('Latest calls')")
        check_looks(page, "rank")
        with page.expect_download() as download:
            until(lambda: click_and_read(page, "Download its trace") == "Saved as trace.tar.")
        assert download.value.suggested_filename == "trace.tar"
        until(lambda: "rank 3: the profile is empty" in click_and_read(page, "A 3 s profile"))

        until(lambda: click_and_read(page, "Save an incident now").startswith("Saved as"))
        (requested,) = (folder for folder in site.saved() if "-request-" in folder.name)
        link = page.locator("#incidents a", has_text=requested.name).first
        assert "load_batch" in page.request.get(link.evaluate("link => link.href")).text()
        for path in ("incidents", "stacks", "diagnosis", f"incidents/{requested.name}"):
            tagged = f"{url}/{path}?run=llm-7b&utm_source=chat&fbclid=1"
            until(lambda at=tagged: page.request.get(at, headers={"Accept": "text/html"}).ok)
        with page.expect_navigation():  # as a browser without JavaScript sends it
            page.eval_on_selector("#save", "form => form.submit()")
        assert page.url == f"{url}/?run=llm-7b#incidents"

        page.get_by_text("Open the runbook").click()
        page.get_by_role("heading", name="TorchRankCulprit").wait_for()
        assert all(one.removeprefix("blob:").startswith(url) for one in requests)


def check_the_hang(site, page):
    found = site.verdict()
    assert page.inner_text("h1") == found["summary"]
    assert page.inner_text("#advice").startswith(found["advice"])
    assert list(facts(page)) == ["stuck for", "torch times out in", "step"]
    cells = page.locator("#grid i")
    classes = [cell.get_attribute("class") for cell in cells.all()]
    assert classes == ["stuck", "stuck", "idle culprit", "stuck"]
    colours = cells.evaluate_all("all => all.map(cell => getComputedStyle(cell).backgroundColor)")
    assert colours[0] == colours[1] != colours[2]
    assert "outlined: culprit" in page.inner_text("#legend")
    assert list(boxes(page)) == ["rank 2: absent", "rank 0", "rank 3", "rank 1"]
    assert list(boxes(page, "#chain li li .box")) == ["rank 1"]
    for part in ("h1", "#chain", "details[open] table"):
        assert "dp (group 3)" in page.inner_text(part)
    assert page.inner_text(".stack[open] li").startswith("load_batch job.py:")
    assert "pytorch.wait_counter" in page.text_content("#counters")
    assert page.locator("#store tr").count() > 3
    page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
    check_looks(page, "hang")


def test_the_page_follows_a_job_into_a_hang_and_users_text_stays_text(site, browser, page):
    needs.torch_at_least(2, 10)
    token = site.script("sesame", "token")
    ranks = site.joined_puppets(2, f"--run={MARKUP}", "--stuck-after=6s", f"--token-file={token}")
    together(ranks, f"import rankwatch; odd = dist.new_group(group_desc={MARKUP!r})")
    ranks[1].do(f"dist.distributed_c10d._get_default_store().set('!' + {MARKUP!r}, {MARKUP!r})")
    hang = site.directory / "hang"
    sleep = f"exec(compile('time.sleep(3600)', {MARKUP!r} + '.py', 'exec'))"
    loop = "while {}: dist.barrier(odd); rankwatch.step(); time.sleep(0.1)\n"
    ranks[0].begin(loop.format(True))
    ranks[1].begin(loop.format(f"not os.path.exists({str(hang)!r})") + sleep)

    signed_in = new_page(browser, http_credentials={"username": "", "password": "sesame"})
    open_whole(signed_in, f"{site.url}/?login=1")
    until(lambda: word(signed_in) == "healthy" and "a step takes" in facts(signed_in))
    first = facts(signed_in)["step"]
    until(lambda: facts(signed_in)["step"] != first)
    check_looks(signed_in, "healthy")
    signed_in.set_viewport_size(PHONE)
    signed_in.click("#store summary")
    signed_in.evaluate("scrollTo(0, document.getElementById('trace').offsetTop - 20)")
    place, scrolled = signed_in.locator("#trace").bounding_box(), signed_in.evaluate("scrollY")

    hang.touch()
    until(lambda: word(signed_in) == "stuck" and MARKUP in signed_in.text_content("#waits"))
    assert signed_in.evaluate("scrollY") > scrolled + 100
    assert signed_in.locator("#trace").bounding_box() == pytest.approx(place, abs=3)
    assert signed_in.is_visible("#store table")
    assert "The verdict has changed" in signed_in.inner_text("#outdated:visible")
    signed_in.locator("#incidents a").first.wait_for()
    assert signed_in.title() == f"stuck: {MARKUP} - rankwatch"
    assert signed_in.locator("img").count() == 0
    open_whole(signed_in, signed_in.url)
    assert f"{MARKUP}.py:1" in "".join(signed_in.locator(".frames").all_text_contents())
    assert MARKUP in signed_in.text_content("#store")
    assert (signed_in.locator("img").count(), signed_in.locator("script").count()) == (0, 1)
    signed_in.context.close()

    page.goto(site.url)
    assert f"of {MARKUP} (group 1)" in page.inner_text("h1")
    assert "Sign in" in page.inner_text("#locked")
    assert page.locator(".frames, pre, table, img, #incidents *").count() == 0
    check_looks(page, "locked")
    site.kill_all()
    assert "The agent does not answer" in page.inner_text("#stale:visible")
    assert page.title().startswith("out of date")
    assert is_grey(page)
    check_looks(page, "gone")


@pytest.mark.parametrize("answer", ["nothing", "an error", "a sign-in page"])
def test_a_page_that_cannot_refresh_is_not_green_until_it_can(page, answer):
    page.clock.install()
    show(page, Verdict(status=Status.HEALTHY, summary="all is well"), [State.RUNNING])
    assert not is_grey(page)
    held, status = [], 502 if answer == "an error" else 200
    reply = held.append if answer == "nothing" else lambda r: r.fulfill(status=status, body="no")
    page.route("**/live*", lambda route: reply(route))
    page.clock.fast_forward(60_000)  # as on a phone that has slept
    assert is_grey(page)
    assert page.inner_text("#age") == "updated 1 min ago"
    page.clock.run_for(20_000)
    assert "This is the job as it was 1 min ago" in page.inner_text("#stale:visible")
    page.unroute("**/live*")
    until(lambda: page.clock.run_for(1000) or not is_grey(page))
    assert page.is_hidden("#stale")


def test_without_javascript_the_page_gives_its_time_and_loses_its_colour(browser):
    page = new_page(browser, java_script_enabled=False)
    show(page, Verdict(status=Status.HEALTHY, summary="all is well"), [State.RUNNING])
    assert page.inner_text("#age").endswith(" UTC")
    after_its_animations = """banner => {
      banner.getAnimations().forEach(one => one.finish());
      return getComputedStyle(banner).filter;
    }"""
    assert page.eval_on_selector("#verdict", after_its_animations) == "grayscale(1)"
    page.context.close()


def recorded(case):
    return msgspec.json.decode(json.dumps(verdict(GLOO / case)), type=Verdict)


def test_a_deadlock_is_a_loop(page):
    show(page, recorded("2.16-order-deadlock"), [State.STUCK] * 4)
    assert set(boxes(page, ".loop .culprit")) == {"rank 2", "rank 3"}
    assert list(boxes(page, "#chain li .box")) == ["ranks 0 and 1"]
    check_looks(page, "deadlock")


@pytest.mark.parametrize(
    ("case", "odd", "others"),
    [
        ("2.13-op-mismatch", "broadcast", "all_reduce"),
        ("2.13-dtype-mismatch", "Int[16]", "Float[16]"),
    ],
)
def test_a_mismatch_has_two_sides_also_on_a_phone(page, case, odd, others):
    show(page, recorded(case), [State.STUCK] * 4)
    check_looks(page, case)
    page.set_viewport_size(PHONE)
    left, right = boxes(page).values()
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)
    assert odd in page.inner_text(".sides .culprit")
    assert others in page.inner_text(".sides .box:not(.culprit)")


def test_every_state_has_its_own_legible_colour(page):
    show(page, Verdict(status=Status.UNKNOWN, summary="x" * 300), list(State))
    colours = "all => all.map(cell => getComputedStyle(cell).backgroundColor)"
    assert len(set(page.eval_on_selector_all("#grid i", colours))) == len(State)
    check_looks(page, "states")


def test_every_runbook_is_a_legible_page(page):
    for name in runbooks.every():
        page.set_content(runbook.page(name))
        assert page.inner_text("h1") == name
        assert not {"```", "##", "---"} & set(page.inner_text("main").split())
        check_looks(page, name)


def test_ten_thousand_ranks_fit_on_the_first_screen(page):
    size, culprit = 10_000, 7777
    found = Verdict(
        status=Status.STUCK,
        summary=f"rank {culprit} has not entered all_reduce #9 of default_pg",
        culprits=(Culprit(culprit, Cause.ABSENT),),
        waits=(Link("0-7776,7778-9999", str(culprit), "0", "all_reduce", 9, "they wait"),),
    )
    html = show(page, found, [State.IDLE if n == culprit else State.STUCK for n in range(size)])
    assert len(html) < 1_000_000
    assert page.locator("#grid i").count() == size
    assert page.get_attribute("#grid .culprit", "title") == f"rank {culprit}: idle"
    grid = page.locator("#grid").bounding_box()
    assert grid["y"] + grid["height"] < 900
    with page.expect_navigation(url=f"**/?run=llm&rank={culprit}#evidence"):
        page.click("#grid .culprit")
    page.fill("[name=rank]", "42")
    with page.expect_navigation(url="**/?run=llm&rank=42#evidence"):
        page.press("[name=rank]", "Enter")


def test_the_demo_refuses_a_port_that_is_taken(site):
    needs.torch_at_least(2, 8)
    site.agent()
    demo = site.start([*RANKWATCH, "demo", "--hold", "--listen", site.address])
    assert demo.wait() == 1
    assert f"cannot listen on {site.address}" in demo.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected"),
    [("none", "healthy"), ("straggler", "slow"), ("dtype-mismatch", "failed")],
)
def test_the_demo_holds_a_running_job_and_refreshes_keep_its_finding(site, page, fault, expected):
    needs.torch_at_least(2, 8)
    address = f"127.0.0.1:{free_port()}"
    demo = site.start([*RANKWATCH, "demo", "--listen", address, "--fault", fault, "--hold"])
    until(lambda: "until you press Ctrl-C" in demo.output, 200)
    until(lambda: page.goto(f"http://{address}").ok and word(page) == expected)
    first = until(lambda: int(facts(page).get("step", 0)))
    until(lambda: int(facts(page)["step"]) > max(first + 10, 70 * (fault == "none")))
    becomes(lambda: word(page), expected)
    check_looks(page, fault)
    demo.process.send_signal(signal.SIGINT)
    assert demo.wait() == 0
    page.wait_for_selector("#stale")
