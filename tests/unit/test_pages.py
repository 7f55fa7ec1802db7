"""When the agents open and close a page, as scrapes show it. The threshold is 20 s."""

import asyncio
import contextlib
import signal

import pytest

from rankwatch import catalogue
from rankwatch.agent.cluster.caller import Caller
from rankwatch.agent.monitor import past_pages
from rankwatch.agent.recorders.activity import Activity
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.agent.workers import symptoms
from rankwatch.agent.workers.view import GroupView
from rankwatch.catalogue import PageAlert
from rankwatch.diagnosis import engine
from tests.harness.client import Metrics
from tests.harness.virtual import Rank

CULPRIT, STUCK, _, NEAR_TIMEOUT, UNHEALTHY = ORDER = [name.value for name in PageAlert]
SCRAPE = (
    b"GET /metrics HTTP/1.0\r\nHost: localhost\r\nX-Prometheus-Scrape-Timeout-Seconds: 9\r\n\r\n"
)
READ = (catalogue.PAGE.name + "{", catalogue.REACHABLE.name + "{")


class Watcher:
    """Scrapes each host in turn, and says what the paging rules and the routing make of that.

    It is a model of them, so that minutes pass in a moment. The real ones have tests of their own.
    """

    def __init__(self, job, patch, interval):
        self.job, self.interval, self.unscraped, self.isolated = job, interval, set(), set()
        self.history = [frozenset()]
        """The alerts that were not inhibited, at each change."""
        self.firing, self._last = set(), {}
        real_call = Caller.call

        async def call(caller, to, *more):
            ends = {
                host for host in job.hosts if to == host.address or caller is host.agent._caller
            }
            if ends & self.isolated:
                await asyncio.sleep(more[4])
                raise Unavailable("gave no answer")
            return await real_call(caller, to, *more)

        patch.setattr(Caller, "call", call)
        self._scraping = job.loop.create_task(self._keep_scraping())
        job.run_for(2 * interval)

    @property
    def pages(self):
        """What would be sent: each set of alerts that has one which was not there before."""
        changes = zip(self.history, self.history[1:], strict=False)
        return [sorted(now) for before, now in changes if now - before]

    def lose(self, host):
        self.unscraped.add(host)
        self.isolated.add(host)

    def until_paged(self, at_most=120):
        return self.job.seconds_until(lambda: self.firing, at_most)

    def until_resolved(self, at_most=120):
        return self.job.seconds_until(lambda: not self.firing, at_most)

    async def _keep_scraping(self):
        while True:
            for host in self.job.hosts:
                if host not in self.unscraped:
                    with contextlib.suppress(ConnectionError):
                        await self._scrape(host)
                await asyncio.sleep(self.interval / len(self.job.hosts))

    async def _scrape(self, host):
        reader, writer = await asyncio.open_connection(host.address.host, host.address.port)
        with contextlib.closing(writer):
            writer.write(SCRAPE)
            lines = (await reader.read()).decode().splitlines(keepends=True)
        metrics = Metrics("".join(line for line in lines if line.startswith(READ)))
        for name in READ:
            for one in metrics.select(name[:-1]):
                self._last[host, tuple(one.labels.items())] = one.value
        self._evaluate()

    def _evaluate(self):
        said = [(dict(labels), value) for (_, labels), value in self._last.items()]
        reached = {one["rank"] for one, value in said if value and "page" not in one}
        closed = [one for one, value in said if not value]
        self.firing = {
            (one["alert"], one["rank"], one["reason"] or one["cause"] * bool(one["rank"]))
            for one, _ in said
            if "page" in one and one not in closed
            if not (one["cause"] == "unreachable" and one["rank"] in reached)
        }
        first = min((ORDER.index(name) for name, *_ in self.firing), default=None)
        sent = frozenset(one for one in self.firing if ORDER.index(one[0]) == first)
        if sent != self.history[-1]:
            self.history.append(sent)


