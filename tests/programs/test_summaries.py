"""The dashboards' recording rules over simulated hours, under promtool of Prometheus 2 and 3."""

import pytest

from rankwatch import catalogue
from rankwatch.mixin import dashboards, rules
from rankwatch.mixin.event_scenarios import leave_note
from rankwatch.mixin.files import to_yaml
from rankwatch.mixin.promtool import Scenario, ScrapedJob
from rankwatch.mixin.records import RANKS
from rankwatch.mixin.summaries import BLAME, LOST_SHARE, STATUS, SUMMARY, WORST, Status
from tests.harness.promtool import check_with


@pytest.fixture(params=["promtool", "promtool3"])
def play(request, tmp_path):
    """Rules run once a minute. A check is a time, a query, and its values by their labels."""

    def run(scenario, *checks):
        expr_tests = [
            {
                "expr": expr,
                "eval_time": f"{at}s",
                "exp_samples": [{"labels": f"{{{k}}}", "value": v} for k, v in expected.items()],
            }
            for at, expr, expected in checks
        ]
        test = {**scenario.as_test(), "promql_expr_test": expr_tests}
        document = {"rule_files": ["rules.yml"], "evaluation_interval": "1m", "tests": [test]}
        (tmp_path / "rules.yml").write_text(to_yaml(rules.rule_file()))
        (tmp_path / "tests.yml").write_text(to_yaml(document))
        check_with(request.param, "test", "rules", tmp_path / "tests.yml")

    return run


def job_of(scenario, stop, **labels):
    job = ScrapedJob(scenario, stop=stop, **labels)
    for rank in "01":
        job.put(catalogue.WORKER_INFO, 1, rank=rank, host="a")
        job.put(catalogue.WORKER_STATE, 0, rank=rank, state="exited")
    return job


def fleet_query(title, index=0):
    (panel,) = (panel for panel in dashboards.every()[0]["panels"] if panel["title"] == title)
    expr = panel["targets"][index]["expr"]
    return expr.replace("$cluster", ".*").replace("$namespace", ".*").replace("$__range", "2h")


def test_an_ending_between_two_evaluations_is_kept_long_after_the_job(play):
    scenario = Scenario("endings", 10)
    clean, crashed = (job_of(scenario, 150, run=run) for run in ("clean", "crashed"))
    job_of(scenario, 150, run="vanished")
    clean.becomes("0", "exited", 140)
    clean.becomes("1", "exited", 140)
    crashed.becomes("0", "failed", 130, reason="dead")
    crashed.put(catalogue.VERDICT, 1, 130, status="failed", summary="rank 0 is dead")
    # Its other host ends cleanly and later, and so is still in view when the failure no longer is.
    late = {"run": "crashed", "instance": "other:29310", "rank": "2", "state": "exited"}
    scenario.put(catalogue.WORKER_STATE, late, 1, 130, 300)
    endings = {"clean": Status.FINISHED, "crashed": Status.FAILED, "vanished": Status.LOST}
    shown = f"sum by (run) ({fleet_query('Jobs')})"
    lost = "the job's agents stopped answering while its ranks were running"
    sentences = {
        'run="clean", summary="every rank has ended cleanly"': 1,
        'run="crashed", summary="rank 0 is dead"': 1,
        f'run="vanished", summary="{lost}"': 1,
    }
    play(
        scenario,
        (120, shown, {f'run="{run}"': int(Status.FINE) for run in endings}),
        *((at, shown, {f'run="{r}"': int(s) for r, s in endings.items()}) for at in (180, 1200)),
        (1200, f"group by (run, summary) ({fleet_query('Jobs', 4)})", sentences),
        (600, f"{STATUS} or {SUMMARY} or {WORST}", {}),
    )


