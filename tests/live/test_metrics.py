"""One real Gloo job, blocked and released in many ways."""

import os
import re
import signal
import subprocess
import time

import pytest

from tests.harness import needs
from tests.harness.site import ROOT, together
from tests.harness.waiting import becomes, until

ALL_REDUCE = "dist.all_reduce(torch.ones(4))"
RING = 50


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture(scope="module")
def ranks(site):
    needs.torch_at_least(2, 8)
    env = {"TORCH_FR_BUFFER_SIZE": str(RING)}
    found = site.joined_puppets(3, "--run=llm", "--stuck-after=4s", env=env)
    together(found, "pair = dist.new_group([0, 1], group_desc='tp', timeout=timedelta(minutes=7))")
    together(found, ALL_REDUCE)
    return found


def blocked_in(site, rank, counts):
    """Wait for the rank to be stuck, and check what it then has in flight."""
    until(lambda: site.states()[rank] == "stuck")
    becomes(lambda: site.metrics().in_flight(rank), counts)


def test_a_scrape_has_the_series_that_users_depend_on(site, ranks):
    if needs.torch_release() != (2, 13):
        pytest.skip("the golden page is torch 2.13's")
    together(ranks[:2], "dist.all_reduce(torch.ones(4), group=pair)")
    ranks[0].do("with torch.monitor._WaitCounter('mine').guard(): pass")

    def shape():
        # The last series can take longer than the threshold to appear, so keep the job moving.
        if site.states()[0] == "idle":
            together(ranks[:2], "dist.all_reduce(torch.ones(4), group=pair)")
        metrics = site.get("/metrics?rank=0").text
        metrics = re.sub(r'(host|torch_version|version)="[^"]*"', r'\1="*"', metrics)
        lines = [x if x.startswith("#") else x.rpartition(" ")[0] for x in metrics.splitlines()]
        # These depend on the machine, or on how long the job has trained.
        others = re.compile(
            r"(# \w+ )?(process|torch_job|rankwatch_learned)_|"
            r"(# \w+ )?torch_worker_(straggler|unscored|steps?)_|"
            r'.*counter="(?!mine")'
        )
        return "".join(f"{line}\n" for line in lines if not others.match(line))

    golden = ROOT / "tests/data/metrics.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        late = 'counter="mine"', "_ops_total", "collective_wait_seconds", 'activity="', '"running"}'
        until(lambda: all(part in shape() for part in late))
        golden.write_text(shape())
    becomes(shape, golden.read_text())


def test_promtool_accepts_a_scrape(site, ranks):
    command = [needs.program("promtool"), "check", "metrics"]
    subprocess.run(command, input=site.get("/metrics").body, check=True)


def test_openmetrics_is_served_to_those_who_ask(site, ranks):
    reply = site.get("/metrics", {"Accept": "application/openmetrics-text; version=1.0.0"})
    assert reply.headers["Content-Type"].startswith("application/openmetrics-text")
    assert reply.text.endswith("# EOF\n")


def test_groups_are_described_on_their_members_only(site, ranks):
    info = "torch_process_group_info"
    becomes(
        lambda: site.metrics().by("rank", info, desc="tp", size=2, backend="gloo"), {0: 1, 1: 1}
    )
    metrics = site.metrics()
    assert metrics.by("group", "torch_collective_timeout_seconds", rank=0) == {"0": 1800, "1": 420}
    assert metrics.value("rankwatch_stuck_after_seconds", run="llm") == 4