@pytest.fixture
def watch(start_job, monkeypatch):
    def start(interval=5, **options):
        job = start_job(**options)
        return job, Watcher(job, monkeypatch, interval)

    return start


def absent(rank):
    return [(CULPRIT, str(rank), "absent")]


def unreachable(*ranks):
    return [(CULPRIT, str(rank), "unreachable") for rank in ranks]


def test_a_hang_is_one_page_with_its_companion_and_the_next_hang_is_another(watch):
    job, watcher = watch(hosts=2)
    for count in (1, 2):
        job.ranks[2].trains = False
        assert 20 <= watcher.until_paged() <= 28
        job.run_for(10)
        assert watcher.firing == {*absent(2), (STUCK, "", "")}
        job.ranks[2].trains = True
        assert watcher.until_resolved() <= 15
        assert watcher.pages == [absent(2)] * count


def test_a_page_keeps_its_labels_when_the_verdict_changes_and_its_text_follows(watch):
    job, watcher = watch()
    job.ranks[2].trains = False
    watcher.until_paged()
    job.ranks[2].holds_gil = True
    job.seconds_until(lambda: job.hosts[0].named() == {2: "gil"})
    job.run_for(10)
    assert watcher.pages == [absent(2)]
    (text,) = job.hosts[0].metrics().select(catalogue.PAGE_TEXT.name)
    assert "holds its GIL" in text.labels["summary"]


@pytest.mark.parametrize("seconds", [19.5, 20.5, 21.5, 22.5])
def test_a_hang_that_ends_at_the_threshold_pages_with_its_rank_or_not_at_all(watch, seconds):
    job, watcher = watch(hosts=2, interval=0.5)
    job.ranks[2].trains = False
    job.run_for(seconds)
    job.ranks[2].trains = True
    job.run_for(6)
    assert watcher.pages in ([], [absent(2)])
    assert not watcher.firing


@pytest.mark.parametrize("lost", [0, 1], ids=["the leader", "a follower"])
@pytest.mark.parametrize("heals", [False, True], ids=["still hung", "healed"])
def test_a_lost_host_that_comes_back_adds_no_page(watch, lost, heals):
    job, watcher = watch(hosts=2, interval=2)
    own = job.ranks[2 * lost : 2 * lost + 2]
    watcher.lose(job.hosts[lost])
    own[0].trains = False
    watcher.until_paged()
    job.run_for(15)
    watcher.unscraped.clear()  # Prometheus gets through before the other agent does
    job.run_for(3)
    watcher.isolated.clear()
    own[0].trains = heals
    job.run_for(25)
    assert bool(watcher.firing) != heals
    own[0].trains = True
    watcher.until_resolved()
    job.run_for(5)
    assert watcher.pages == [unreachable(*(rank.rank for rank in own))]


def test_a_lost_host_pages_where_two_replicas_scrape_from_one_address(watch):
    job, watcher = watch(hosts=2, interval=15)
    job.run_for(3)
    job.loop.create_task(watcher._keep_scraping())
    job.run_for(30)
    watcher.lose(job.hosts[1])
    job.ranks[2].trains = False
    assert watcher.until_paged() <= 45
    assert watcher.pages == [unreachable(2, 3)]


def test_a_page_outlasts_its_leader_and_the_next_agent_closes_it(watch):
    job, watcher = watch(hosts=2)
    job.ranks[2].trains = False
    watcher.until_paged()
    watcher.lose(job.hosts[0])
    job.run_for(40)
    assert watcher.firing
    job.ranks[2].trains = True
    watcher.until_resolved(at_most=30)
    assert watcher.pages == [absent(2)]


def test_agents_that_lose_only_each_other_blame_no_rank(watch):
    job, watcher = watch(hosts=2)
    watcher.isolated.add(job.hosts[1])
    for rank in job.ranks[:2]:
        rank.next_op = "broadcast"  # so that all ranks wait
    watcher.until_paged()
    job.run_for(20)
    watcher.isolated.clear()
    job.run_for(20)
    assert watcher.pages == [[(STUCK, "", "")]]