def test_the_status_says_what_the_scheduler_did(play):
    scenario = Scenario("scheduler", 10)
    runs = ["seen", "noted", "requeued", "frozen", "resumed", "served", "ended"]
    stops = {"requeued": 270, "resumed": 1200, "served": 1200}
    job = {run: job_of(scenario, stops.get(run, 150), run=run) for run in runs}
    for run in ("seen", "requeued"):
        job[run].put(catalogue.EVENT, 1, 140, 150, event="cancelled")
        job[run].put(catalogue.RUN_STOPPING, 0)
        job[run].put(catalogue.RUN_STOPPING, 1, 140, 150)
    for run in ("noted", "frozen"):  # Prometheus finds a note only after the agent has gone
        event = "cancelled" if run == "noted" else "suspended"
        leave_note(scenario, job[run], event, 200, 900)
    leave_note(scenario, job["resumed"], "suspended", 100, 900)  # by a host that did not come back
    leave_note(scenario, job["seen"], "suspended", 100, 300)  # its removal is noticed late
    job["served"].put(catalogue.EVENT, 1, 120, event="suspended")
    job["ended"].put(catalogue.PAUSED, 1, 60, 140, rank="0")
    for rank in "01":
        job["served"].becomes(rank, "frozen", 120)
        for run in ("seen", "ended"):
            job[run].becomes(rank, "exited", 140)
    after = dict.fromkeys(["seen", "noted"], Status.CANCELLED)
    after |= dict.fromkeys(["frozen", "served"], Status.SUSPENDED)
    after |= {"requeued": Status.LOST, "resumed": Status.FINE, "ended": Status.FINISHED}
    shown = f"sum by (run) ({fleet_query('Jobs')})"
    play(
        scenario,
        *((at, shown, {f'run="{r}"': int(s) for r, s in after.items()}) for at in (300, 1140)),
        (1140, f"max_over_time({STATUS}{{run='ended'}}[1h])", {'run="ended"': int(Status.FINE)}),
    )


def test_the_status_says_which_pod_was_evicted_unless_the_job_runs_again(play):
    scenario = Scenario("evictions", 10)
    for run, stop in [("over", 150), ("restarted", 1200)]:
        job = job_of(scenario, stop, run=run)
        job.put(catalogue.JOB_INFO, 1, 0, 140, instance="b:29310", pod="llm-1-x", pod_key="k")
        job.put(catalogue.EVICTED, 1, 140, 150, pod="llm-0-y", pod_key="k")
        job.put(catalogue.EVENT, 1, 140, 150, event="cancelled")
        job.put(catalogue.RUN_STOPPING, 1, 140, 150)
    shown = f"sum by (run) ({fleet_query('Jobs')})"
    statuses = {'run="over"': int(Status.EVICTED), 'run="restarted"': int(Status.FINE)}
    sentences = {'summary="the pod llm-1-x was evicted or deleted"': 1}
    sentences['summary="the job is making progress"'] = 1
    play(
        scenario,
        *((at, shown, statuses) for at in (180, 1140)),
        (1140, f"group by (summary) ({fleet_query('Jobs', 4)})", sentences),
    )


def test_a_job_that_has_slowed_or_stalled_is_not_called_fine(play):
    scenario = Scenario("slow", 60)
    job_of(scenario, 120, run="slowed").put(catalogue.SLOWDOWN, 0.2, activity="input")
    job_of(scenario, 120, run="stalled").put(catalogue.NO_PROGRESS, 40, summary="it is rank 1")
    slower = "steps take longer than is usual for this job; the activity that grew most is input"
    said = {f'run="slowed", summary="{slower}"': 1, 'run="stalled", summary="it is rank 1"': 1}
    statuses = {'run="slowed"': int(Status.SLOW), 'run="stalled"': int(Status.IDLE)}
    play(
        scenario,
        (60, f"sum by (run) ({STATUS})", statuses),
        (60, f"group by (run, summary) ({SUMMARY})", said),
    )


