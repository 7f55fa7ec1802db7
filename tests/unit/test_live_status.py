"""What the status page says as it refreshes, and what that costs. The threshold is 20 s."""

import collections
import html
import re
import shutil
import signal

import pytest

from rankwatch.agent.web import access


def banner(host, path="/live"):
    """The colour and the word."""
    return re.search(r'class="banner (\w+)">\s*<strong>(\w+)', host.get(path)).groups()


def facts(host):
    return dict(re.findall("<dt>(.*?)</dt> <dd>(.*?)</dd>", html.unescape(host.get("/live"))))


@pytest.fixture(params=["with access", "without access"])
def has_access(request, monkeypatch):
    if request.param == "without access":
        monkeypatch.setattr(access, "is_allowed", lambda *_: False)
    return request.param == "with access"


@pytest.mark.parametrize("hangs", [False, True])
def test_refreshing_reads_nothing_more_from_the_workers(start_job, hangs):
    job = start_job(hosts=2)
    job.ranks[3].trains = not hangs
    job.run_for(60)

    def reads(refreshes):
        for rank in job.ranks:
            rank.requests.clear()
        until = job.loop.now + 40
        while job.loop.now < until:
            for host in job.hosts * refreshes:
                assert 'id="verdict"' in host.get("/live")
            job.run_for(2)
        return collections.Counter(request for rank in job.ranks for request in rank.requests)

    unwatched, watched = reads(0), reads(1)
    assert watched.keys() == unwatched.keys()
    # Each rank's periodic read may fall once more into one period than into the other.
    assert all(watched[request] <= unwatched[request] + 4 for request in watched)


@pytest.mark.parametrize("fault", ["trains", "holds_gil"])
def test_no_host_stays_green_through_a_hang_and_watching_delays_no_page(
    start_job, has_access, fault
):
    job = start_job(hosts=4)
    assert {banner(host) for host in job.hosts} == {("good", "healthy")}
    setattr(job.ranks[2], fault, fault == "holds_gil")
    began = job.loop.now
    while not job.hosts[0].named():
        job.run_for(2)
        colours = [banner(host)[0] for host in job.hosts]
        assert "good" not in colours or job.loop.now - began < (8 if has_access else 12)
        assert job.loop.now - began < 26
    job.run_for(3)
    assert banner(job.hosts[0]) == banner(job.hosts[3]) == ("bad", "stuck")
    assert banner(job.hosts[2]) == ("bad", "stuck") or not has_access
    setattr(job.ranks[2], fault, fault == "trains")
    job.seconds_until(lambda: {banner(host)[0] for host in job.hosts} == {"good"}, at_most=15)


def test_even_the_culprits_host_knows_the_wait_and_the_time_left(start_job):
    job = start_job(hosts=4)
    assert facts(job.hosts[2])["last progress"] == "just now"
    job.ranks[2].trains = False
    job.run_for(30)
    for host in job.hosts:
        found = facts(host)
        assert re.fullmatch("(2[7-9]|3[01]) s", found["stuck for"])
        assert re.fullmatch("9 min (29|3[0-3]) s", found["torch times out in"])
        assert "./runbooks/TorchRankCulprit" in host.get("/live")


def test_a_job_in_which_nobody_moves_is_not_green(start_job, has_access):
    job = start_job()
    for rank in job.ranks:
        rank.trains = False
    job.run_for(12)
    assert banner(job.hosts[0]) == ("neutral", "quiet")
    job.run_for(20)
    assert banner(job.hosts[0]) == ("bad", "stuck")
    assert re.fullmatch(r"3\d s ago", facts(job.hosts[0])["last progress"])


def test_a_death_is_never_green_also_before_it_is_judged(start_job, has_access):
    job = start_job()
    job.ranks[1].kill(signal.SIGKILL)
    for _ in range(10):
        job.run_for(0.5)
        assert banner(job.hosts[0])[0] != "good"


def test_a_wait_shows_in_the_cells_before_the_threshold(start_job, has_access):
    job = start_job(hosts=2, stuck_after=300)
    job.ranks[1].trains = False
    job.run_for(10)
    assert banner(job.hosts[0]) == ("warning", "waiting")
    cells = re.findall('<i class="(.*?)"', job.hosts[0].get("/live"))
    assert cells == ["waiting", "running culprit", "waiting", "waiting"]


def test_a_traceback_is_shown_as_text_and_only_with_access(start_job, has_access):
    job = start_job()
    job.ranks[3].raise_error("ValueError", traceback="Traceback <b>")
    job.run_for(3)
    for path in ("/", "/?rank=3"):
        assert ("<pre>Traceback &lt;b&gt;</pre>" in job.hosts[0].get(path)) == has_access


def test_a_ranks_page_reads_only_that_rank(start_job):
    job = start_job(hosts=2)
    assert "Rank 3 on host1" in job.hosts[0].get("/?rank=3")
    assert ["stacks" in rank.requests for rank in job.ranks] == [False, False, False, True]
    assert "There is no such rank: the job has 4" in job.hosts[0].get("/?rank=4")


def test_the_list_of_incidents_says_that_it_goes_on(start_job):
    job = start_job()
    (host,) = job.hosts
    host.get("/incidents", "POST")
    (saved,) = job.incidents()
    for number in range(22):
        shutil.copytree(saved, saved.with_name(f"{saved.name[:-6]}{number:06x}"))
    job.run_for(10)
    page = html.unescape(host.get("/"))
    assert "the newest 20 of 23" in page
    older = host.get(re.search(r'href="\.([^"]*)">Show older', page)[1])
    assert len(set(re.findall(r"llm-request-\w{6}", page + older))) == 23


def test_a_parameter_that_a_chat_tool_adds_is_ignored_and_a_slip_is_not(start_job):
    job = start_job()
    (host,) = job.hosts
    host.get("/incidents", "POST")
    added = "utm_source=slack&utm_source=x&utm_medium=chat"
    paths = "/ /live /metrics /health /diagnosis /stacks /trace /wait-counters /sources"
    more = [f"/incidents/{job.incidents()[0].name}/report.html", "/runbooks/TorchStraggler"]
    for path in [*paths.split(), *more]:
        plain, tagged = host.get(f"{path}?run=llm"), host.get(f"{path}?run=llm&{added}")
        assert tagged[:30] == plain[:30], path
    for slip in ("/stacks?ranks=1", "/trace?fromat=tar", "/diagnosis?format=text", "/health?Run=x"):
        assert host.get(slip).startswith("unknown parameter")
    assert banner(host, "/?fbclid=1&ref=chat") == ("good", "healthy")