def test_an_agent_that_starts_again_goes_on_with_its_page_and_closes_it(watch):
    job, watcher = watch()
    job.ranks[2].trains = False
    watcher.until_paged()
    job.hosts[0].stop_agent()
    job.hosts[0].start_agent()
    job.run_for(30)
    job.ranks[2].trains = True
    watcher.until_resolved(at_most=15)
    assert watcher.pages == [absent(2)]


def test_a_hang_pages_although_no_verdict_can_be_made(watch, monkeypatch, caplog):
    job, watcher = watch()
    monkeypatch.setattr(engine, "diagnose", lambda *_: 1 / 0)
    job.ranks[2].trains = False
    assert 20 <= watcher.until_paged() <= 35
    job.ranks[2].trains = True
    watcher.until_resolved(at_most=15)
    assert watcher.pages == [[(STUCK, "", "")]]
    caplog.clear()


def test_a_pause_holds_the_page_back_until_its_deadline_but_a_victims_does_not(watch):
    job, watcher = watch(hosts=2)
    job.ranks[0].declare_phase("waiting")
    job.ranks[2].declare_phase("save", timeout=50)
    job.ranks[2].trains = False
    assert 50 <= watcher.until_paged() <= 58
    job.run_for(10)
    assert watcher.firing == {*absent(2), (STUCK, "", ""), (UNHEALTHY, "2", "overdue")}
    assert watcher.pages == [absent(2)]


def test_a_death_stays_open_after_the_job_has_gone(watch):
    job, watcher = watch(hosts=2, stuck_after=300)
    job.ranks[3].raise_error("ValueError")
    job.run_for(0.1)
    for rank in job.ranks[:3]:
        rank.raise_error("RuntimeError", lost_peer=True)
    assert watcher.until_paged() <= 8
    job.seconds_until(lambda: not any(host.agent.jobs for host in job.hosts))
    assert watcher.pages == [[(CULPRIT, "3", "dead")]]
    assert watcher.firing == {(CULPRIT, "3", "dead"), (UNHEALTHY, "3", "dead")}


def test_hosts_that_restart_one_after_the_other_add_no_page_and_the_next_crash_does(watch):
    job, watcher = watch(hosts=2)

    def crash(culprit):
        job.ranks[culprit].raise_error("ValueError")
        job.run_for(0.1)
        for rank in job.ranks:
            if rank.is_alive:
                rank.raise_error("RuntimeError", lost_peer=True)
        job.run_for(12)

    crash(0)
    for host in job.hosts:
        job.restart(host)
        job.run_for(10)
    assert watcher.pages == [[(CULPRIT, "0", "dead")]]
    crash(3)
    assert (CULPRIT, "3", "dead") in watcher.pages[-1]


def test_a_crash_loop_under_new_agents_is_one_page_until_an_attempt_trains_on(watch, monkeypatch):
    monkeypatch.setattr(past_pages, "_RECOVERED_AFTER", 12)
    job, watcher = watch(interval=2)
    (host,) = job.hosts
    for _ in range(2):
        job.ranks[3].raise_error("ValueError")
        job.run_for(0.1)
        for rank in job.ranks[:3]:
            rank.raise_error("RuntimeError", lost_peer=True)
        host.launcher.is_alive = False
        job.seconds_until(lambda: not host.agent.jobs)
        host.stop_agent()
        job.restart(host)
        host.start_agent()
        job.run_for(8)
    for rank in job.ranks:
        rank.trains = False
    job.run_for(12)  # only progress counts
    assert watcher.firing == {(CULPRIT, "3", "dead"), (UNHEALTHY, "3", "dead")}
    for rank in job.ranks:
        rank.trains = True
    assert watcher.until_resolved() <= 10
    assert watcher.history == [frozenset(), {(CULPRIT, "3", "dead")}, frozenset()]


