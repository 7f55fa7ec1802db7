"""The dashboards of many simulated jobs, one of them large, on a real Prometheus."""

import contextlib
import functools
import itertools
import os
import random
import time
from types import SimpleNamespace

import pytest

from rankwatch import catalogue
from rankwatch.mixin import summaries
from rankwatch.mixin.settings import Settings
from tests.harness import fake_targets
from tests.harness.fake_targets import FakeJob
from tests.harness.grafana import grafana, url
from tests.harness.monitoring import monitoring
from tests.harness.waiting import until

SIZE = int(os.environ.get("RANKWATCH_TEST_RANKS", "512"))
INTERVAL = f"{max(1, SIZE // 1250)}s"
CULPRIT = SIZE - 7
ML = {"cluster": "east", "namespace": "ml"}


def hung(job, culprit):
    return job.exposition(lambda rank: "idle" if rank == culprit else "stuck")


def small_jobs():
    paused = FakeJob("saving", 2, **ML).add(catalogue.PAUSED, 1, rank=0)
    for metric, value in [(catalogue.PHASE, 1), (catalogue.PHASE_REMAINING, 90)]:
        paused.add(metric, value, rank=0, phase="checkpoint", source="declared")
    straggling = FakeJob("1234567", 4, **ML).loses(100, straggler=20, startup=5)
    straggling.add(
        catalogue.STRAGGLER_REASON, 1, rank=3, host="node-0", activity="gc", site="a.py:3"
    )
    straggling.add(catalogue.UNEVEN_WORK, 0.05).add(catalogue.USUAL_STEP, 2)
    straggling.add(catalogue.STEP_SECONDS, 2.5, rank=0).add(catalogue.LEARNED_THRESHOLD, 30)
    return [
        FakeJob("llm", 2).exposition(scores=lambda rank: 0 if rank else None),
        hung(FakeJob("llm", 2, **ML).blames(1, "absent", "code"), 1),
        FakeJob("llm", 4, cluster="west", namespace="ml").exposition(),
        straggling.exposition(scores=lambda rank: 0.25 * (rank == 3)),
        hung(paused, 0),
        hung(
            FakeJob("pod", 2, cluster="east", namespace="k8s", node="gpu-9").blames(0, "absent"), 0
        ),
        FakeJob("new", 2, **ML).exposition(lambda rank: "initializing"),
        FakeJob("waiting", 2, **ML).exposition(lambda rank: "idle"),
        FakeJob("done", 2, **ML).exposition(lambda rank: "exited"),
        FakeJob("crashed", 2, **ML)
        .loses(300, hang=30, startup=10)
        .exposition(lambda rank: "failed"),
    ]


def history(watched, selector):
    return [series["values"] for series in watched.api("query", query=f"{selector}[1h]")["result"]]


def chosen_ranks(watched, state):
    """For each rank of the large job, when it was chosen in that state since the last gap.

    A scrape that takes longer than the interval fails, and that ends all series of its target.
    """
    starts, ends = [], []
    for scrapes in history(watched, "up"):
        good = [at for at, _ in itertools.takewhile(lambda s: s[1] == "1", reversed(scrapes))]
        if len(good) < 2:
            return []
        # Start at the second good scrape, by which time the first had been stored.
        starts.append(good[-2])
        ends.append(good[0])
    ranks = history(watched, f'{summaries.WORST}{{run="big", state="{state}"}}')
    found = ([at for at, _ in rank if max(starts) <= at <= min(ends)] for rank in ranks)
    return list(filter(None, found))


def complete_evaluation(watched, after):
    """Returns the time of a finished rule evaluation that saw the hang and every target.

    An evaluation is known to have finished once another has followed it.
    """
    times = [at for rank in chosen_ranks(watched, "idle") for at in rank if at > after]
    latest = watched.query(f'timestamp({summaries.WORST}{{run="big", state="idle"}})')
    return next((at for at in times for _, last in latest if last > at), None)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """In the large job other ranks and groups are the worst at each scrape, until it hangs.

    The dashboards all show one moment of that hang.
    """
    directory, chance = tmp_path_factory.mktemp("fleet"), random.Random(0)
    big, small = FakeJob("big", SIZE, **ML), "".join(small_jobs())
    gpus = fake_targets.dcgm([f"GPU-{rank}" for rank in range(SIZE)], GPU_TEMP=0)
    with contextlib.ExitStack() as cleanup:
        target = cleanup.enter_context(
            fake_targets.served(directory, small + FakeJob("gone", 2, **ML).exposition())
        )
        large = cleanup.enter_context(fake_targets.served(directory))
        dcgm = cleanup.enter_context(fake_targets.served(directory, gpus))
        watched = cleanup.enter_context(monitoring(target, large, dcgm, interval=INTERVAL))
        browser = cleanup.enter_context(grafana(watched))
        for turn in range(4):
            busy = set(chance.sample(range(SIZE), 30))
            large.text = big.exposition(
                lambda rank, busy=busy: "gil" if rank in busy else "running",
                lambda rank, turn=turn: (turn + chance.random()) / 100,
                lambda rank: chance.random(),
            )
            seen = f'run:torch_worker_straggler_score:max{{run="big"}} > {turn / 100}'
            until(lambda seen=seen: watched.query(seen))
        until(lambda: watched.query('run:torch_job_status:code{run="gone"} == 1'))
        large.text, target.text = hung(big.blames(CULPRIT, "absent"), CULPRIT), small
        # Only one evaluation reports the job as lost, so the query searches the last hour.
        lost = 'last_over_time(run:torch_job_status:code{run="gone"}[1h]) == 6'
        others, gone = (f'{catalogue.STUCK_AFTER}{{run="{run}"}}' for run in ("llm", "gone"))
        until(lambda: watched.query(f"{lost} and on () {others} unless on () {gone}"))
        changed = time.time()
        moment = until(lambda: complete_evaluation(watched, changed))
        yield SimpleNamespace(
            open=functools.partial(browser.open, at=moment), query=watched.query, api=watched.api
        )