def test_lost_time_is_counted_once_across_leaders_and_anew_after_its_file_is_lost(play):
    scenario = Scenario("lost", 60)
    # The second leader starts from a slightly older copy, while the first is still scraped.
    for instance, since, start, stop, counted, hang in [
        ("a", "first", 0, 120, 2, 1),
        ("a", "first", 120, 300, 6, 2),
        ("b", "first", 240, 360, 5.5, 1.5),
        ("b", "first", 360, 480, 10, 3),
        ("c", "second", 600, 720, 10, 1),
    ]:
        own = {"run": "llm", "instance": instance}
        scenario.put(catalogue.COUNTED, own | {"since": since}, 3600 * counted, start, stop)
        scenario.put(catalogue.LOST, own | {"cause": "hang"}, 3600 * hang, start, stop)
    hours, goodput = (f"sum({fleet_query('GPU-hours lost by job', n)})" for n in (0, 1))
    play(
        scenario,
        (420, f"round(sum({LOST_SHARE}), 0.01)", {"": 0.25}),
        (900, hours, {"": 4}),
        (900, goodput, {"": 0.8}),
        (900, hours.replace("2h", "10m"), {"": 2}),
    )


def test_a_host_is_counted_by_episodes_and_jobs_however_long_they_last(play):
    scenario = Scenario("episodes", 60)
    first, second = (job_of(scenario, 3600, run=run) for run in "ab")
    # The first two spans are one episode, though the cause changes and there is a gap.
    for start, stop, cause in [(60, 900, "absent"), (1020, 1200, "gil"), (2400, 2520, "absent")]:
        first.put(catalogue.CULPRIT, 1, start, stop, rank="1", host="a", cause=cause)
        first.put(catalogue.FAULTY_HOST, 1, start, stop, host="a", origin="machine")
        first.pages("TorchRankCulprit", start, stop, until=stop, page=str(start), origin="machine")
    typo = job_of(scenario, 3600, run="typo")
    typo.put(catalogue.CULPRIT, 1, 60, 180, rank="1", host="a", cause="dead")
    typo.put(catalogue.VERDICT, 1, 60, 180, status="failed", origin="code")
    second.put(catalogue.STRAGGLER_SCORE, 0.3, 600, 3000, rank="0")
    tables = {"Hosts blamed": (2, 1), "Hosts of stragglers": (1, 1)}  # episodes, and jobs
    origins = f"sum by (origin) ({fleet_query('Failures by origin')})"
    play(
        scenario,
        *(
            (3600, f"sum by (host) ({fleet_query(table, index)})", {'host="a"': count})
            for table, counts in tables.items()
            for index, count in enumerate(counts)
        ),
        (3600, origins, {'origin="machine"': 2, 'origin="code"': 1}),
    )


def test_a_rank_that_moves_is_counted_once_and_its_new_node_is_not_blamed(play):
    scenario = Scenario("moved", 60)
    before = job_of(scenario, 300, node="bad")
    before.becomes("1", "failed", 180, reason="dead")
    before.put(catalogue.CULPRIT, 1, 180, rank="1", host="a", cause="dead")
    before.put(catalogue.VERDICT, 1, 180, status="failed", summary="rank 1 is dead")
    before.put(catalogue.FAULTY_HOST, 1, 180, host="a", origin="machine")
    after = {"run": "llm", "instance": "new:29310", "node": "good"}
    for rank in "01":
        own = {**after, "rank": rank}
        scenario.put(catalogue.WORKER_INFO, {**own, "host": "a", "attempt": "1"}, 1, 240)
        scenario.put(catalogue.WORKER_STATE, {**own, "state": "running"}, 1, 240)
        scenario.put(catalogue.GROUP_INFO, {**own, "group": "0", "desc": "new"}, 1, 240)
        scenario.put(catalogue.OLDEST, {**own, "group": "0"}, 0, 240)
        before.put(catalogue.GROUP_INFO, 1, rank=rank, group="0", desc="old")
    play(
        scenario,
        (240, f"sum({RANKS})", {"": 2}),
        (240, f"count(group by (rank) ({WORST}))", {"": 2}),
        (240, f"sum({STATUS})", {"": int(Status.FAILED)}),
        (360, f"sum({STATUS})", {"": int(Status.FINE)}),
        (360, f"group by (summary) ({SUMMARY})", {'summary="the job is making progress"': 1}),
        (360, f"group by (node) ({BLAME})", {'node="bad"': 1}),
        (900, f"sum by (host) ({fleet_query('Hosts blamed')})", {'host="bad"': 1}),
    )