def test_a_frozen_rank_pages_although_nobody_waits_for_it(watch):
    job, watcher = watch()
    for rank in job.ranks:
        rank.trains = False
    job.ranks[1].freeze()
    try:
        assert 20 <= watcher.until_paged() <= 30
    finally:
        job.ranks[1].thaw()
    watcher.until_resolved(at_most=15)
    assert watcher.pages == [[(UNHEALTHY, "1", "frozen")]]


@pytest.mark.parametrize(("backend", "pages"), [("nccl", True), ("nccl2", False), ("gloo", False)])
def test_only_nccls_watchdog_times_out_a_receive_that_was_posted_early(backend, pages):
    early = GroupView(None, Activity(1, oldest=500, timeout=600, backend=backend), 300)
    assert symptoms.is_near_timeout(early, last_progress=0.1) is pages


def test_a_pause_pages_when_torchs_timeout_is_near(watch, monkeypatch):
    dump = Rank.dump
    monkeypatch.setattr(
        Rank, "dump", lambda *a, **k: dump(*a, **k).replace(b": 600000}", b": 50000}")
    )
    job, watcher = watch()
    job.ranks[2].declare_phase("save")
    job.ranks[2].trains = False
    assert 40 <= watcher.until_paged() <= 50
    assert watcher.pages == [[(NEAR_TIMEOUT, "", "")]]


def test_a_page_waits_until_prometheus_can_know_the_pod_that_it_names(watch, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes.invalid")
    job, watcher = watch(interval=2)
    began = job.loop.now - 9  # the fixtures have let it train
    job.ranks[1].raise_error("ValueError")
    job.run_for(0.1)
    for rank in (0, 2, 3):
        job.ranks[rank].raise_error("RuntimeError", lost_peer=True)
    watcher.until_paged()
    assert 29 <= job.loop.now - began <= 34
    metrics = job.hosts[0].metrics()
    (page,), (info,) = (
        metrics.select("torch_job_page", alert=CULPRIT),
        metrics.select("torch_job_info"),
    )
    assert page.labels["pod_key"] == info.labels["pod_key"] != ""


def test_a_pod_that_fails_young_stays_until_its_delayed_page_is_scraped(watch, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes.invalid")
    job, watcher = watch(interval=2)
    job.ranks[1].kill(signal.SIGKILL)
    job.run_for(0.1)
    for rank in (0, 2, 3):
        job.ranks[rank].raise_error("RuntimeError", lost_peer=True)
    job.hosts[0].launcher.is_alive = False
    job.seconds_until(lambda: not job.hosts[0].agent.jobs)
    assert len(watcher.pages) == 1


def test_a_hang_that_ends_in_a_failure_is_still_one_page(watch):
    job, watcher = watch(interval=1)
    job.ranks[2].trains = False
    watcher.until_paged()
    job.ranks[0].raise_error("RuntimeError: Timed out waiting 600000ms", lost_peer=True)
    job.run_for(0.1)
    for rank in job.ranks[1:]:
        rank.kill(signal.SIGTERM)
    job.seconds_until(lambda: not job.hosts[0].agent.jobs)
    assert watcher.history == [frozenset(), frozenset(absent(2))]


def test_a_stop_signal_closes_the_page_and_a_job_that_hangs_on_pages_again(watch):
    job, watcher = watch()
    job.ranks[2].trains = False
    watcher.until_paged()
    job.hosts[0].launcher.write("stop_requested", at=job.loop.now)
    assert watcher.until_resolved() <= 6
    assert 50 <= watcher.until_paged() <= 66


def test_cancelling_a_hung_job_closes_its_page_in_one_scrape_and_opens_no_other(watch):
    job, watcher = watch(hosts=2)
    job.ranks[2].trains = False
    watcher.until_paged()
    job.run_for(10)
    job.hosts[1].launcher.write("stop_requested", at=job.loop.now)
    for rank in job.ranks[2:]:
        rank.kill(signal.SIGTERM)
    assert watcher.until_resolved() <= 6
    job.run_for(25)  # the other host is slow to end
    assert watcher.pages == [absent(2)]
    assert not watcher.firing