def test_a_hang_shows_who_waits_and_who_does_not(site, ranks):
    for rank in ranks[:2]:
        rank.begin(ALL_REDUCE)
    becomes(site.states, {0: "stuck", 1: "stuck", 2: "idle"})
    metrics = site.metrics()
    assert metrics.by("rank", "torch_collectives_in_flight", group="0") == {0: 1, 1: 1, 2: 0}
    ages = metrics.by("rank", "torch_collective_oldest_in_flight_seconds", group="0")
    assert min(ages[0], ages[1]) > 4
    assert ages[2] == 0
    becomes(lambda: site.metrics().by("rank", "torch_worker_healthy"), {0: 1, 1: 1, 2: 1})
    becomes(lambda: site.get("/health").status, 200)
    progress = metrics.by("rank", "torch_worker_last_progress_seconds")
    sums = {
        "collectives_in_flight": 2,
        "collective_oldest_seconds": max(ages.values()),
        "collective_stalled_seconds": max(min(ages[rank], progress[rank]) for rank in ages),
        "collective_time_left_seconds": 1800 - max(ages.values()),
    }
    for name, value in sums.items():
        assert metrics.by("group", f"torch_host_{name}") == {"0": pytest.approx(value)}

    done = metrics.value("torch_collectives_completed_total", rank=0, group="0")
    ranks[2].do(ALL_REDUCE)
    for rank in ranks[:2]:
        rank.finish()
    completed = "torch_collectives_completed_total"
    becomes(lambda: site.metrics().value(completed, rank=0, group="0"), done + 1)
    becomes(lambda: site.metrics().in_flight(0), {})
    becomes(lambda: site.metrics().select("torch_host_collective_oldest_seconds"), [])


def test_counts_are_exact_after_send_and_recv(site, ranks):
    ranks[0].begin("for _ in range(5): dist.send(torch.ones(4), 1)")
    ranks[1].do("for _ in range(5): dist.recv(torch.ones(4), 0)")
    ranks[0].finish()
    ranks[0].do("works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(3)]")
    blocked_in(site, 0, {"0": 3})
    assert site.metrics().in_flight(1) == {}
    together(ranks[1:], f"for _ in range(3): {ALL_REDUCE}")
    becomes(lambda: site.metrics().in_flight(0), {})


def test_counts_are_exact_after_the_ring_wraps(site, ranks):
    together(ranks, f"for _ in range({3 * RING + 7}): {ALL_REDUCE}")
    deep = RING + 20
    ranks[0].do(f"works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range({deep})]")
    blocked_in(site, 0, {"0": deep})
    together(ranks[1:], f"for _ in range({deep}): {ALL_REDUCE}")
    becomes(lambda: site.metrics().in_flight(0), {})


def test_a_rank_that_makes_progress_is_not_stuck_however_old_its_operation(site, ranks):
    # An earlier hang's native stacks can pause a rank for longer than this job's threshold.
    until(lambda: together(ranks, ALL_REDUCE) and site.saved() == site.saved(complete=False))
    ranks[0].do("work = dist.all_reduce(torch.ones(4), group=pair, async_op=True)")
    oldest = "torch_collective_oldest_in_flight_seconds"
    seen = set()
    moved_at = moving_since = time.monotonic()

    def keep_going():
        nonlocal moved_at, moving_since
        began = time.monotonic()
        together(ranks, ALL_REDUCE)
        metrics = site.metrics()
        if time.monotonic() - moved_at > 2:  # a starved job has really made no progress
            moving_since = time.monotonic()
        moved_at = began
        age = metrics.value(oldest, rank=0, group="1") or 0
        is_conclusive = min(age, time.monotonic() - moving_since) > 4
        if is_conclusive:
            seen.add(metrics.states()[0])
            progress = metrics.value("torch_worker_last_progress_seconds", rank=0)
            assert metrics.value("torch_host_collective_stalled_seconds", group="1") == progress
        return is_conclusive and age > 7

    until(keep_going)
    assert seen == {"running"}
    ranks[1].do("dist.all_reduce(torch.ones(4), group=pair)")


