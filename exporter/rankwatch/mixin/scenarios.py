"""The scenarios that promtool runs against the rules.

Those in this file have no ``torch_job_info``, so their pages are the ones for agents of 0.1.0.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from rankwatch import catalogue
from rankwatch.mixin.event_scenarios import EventScenarios
from rankwatch.mixin.page_scenarios import PageScenarios
from rankwatch.mixin.promtool import END, Scenario, ScrapedJob
from rankwatch.mixin.settings import DEFAULTS, Settings

_ABSENT: dict[str, Any] = {"rank": "1", "host": "node", "cause": "absent"}


def _far_host_waits(job: ScrapedJob, backend: str, stop: int, *, is_stalled: bool) -> None:
    """A wait on a host that has none of the sampled ranks, whose own series the rules read."""
    where: dict[str, Any] = {"instance": "far:29310", "group": "9"}
    job.put(catalogue.HOST_OLDEST, None, 60, stop, **where)
    job.put(catalogue.HOST_STALLED, None if is_stalled else 0, 60, stop, **where)
    job.put(
        catalogue.HOST_TIME_LEFT, lambda waited: 300 - waited, 60, stop, backend=backend, **where
    )


class _Scenarios(Scenario):
    """Each method is one scenario, and is called on an instance of its own."""

    @functools.cached_property
    def job(self) -> ScrapedJob:
        return ScrapedJob(self)

    def a_hang_pages_once_past_the_threshold_and_resolves(self) -> None:
        self.job.waits("0", 60, 360)
        self.job.waits("1", 60, 360)
        self.expect_change(181, self.job.alert("TorchCollectiveStuck"))
        self.expect_change(360)

    def each_job_has_its_own_threshold_even_under_one_name(self) -> None:
        short, long = (
            ScrapedJob(self, namespace="a"),
            ScrapedJob(self, threshold=300, namespace="b"),
        )
        short.waits("0", 60)
        long.waits("0", 60)
        self.expect_change(181, short.alert("TorchCollectiveStuck"))
        self.expect_change(
            361, short.alert("TorchCollectiveStuck"), long.alert("TorchCollectiveStuck")
        )

    def a_pause_in_another_cluster_excuses_nothing(self) -> None:
        stuck, paused = ScrapedJob(self, cluster="a"), ScrapedJob(self, cluster="b")
        stuck.waits("0", 60)
        paused.put(catalogue.PAUSED, 1, rank="1")
        self.expect_change(181, stuck.alert("TorchCollectiveStuck"))

    def a_group_with_a_short_timeout_pages_sooner(self) -> None:
        self.job.put(catalogue.GROUP_STUCK_AFTER, 60, group="1")
        self.job.waits("0", 60, group="1")
        self.expect_change(121, self.job.alert("TorchCollectiveStuck"))

    def a_group_with_a_long_timeout_pages_later(self) -> None:
        self.job.put(catalogue.GROUP_STUCK_AFTER, 300, group="1")
        self.job.waits("0", 60, group="1")
        self.expect_change(361, self.job.alert("TorchCollectiveStuck"))

    def a_receive_posted_early_is_not_stuck(self) -> None:
        self.job.put(catalogue.IN_FLIGHT, 1, rank="0", group="0")
        self.job.put(catalogue.OLDEST, None, rank="0", group="0")
        self.job.put(catalogue.TIMEOUT, 600, rank="0", group="0")
        self.job.put(
            catalogue.GROUP_INFO, 1, rank="0", group="0", backend="gloo", desc="pp", size="2"
        )
        self.expect(540)
        self.expect(900)

    def a_dead_rank_pages_at_once_and_the_page_outlasts_the_job(self) -> None:
        job = ScrapedJob(self, stop=121)
        job.becomes("1", "failed", 120, reason="dead")
        job.becomes("0", "failed", 120, reason="aborted")
        page = job.alert("TorchWorkerUnhealthy", rank="1", reason="dead", **job.agent)
        self.expect_change(120, page)
        self.expect(360, page)
        self.expect(421)

    def a_job_that_times_out_pages_without_blaming_a_rank(self) -> None:
        job = ScrapedJob(self, stop=121)
        job.becomes("0", "failed", 120, reason="aborted")
        job.becomes("1", "failed", 120, reason="aborted")
        self.expect_change(120, job.alert("TorchWorkerUnhealthy", reason="aborted"))

    def a_frozen_rank_pages_past_the_threshold_and_resolves(self) -> None:
        self.job.becomes("1", "frozen", 60, 360, reason="frozen")
        self.expect_change(
            181, self.job.alert("TorchWorkerUnhealthy", rank="1", reason="frozen", **self.job.agent)
        )
        self.expect_change(360)

    def a_held_gil_that_keeps_nobody_waiting_is_no_page(self) -> None:
        self.job.becomes("1", "gil", 60, reason="gil")
        self.expect(900)

    def an_elastic_restart_only_warns(self) -> None:
        self.job.becomes("1", "failed", 60, 120, reason="restarting")
        self.expect_change(
            60, self.job.alert("TorchWorkerUnhealthy", "warning", reason="restarting")
        )
        self.expect_change(120)

    def a_clean_end_fires_nothing_then_or_later(self) -> None:
        job = ScrapedJob(self, stop=121)
        job.becomes("0", "exited", 120)
        job.becomes("1", "exited", 120)
        self.put(catalogue.LIVE_WORKERS, job.agent, 0, 120, 121)
        for at in (120, 180, 300, 420, 960, 1080):
            self.expect(at)

    def the_culprit_pages_with_the_first_symptom_and_lasts_to_the_last(self) -> None:
        self.job.waits("0", 60, 480)
        self.job.put(catalogue.SUSPECT, 1, 120, 300, **_ABSENT)
        self.job.put(catalogue.CULPRIT, 1, 300, 420, **_ABSENT)
        both = self.job.alert("TorchRankCulprit", **_ABSENT), self.job.alert("TorchCollectiveStuck")
        self.expect_change(181, *both)
        self.expect(300, *both)
        self.expect_change(480)

    def without_a_culprit_the_wait_pages_and_later_its_timeout(self) -> None:
        self.job.waits("0", 60, 360)
        self.job.put(catalogue.TIMEOUT, 280, rank="0", group="0")
        stuck = self.job.alert("TorchCollectiveStuck")
        self.expect_change(181, stuck)
        self.expect_change(285, stuck, self.job.alert("TorchCollectiveNearTimeout"))
        self.expect_change(360)

    def a_suspect_that_arrives_in_time_is_no_page(self) -> None:
        self.job.waits("0", 60, 181)
        self.job.put(catalogue.SUSPECT, 1, 120, 300, **_ABSENT)
        for at in (120, 180, 181, 240):
            self.expect(at)

    def a_deadlock_skips_the_threshold_and_no_pause_excuses_it(self) -> None:
        job, culprit = ScrapedJob(self, threshold=300), {**_ABSENT, "cause": "deadlock"}
        job.put(catalogue.PAUSED, 1, rank="1")
        job.put(catalogue.CULPRIT, 1, 120, 240, **culprit)
        self.expect_change(120, job.alert("TorchRankCulprit", **culprit))
        self.expect_change(240)

    def a_rank_is_unreachable_only_if_prometheus_cannot_see_it_either(self) -> None:
        lost = {**_ABSENT, "rank": "2", "cause": "unreachable"}
        self.job.waits("0", 60)
        self.job.put(catalogue.CULPRIT, 1, 240, **{**lost, "rank": "1"})
        self.job.put(catalogue.CULPRIT, 1, 360, **lost)
        self.expect_change(181, self.job.alert("TorchCollectiveStuck"))
        self.expect_change(
            360, self.job.alert("TorchCollectiveStuck"), self.job.alert("TorchRankCulprit", **lost)
        )

    def a_checkpoint_warns_and_pages_only_as_the_timeout_nears(self) -> None:
        self.job.waits("0", 60, 660)
        self.job.put(catalogue.TIMEOUT, 600, rank="0", group="0")
        self.job.put(catalogue.PAUSED, 1, 60, 720, rank="1")
        self.job.put(catalogue.CULPRIT, 1, 240, 660, **_ABSENT)
        paused = self.job.alert("TorchJobPaused", "warning")
        self.expect_change(181, paused)
        self.expect_change(541, paused, self.job.alert("TorchCollectiveNearTimeout"))
        self.expect_change(660)

    def a_missed_scrape_does_not_end_a_pause(self) -> None:
        saving = {"rank": "2", "instance": "other:29310"}
        self.job.waits("0", 60)
        self.job.put(catalogue.CULPRIT, 1, 240, **{**_ABSENT, "rank": "2"})
        for start, stop in [(0, 300), (360, END)]:
            self.job.put(catalogue.WORKER_STATE, 1, start, stop, state="running", **saving)
            self.job.put(catalogue.PAUSED, 1, start, stop, **saving)
            self.job.put(catalogue.STUCK_AFTER, 120, start, stop, instance=saving["instance"])
        for at in (240, 300, 359, 360):
            self.expect(at, self.job.alert("TorchJobPaused", "warning"))

    def an_operations_own_short_timeout_counts(self) -> None:
        job = ScrapedJob(self, threshold=600)
        job.waits("0", 60)
        job.put(catalogue.TIMEOUT, 300, rank="0", group="0")
        job.put(catalogue.TIMEOUT, 1800, rank="1", group="0")
        self.expect_change(301, job.alert("TorchCollectiveNearTimeout"))

    def without_a_verdict_any_ranks_pause_holds_the_page_back(self) -> None:
        self.job.waits("0", 60)
        self.job.put(catalogue.PAUSED, 1, 60, 360, rank="0")
        self.expect_change(181, self.job.alert("TorchJobPaused", "warning"))
        self.expect_change(360, self.job.alert("TorchCollectiveStuck"))

    def a_victims_pause_does_not_excuse_the_culprit(self) -> None:
        self.job.waits("0", 60)
        self.job.put(catalogue.PAUSED, 1, 60, rank="0")
        self.job.put(catalogue.SUSPECT, 1, 120, **_ABSENT)
        self.expect_change(
            181,
            self.job.alert("TorchRankCulprit", **_ABSENT),
            self.job.alert("TorchCollectiveStuck"),
        )

    def nccls_watchdog_does_not_spare_a_receive_posted_early(self) -> None:
        self.job.put(catalogue.OLDEST, None, rank="1", group="9")
        self.job.put(catalogue.TIMEOUT, 600, rank="1", group="9")
        self.job.put(
            catalogue.GROUP_INFO, 1, rank="1", group="9", backend="nccl", desc="pp", size="2"
        )
        self.expect_change(481, self.job.alert("TorchCollectiveNearTimeout"))

    def a_hang_on_any_host_of_a_large_job_pages(self) -> None:
        _far_host_waits(self.job, "gloo", 420, is_stalled=True)
        stuck = self.job.alert("TorchCollectiveStuck")
        self.expect_change(181, stuck)
        self.expect_change(301, stuck, self.job.alert("TorchCollectiveNearTimeout"))
        self.expect_change(420)

    def a_receive_posted_early_in_a_large_job_pages_only_on_nccl(self) -> None:
        gloo, nccl = ScrapedJob(self, namespace="a"), ScrapedJob(self, namespace="b")
        _far_host_waits(gloo, "gloo", 420, is_stalled=False)
        _far_host_waits(nccl, "nccl", 420, is_stalled=False)
        self.expect_change(301, nccl.alert("TorchCollectiveNearTimeout"))
        self.expect_change(420)

    def a_wait_that_is_not_recorded_pages_and_so_does_its_timeout(self) -> None:
        self.job.put(catalogue.JOB_STALLED, None, 60, 420)
        self.job.put(catalogue.JOB_TIME_LEFT, lambda waited: 300 - waited, 60, 420)
        stuck = self.job.alert("TorchCollectiveStuck")
        self.expect_change(181, stuck)
        self.expect_change(301, stuck, self.job.alert("TorchCollectiveNearTimeout"))
        self.expect_change(420)

    def a_rank_that_works_warns_until_its_excuse_ends(self) -> None:
        self.job.waits("0", 60)
        self.job.put(catalogue.CULPRIT, 1, 240, **_ABSENT)
        self.job.put(catalogue.EXCUSED, 1, 120, 600, rank="1", phase="working")
        self.expect_change(181, self.job.alert("TorchJobPaused", "warning"))
        page = self.job.alert("TorchRankCulprit", **_ABSENT)
        self.expect_change(600, page, self.job.alert("TorchCollectiveStuck"))

    def a_pause_of_all_ranks_warns_and_then_pages(self) -> None:
        self.job.put(catalogue.JOB_STALLED, None, 60)
        self.job.put(catalogue.PAUSED, 1, 60, 420, rank="0")
        for rank in "01":
            self.job.becomes(rank, "idle", 240)
        self.expect_change(181, self.job.alert("TorchJobPaused", "warning"))
        self.expect_change(420, self.job.alert("TorchCollectiveStuck"))

    def a_background_threads_wait_is_not_stuck(self) -> None:
        self.job.waits("0", 60)
        self.job.put(catalogue.HOST_STALLED, 0, 60, group="0")
        self.expect(900)

    def an_overdue_phase_pages_at_once(self) -> None:
        self.job.put(catalogue.WORKER_UNHEALTHY, None, 60, 180, rank="1", reason="overdue")
        self.expect_change(
            60, self.job.alert("TorchWorkerUnhealthy", rank="1", reason="overdue", **self.job.agent)
        )
        self.expect_change(180)

    def a_rendezvous_pages_past_the_threshold_and_resolves(self) -> None:
        self.job.put(catalogue.RENDEZVOUS, None, 0, 300, rank="0")
        self.expect_change(121, self.job.alert("TorchInitStuck"))
        self.expect_change(300)

    def a_job_is_idle_only_while_all_its_ranks_are(self) -> None:
        self.job.becomes("0", "idle", 60, 420)
        self.job.becomes("1", "idle", 180, 300)
        self.expect_change(180, self.job.alert("TorchJobIdle", "warning"))
        self.expect_change(300)

    def a_straggler_warns_with_its_host_and_resolves(self) -> None:
        for rank in "01":
            self.job.put(catalogue.WORKER_INFO, 1, rank=rank, host="node", attempt="0")
            self.job.put(catalogue.STRAGGLER_SCORE, 0.07, rank=rank)
        self.job.put(catalogue.STRAGGLER_SCORE, 0.17, 60, 300, rank="1")
        self.expect_change(66, self.job.alert("TorchStraggler", "warning", rank="1", host="node"))
        self.expect_change(300)

    def a_straggler_stays_one_alert_while_its_reason_changes(self) -> None:
        where: dict[str, Any] = {"rank": "1", "host": "node"}
        self.job.put(catalogue.WORKER_INFO, 1, attempt="0", **where)
        self.job.put(catalogue.STRAGGLER_SCORE, 0.17, 60, rank="1")
        self.job.put(catalogue.STRAGGLER_REASON, 1, 120, 180, activity="gc", **where)
        self.job.put(catalogue.STRAGGLER_REASON, 1, 180, activity="input", site="a.py:1", **where)
        for at in (120, 180):
            self.expect(at, self.job.alert("TorchStraggler", "warning", **where))

    def a_slow_job_stays_one_alert_while_the_share_that_grew_changes(self) -> None:
        self.job.put(catalogue.SLOWDOWN, 0.3, 60, 180, activity="input")
        self.job.put(catalogue.SLOWDOWN, 0.2, 180, 300, activity="gc")
        slow = self.job.alert("TorchJobSlow", "warning")
        self.expect_change(75, slow)
        self.expect(180, slow)
        self.expect_change(300)

    def a_stall_stays_one_alert_while_its_text_and_its_leader_change(self) -> None:
        self.job.put(catalogue.NO_PROGRESS, None, 60, 180, summary="rank 1 is late")
        self.job.put(catalogue.NO_PROGRESS, None, 120, 240, summary="it is lost", instance="b:1")
        stalled = self.job.alert("TorchJobStalled", "warning")
        self.expect_change(60, stalled)
        self.expect(120, stalled)
        self.expect_change(240)

    def a_collector_that_keeps_failing_warns(self) -> None:
        self.job.put(catalogue.COLLECTOR_SUCCESS, 1, rank="0", collector="collectives")
        self.job.put(catalogue.COLLECTOR_SUCCESS, 0, 60, 300, rank="0", collector="collectives")
        self.expect_change(
            120, self.job.alert("RankwatchBlind", "warning", collector="collectives")
        )
        self.expect_change(300)


def every(step: int = 15, settings: Settings = DEFAULTS) -> list[Scenario]:
    cases: list[Scenario] = []
    for kind in (PageScenarios, _Scenarios, EventScenarios):
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                cases.append(scenario := kind(name.replace("_", " "), step, settings))
                method(scenario)
                scenario.trim()
    return cases


def test_file(rule_file: str, cases: Sequence[Scenario]) -> dict[str, object]:
    return {
        "rule_files": [rule_file],
        "evaluation_interval": f"{cases[0].step}s",
        "tests": [scenario.as_test() for scenario in cases],
    }
