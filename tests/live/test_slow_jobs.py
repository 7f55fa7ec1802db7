"""Stragglers, throughput, profiles and timelines of real jobs."""

import concurrent.futures
import json
import re
import subprocess

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs
from tests.harness.incidents import diagnose
from tests.harness.monitoring import monitoring
from tests.harness.site import PUPPET, RANKWATCH, together, torchrun
from tests.harness.waiting import becomes, until

# Rank 3 is as late as rank 2 at the second collective, because it waits for it in the first.
STRAGGLE = """
import rankwatch
rank = dist.get_rank()
tp = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
dp = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]

def decode_images():
    time.sleep(0.1)

while True:
    time.sleep(0.1)
    if rank == 2:
        decode_images()
    dist.all_reduce(torch.ones(4), group=tp)
    dist.all_reduce(torch.ones(4), group=dp)
    rankwatch.step()
"""
IS_PROFILED = """
run = sys.modules["rankwatch.probe.profiling"]._current
result = bool(run and not run.done.is_set())
"""
IN_THE_BACKGROUND = """
import threading

def multiply():
    while True:
        torch.ones(8, 8) @ torch.ones(8, 8)
        time.sleep(0.01)

threading.Thread(target=multiply, daemon=True).start()
"""


@pytest.mark.slow
def test_a_straggler_on_another_host_is_named_priced_and_explained(site, other_site):
    needs.torch_at_least(2, 8)
    hosts, port = [site, other_site], free_port()
    with monitoring(*hosts) as watched:
        for index, host in enumerate(hosts):
            host.run(
                [*torchrun(2, "--nnodes=2", f"--node-rank={index}", port=port), PUPPET], "--run=llm"
            )
        for rank in site.ranks(2) + other_site.ranks(2):
            rank.begin(STRAGGLE)
        (alert,) = until(lambda: watched.notifications, 150)[0]["alerts"]
        alert_labels = [alert["labels"][name] for name in ("alertname", "rank", "severity")]
        assert alert_labels == ["TorchStraggler", "2", "warning"]
        assert "rank-hours per hour" in alert["annotations"]["description"]
        assert "decode_images (train.py:" in alert["annotations"]["description"]

        def by_rank(expr, ranks=4):
            """A scrape that times out takes its host's series away until the next."""
            found = until(lambda: len(series := watched.query(expr)) == ranks and series)
            return {int(labels["rank"]): value for labels, value in found}

        scores = by_rank("torch_worker_straggler_score")
        assert 0.25 < scores[2] < 0.6
        assert max(scores[0], scores[1], scores[3]) < 0.2
        waits = by_rank('rate(torch_worker_time_seconds_total{activity="wait"}[30s])')
        assert waits[3] > 0.3 > waits[2]
        assert all(
            0.2 <= seconds < 0.4 for seconds in by_rank("torch_worker_step_seconds").values()
        )
        assert 2.5 < by_rank("torch_worker_steps_per_second")[0] <= 5

    def explained():
        found = diagnose(site.url)
        return any(slow["hot_spots"] for slow in found["stragglers"]) and found

    verdict = until(explained)
    (slow,) = verdict["stragglers"]
    assert (verdict["status"], slow["rank"]) == ("healthy", 2)
    assert slow["rank_hours_per_hour"] == pytest.approx(4 * slow["score"], abs=0.01)
    assert (slow["hot_spots"][0]["function"], slow["hot_spots"][0]["peers_share"]) == (
        "decode_images",
        0,
    )
    until(lambda: "nothing is stuck, but rank 2" in site.get("/", {"Host": "elsewhere"}).text)
    until(lambda: "./profile?run=llm&amp;seconds=3&amp;rank=0-3" in site.get("/").text)


@pytest.fixture(scope="module")
def job(shared_site):
    needs.torch_at_least(2, 9)
    ranks = shared_site.puppets(2, "--entry-reads=on", env={"TORCH_FR_BUFFER_SIZE": "100"})
    together(ranks, IN_THE_BACKGROUND)
    return shared_site, ranks


def test_figures_by_op_are_exact_or_say_how_much_was_missed(job):
    site, ranks = job

    def figures():
        metrics = site.metrics()
        names = ("torch_collective_ops_total", "torch_collective_bytes_total")
        missed = metrics.value("torch_collective_ops_missed_total", rank=0)
        return *(metrics.by("op", name, rank=0) for name in names), missed

    together(ranks, "for _ in range(7): dist.all_reduce(torch.ones(10, dtype=torch.float64))")
    together(ranks, "dist.broadcast(torch.ones(3, 2, dtype=torch.float16), 0)")
    becomes(figures, ({"all_reduce": 7, "broadcast": 1}, {"all_reduce": 560, "broadcast": 12}, 0))
    together(ranks, "for _ in range(1000): dist.barrier()")
    becomes(lambda: (found := figures())[0].get("barrier", 0) + found[2], 1000)
    assert figures()[2] > 0


def test_figures_by_op_are_absent_when_entry_reads_are_off(site):
    needs.torch_at_least(2, 8)
    ranks = site.puppets(2, "--entry-reads=off")
    together(ranks, "dist.barrier()")
    assert site.get("/trace").status == 200
    until(lambda: site.metrics().select("torch_collective_wait_seconds_total"))
    assert "torch_collective_ops" not in site.metrics().text


def processes(timeline):
    named = (event for event in timeline["traceEvents"] if event.get("name") == "process_name")
    return {event["pid"]: event["args"]["name"] for event in named}