def test_the_fleet_lists_every_job_with_the_most_urgent_first(world):
    fleet = world.open(url("fleet"))
    rows = fleet.rows("Jobs", "Status", "Job", "Cluster", "Namespace", "Ranks", "Stuck")
    assert sorted(rows[:3]) == [
        ("stuck", "big", "east", "ml", str(SIZE), str(SIZE - 1)),
        ("stuck", "llm", "east", "ml", "2", "1"),
        ("stuck", "pod", "east", "k8s", "2", "1"),
    ]
    assert [row[:2] for row in rows[3:9]] == [
        ("failed", "crashed"),
        ("lost", "gone"),
        ("paused", "saving"),
        ("idle", "waiting"),
        ("slow", "1234567"),
        ("starting", "new"),
    ]
    assert sorted(rows[9:]) == [
        ("fine", "llm", "", "", "2", ""),
        ("fine", "llm", "west", "ml", "4", ""),
        ("finished", "done", "east", "ml", "2", ""),
    ]
    slow = fleet.row("Jobs", Job="1234567")
    assert slow["Verdict"]["text"] == "the other ranks wait for rank 3 on node-0"
    assert slow["Lost to stragglers"]["text"] == "25%"
    counts = {title: fleet.text(title) for title, kind in fleet.types.items() if kind == "stat"}
    assert counts == dict.fromkeys(counts, "1") | {"Stuck": "3", "Fine": "2"}
    assert fleet.lines("Jobs by status")["stuck"] == "3"


def test_each_row_leads_to_its_own_job_whatever_others_share_its_name(world):
    columns = "Status", "Job", "Cluster", "Namespace", "Verdict"
    for row in world.open(url("fleet")).panel("Jobs"):
        job = world.open(row["Job"]["link"])
        assert job.rows("Verdict", *columns) == [tuple(row[name]["text"] for name in columns)]
        assert job.text("Ranks") == row["Ranks"]["text"]


def test_a_name_that_several_jobs_share_shows_them_apart(world):
    job = world.open(url("job", run="llm"))
    verdicts = job.rows("Verdict", "Status", "Cluster")
    assert sorted(verdicts) == [("fine", ""), ("fine", "west"), ("stuck", "east")]
    assert job.rows("Ranks to look at", "Rank", "State", "Cluster")[0] == ("1", "idle", "east")
    assert len(job.panel("Ranks to look at")) == 8
    narrowed = world.open(url("job", cluster="west"))
    assert (narrowed.choices("namespace"), narrowed.choices("run")) == (["ml"], ["llm"])


def test_only_evidence_counts_against_a_host_and_a_pod_counts_as_its_node(world):
    fleet = world.open(url("fleet"))
    blamed = sorted(fleet.rows("Hosts blamed", "Host", "Jobs"))
    assert blamed == [("gpu-9", "1"), (f"node-{CULPRIT // 8}", "1")]
    assert fleet.rows("Hosts of stragglers", "Host", "Jobs") == [("node-0", "1")]
    origins = dict(fleet.rows("Failures by origin", "Origin", "Failures"))
    assert (origins["code"], origins["machine"]) == ("1", "2")
    blame = fleet.row("Latest blames", Cause="straggler")
    assert (blame["Rank"]["text"], blame["Job"]["text"]) == ("3", "1234567")
    then = world.open(blame["Last named"]["link"])
    assert then.lines("Time lost to stragglers") == {"rank 3": "25%"}