def test_wait_counters_show_a_wait_in_progress(site, ranks):
    needs.torch_at_least(2, 10)
    ranks[1].do("guard = torch.monitor._WaitCounter('loader').guard(); guard.__enter__()")
    becomes(lambda: site.metrics().by("rank", "torch_wait_active", counter="loader"), {1: 1})
    counters = until(lambda: site.get("/wait-counters").json()["ranks"].get("1"))
    assert counters["loader"]["active_count"] == 1
    ranks[1].do("guard.__exit__(None, None, None)")
    becomes(lambda: site.metrics().value("torch_wait_active", counter="loader"), 0)
    metrics = site.metrics()
    assert metrics.value("torch_wait_calls_total", counter="loader") == 1
    seconds = metrics.value("torch_wait_seconds_total", counter="loader")
    assert 0 < seconds == metrics.value("torch_wait_max_seconds", counter="loader") < 100


def test_what_this_torch_lacks_is_missing_and_not_zero(site, ranks):
    release = needs.torch_release()
    has = {
        "collectives": True,
        "wait_counters": release >= (2, 10),
        "backend_health": release >= (2, 15),
    }

    def supported():
        found = site.metrics().by("collector", "rankwatch_collector_supported", rank=0)
        return {name: found[name] for name in found.keys() - {"straggler"}}  # any torch has it

    becomes(supported, has)
    working = {name: 1 for name in has if has[name]}
    becomes(lambda: site.metrics().by("collector", "rankwatch_collector_success", rank=0), working)
    assert bool(site.metrics().select("torch_wait_active")) == has["wait_counters"]


def test_a_held_gil_is_its_own_state_and_the_scrape_stays_complete(site, ranks):
    # Before torch 2.10, the last status that Python could send is all there is.
    until(lambda: not any(site.metrics().in_flight(rank) for rank in range(3)))
    ranks[2].begin("hold_gil()")
    until(lambda: site.states()[2] == "gil")
    becomes(lambda: site.metrics().by("rank", "torch_worker_healthy"), {0: 1, 1: 1, 2: 0})
    metrics = site.metrics()
    assert metrics.by("rank", "torch_collectives_in_flight", group="0") == {0: 0, 1: 0, 2: 0}
    assert site.get("/health").status == 503
    becomes(lambda: site.get("/health?rank=0").status, 200)
    ranks[2].release_gil()
    becomes(lambda: site.get("/health").status, 200)


def test_a_stopped_rank_is_frozen_and_its_time_counts_without_scrapes(site, ranks):
    ranks[2].signal(signal.SIGSTOP)
    try:
        until(lambda: site.states()[2] == "frozen")
        together(ranks[:2], "dist.all_reduce(torch.ones(4), group=pair)")
        ranks[0].begin(ALL_REDUCE)
        until(lambda: site.states()[0] == "stuck")
        metrics = site.metrics()
        assert metrics.value("torch_worker_unhealthy_seconds", rank=2, reason="frozen") > 4
        assert metrics.states().keys() == {0, 1, 2}
    finally:
        ranks[2].signal(signal.SIGCONT)
    together(ranks[1:], ALL_REDUCE)
    ranks[0].finish()
    becomes(lambda: site.get("/health").status, 200)


def test_a_destroyed_group_goes_away_and_counts_are_exact_after_reinitialisation(site, ranks):
    together(ranks[:2], "dist.destroy_process_group(pair)")
    becomes(lambda: site.metrics().select("torch_process_group_info", desc="tp"), [])
    together(
        ranks,
        f"""
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        url = "file://{site.directory}/again"
        dist.init_process_group("gloo", init_method=url, rank=rank, world_size=3)
        {ALL_REDUCE}
        """,
    )
    ranks[1].do("works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(2)]")
    blocked_in(site, 1, {"0": 2})
    completed = "torch_collectives_completed_total"
    becomes(lambda: site.metrics().by("rank", completed), {0: 1, 1: 1, 2: 1})
    assert site.metrics().in_flight(0) == {}


def test_nothing_was_logged(site, ranks):
    assert all(
        "saved an incident" in line for line in site.job.output.splitlines() if "rankwatch" in line
    )
    assert "warning" not in site.agent_log()
    assert "error" not in site.agent_log()