def profile(site, query):
    """Request a profile until it is not refused for a passing reason.

    A starved rank is refused as if it held its GIL, and the agent throttles requests after slow
    profiles.
    """
    try_again = re.compile("holds its GIL|neither Python nor|read too often")
    return until(
        lambda: not try_again.search((reply := site.get(f"/profile?{query}")).text) and reply
    )


def test_a_profile_covers_all_threads_of_the_chosen_ranks_on_one_timeline(job):
    site, _ = job
    timeline = profile(site, "seconds=1").json()
    names = processes(timeline)
    products = [event for event in timeline["traceEvents"] if event.get("name") == "aten::mm"]
    assert {names[event["pid"]] for event in products} == {"rank 0 CPU", "rank 1 CPU"}
    times = [event["ts"] for event in products]
    assert max(times) - min(times) < 10e6
    assert set(processes(profile(site, "seconds=0.3&rank=1").json()).values()) == {"rank 1 CPU"}
    assert list(site.runtime.glob("*/*/profile.json")) == []


@pytest.mark.parametrize("query", ["seconds=31", "seconds=0", "seconds=nan", "rank=0-8"])
def test_a_profile_has_limits(job, query):
    reply = job[0].get(f"/profile?{query}")
    assert reply.status == 400
    assert "seconds must be from 0.01 to 30" in reply.text or "at most 8 ranks" in reply.text


def test_the_users_own_profiler_wins(job):
    site, ranks = job
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ours = pool.submit(profile, site, "seconds=30&rank=0")
        until(lambda: ranks[0].do(IS_PROFILED), 25)
        assert site.get("/profile?seconds=1&rank=1").status == 429
        ranks[0].do("theirs = torch.profiler.profile(); theirs.start(); torch.ones(3).cumsum(0)")
        assert ours.result().status == 409
        assert "cancelled: the script started its own profiler" in ours.result().text
    assert "the script's own profiler is active" in profile(site, "rank=0").text
    partial = profile(site, "seconds=0.2")
    assert (partial.headers["X-Rankwatch-No-Data"], list(partial.json()["otherData"])) == (
        "0",
        ["rank 0"],
    )
    assert "aten::cumsum" in ranks[0].do(
        "theirs.stop(); result = [e.name for e in theirs.events()]"
    )
    assert profile(site, "seconds=0.2&rank=0").status == 200


def test_a_profile_is_refused_under_a_held_gil(job):
    site, ranks = job
    ranks[1].begin("hold_gil()")
    until(lambda: site.states()[1] == "gil")
    refused = until(
        lambda: "holds its GIL" in (reply := site.get("/profile?rank=1")).text and reply
    )
    assert refused.status == 409
    ranks[1].release_gil()


def test_profile_after_profile_of_busy_threads_does_not_crash_the_worker(site):
    needs.torch_at_least(2, 9)
    (rank,) = site.puppets(1)
    rank.do(IN_THE_BACKGROUND.replace("time.sleep(0.01)", "time.sleep(0)"))
    for _ in range(20):
        assert profile(site, "seconds=0.01").status in (200, 409)
    assert rank.do("result = 'alive'") == "alive"


def test_older_torch_gets_no_second_profile_while_a_scope_of_the_first_is_open(site):
    needs.torch_at_least(2, 9)
    (rank,) = site.puppets(1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(profile, site, "seconds=5")
        until(lambda: rank.do(IS_PROFILED))
        rank.do("scopes = []")
        while not first.done():
            rank.do("scopes += [torch.profiler.record_function('a').__enter__()]; time.sleep(0.1)")
    assert first.result().status == 200
    second = profile(site, "seconds=0.1")
    assert ("would crash a new one" in second.text) == (needs.torch_release() < (2, 14))


@pytest.mark.slow
def test_a_pipelines_slow_stage_is_named_though_older_gloo_records_no_sends(site):
    ranks = site.puppets(2)
    together(ranks, "pipeline = dist.new_group()")
    send = "time.sleep(0.1); dist.send(torch.ones(1), 1, pipeline)"
    ranks[0].begin(f"while True: {send}; dist.barrier()")
    ranks[1].begin("while True:\n dist.recv(torch.ones(1), 0, pipeline)\n dist.barrier()")
    (slow,) = until(lambda: diagnose(site.url)["stragglers"], 150)
    assert slow["rank"] == 0


def test_a_worker_that_ends_during_a_profile_ends_as_it_would_have(site):
    needs.torch_at_least(2, 9)
    (rank,) = site.puppets(1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ours = pool.submit(profile, site, "seconds=30")
        until(lambda: rank.do(IS_PROFILED), 25)
        rank.close()
        assert site.job.wait() == 0
        ours.exception()


def test_the_recorded_collectives_on_one_timeline(job, tmp_path):
    site, ranks = job
    ranks[0].do("work = dist.all_reduce(torch.ones(4), async_op=True)")

    def pending():
        subprocess.run([*RANKWATCH, "timeline", site.url, "--out", tmp_path / "t.json"], check=True)
        timeline = json.loads((tmp_path / "t.json").read_text())
        found = [e for e in timeline["traceEvents"] if e["name"] == "all_reduce (pending)"]
        return [(processes(timeline)[e["pid"]], e["args"]["shapes"]) for e in found]

    becomes(pending, [("rank 0", "Float[[4]]")])
    ranks[1].do("dist.all_reduce(torch.ones(4))")