def test_lost_time_is_shown_by_cause_and_by_job(world):
    fleet = world.open(url("fleet"))
    assert fleet.rows("GPU-hours lost by cause", "Cause", "GPU-hours", "Share") == [
        ("hang", "30", "7.50%"),
        ("straggler", "20", "5%"),
        ("startup", "15", "3.75%"),
    ]
    assert fleet.rows("GPU-hours lost by job", "Job", "GPU-hours", "Goodput", "Main cause") == [
        ("crashed", "40", "86.7%", "hang"),
        ("1234567", "25", "75%", "straggler"),
    ]
    job = world.open(fleet.row("GPU-hours lost by job", Job="1234567")["Job"]["link"])
    assert job.text("Goodput") == "75%"
    went = job.rows("Where the time went", "Cause", "GPU-hours", "Share")
    assert went == [("straggler", "20", "20%"), ("startup", "5", "5%")]
    assert world.open(url("job", run="new")).text("Goodput") is None


def test_a_straggler_has_its_reason_and_a_rank_without_a_score_gives_no_zero(world):
    job, rank = (world.open(url(name, run="1234567", rank=3)) for name in ("job", "rank"))
    named = job.rows("Stragglers", "Rank", "Costs the job", "Activity", "Line", "Host")
    assert named == [("3", "25%", "gc", "a.py:3", "node-0")]
    assert rank.rows("Behind the score", "Activity", "Line") == [("gc", "a.py:3")]
    assert job.lines("Time lost to uneven work") == {"uneven work": "5%"}
    assert job.lines("Step time", "value") == {"step": 2.5, "usual": 2}
    assert job.lines("Oldest operation in flight", "value")["learned threshold"] == 30
    for board in (job, rank):
        shares = board.lines("Time by activity", "value")
        assert shares == pytest.approx(dict.fromkeys(shares, 0) | {"input": 0.5, "other": 0.5})
    job, rank = (world.open(url(name, run="llm", rank=0, cluster="")) for name in ("job", "rank"))
    assert job.text("Lost to stragglers") is rank.text("Straggler score") is None
    assert job.rows("Ranks without a score", "Ranks", "Why") == [("1", "it makes no steps")]
    assert rank.rows("Behind the score", "No score") == [("it makes no steps",)]


def test_a_large_job_shows_a_few_ranks_and_the_culprit_is_among_them(world):
    job = world.open(url("job", run="big"))
    states = job.lines("Rank states")
    assert (len(states), states[f"rank {CULPRIT}"]) == (20, "idle")
    ranks = job.rows("Ranks to look at", "Rank", "State")
    assert ranks[0] == (str(CULPRIT), "idle")
    assert [state for _, state in ranks[1:]] == ["stuck"] * 19
    assert job.text("Stuck ranks") == job.lines("Ranks by state")["stuck"] == str(SIZE - 1)
    assert job.lines("Operations in flight")["default_pg (0)"] == str(SIZE - 1)
    max_rows = {
        "Who is waiting": 20,
        "Oldest operation in flight": 10 + 1,
        "Operations in flight": 10,
        "Operations completed": 10,
        "Time spent waiting": 10,
        "Time lost to stragglers": 5,
    }
    assert {title: len(job.panel(title)) for title in max_rows} == max_rows
    # If the panels were not pinned to one moment, they would have had more ranks to choose from.
    for record, count in [
        ("rank_state:torch_worker_concern", 40),
        ("rank:torch_worker_straggler_score", 10),
    ]:
        assert len(world.query(f'last_over_time({record}:topk{{run="big"}}[1h])')) > count


def test_the_choice_of_ranks_holds_still_during_a_hang(world):
    def after_four_evaluations():
        chosen = chosen_ranks(world, "stuck")
        return any(len(times) >= 4 for times in chosen) and chosen

    assert len(until(after_four_evaluations)) == 19


def test_what_is_recorded_for_the_graphs_grows_with_groups_and_not_with_ranks(world):
    for name in summaries.RECORDS:
        max_series = SIZE // 8 + 1 if name.startswith("group:") else summaries.MAX_RANKS
        assert len(world.query(f'{name}{{run="big"}}')) <= max_series, name


def test_a_rank_has_its_own_gpu_and_phases(world):
    rank = world.open(url("rank", run="big", rank=CULPRIT))
    assert rank.lines("GPU temperature", "value") == {f"GPU {CULPRIT}": CULPRIT}
    saving = world.open(url("rank", run="saving", rank=0))
    phases = saving.rows("Phases", "Phase", "Source", "Time left")
    assert phases == [("checkpoint", "declared", "1.50 mins")]


def test_settings_narrow_the_queries_and_lead_links_through_a_proxy(world):
    settings = Settings(selector='cluster="west"', agent_base="https://proxy.example/{instance}/")
    rank = world.open(url("rank", rank=3), settings)
    assert (rank.choices("cluster"), rank.choices("run")) == (["west"], ["llm"])
    (row,) = rank.panel("This rank")
    agent = row["Agent"]["text"]
    assert row["Trace"]["link"] == f"https://proxy.example/{agent}/trace?run=llm&rank=3"
    assert world.open(url("fleet"), Settings(labels={"team": "other"})).panel("Jobs") == []
