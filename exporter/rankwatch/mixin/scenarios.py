"""The stories that promtool plays against the rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rankwatch.catalogue import (
    COLLECTOR_SUCCESS,
    CULPRIT,
    GROUP_INFO,
    GROUP_STUCK_AFTER,
    IN_FLIGHT,
    LIVE_WORKERS,
    OLDEST,
    PAUSED,
    RENDEZVOUS,
    STRAGGLER_SCORE,
    SUSPECT,
    TIMEOUT,
    WORKER_INFO,
    WORKER_UNHEALTHY,
)
from rankwatch.mixin.story import STEP, Job, Story

_ABSENT: dict[str, Any] = {"rank": "1", "host": "node", "cause": "absent"}
_STORIES: list[Callable[[Story], None]] = []


def _story(tell: Callable[[Story], None]) -> None:
    _STORIES.append(tell)


@_story
def a_hang_pages_once_past_the_threshold_and_resolves(story: Story) -> None:
    job = Job(story)
    job.waits("0", 100, 300)
    job.waits("1", 100, 300)
    story.expect(160)
    story.expect(170, job.alert("TorchCollectiveStuck"))
    story.expect(300)


@_story
def each_job_has_its_own_threshold_even_under_one_name(story: Story) -> None:
    short, long = Job(story, namespace="a"), Job(story, threshold=300, namespace="b")
    short.waits("0", 100)
    long.waits("0", 100)
    story.expect(400, short.alert("TorchCollectiveStuck"))
    story.expect(410, short.alert("TorchCollectiveStuck"), long.alert("TorchCollectiveStuck"))


@_story
def a_group_with_a_short_timeout_pages_sooner(story: Story) -> None:
    job = Job(story)
    job.put(GROUP_STUCK_AFTER, 20, group="1")
    job.waits("0", 100, group="1")
    story.expect(120)
    story.expect(130, job.alert("TorchCollectiveStuck"))


@_story
def a_group_with_a_long_timeout_pages_later(story: Story) -> None:
    job = Job(story)
    job.put(GROUP_STUCK_AFTER, 300, group="1")
    job.waits("0", 100, group="1")
    story.expect(400)
    story.expect(410, job.alert("TorchCollectiveStuck"))


@_story
def a_receive_posted_early_is_not_stuck(story: Story) -> None:
    job = Job(story)
    job.put(IN_FLIGHT, 1, rank="0", group="0")
    job.put(OLDEST, None, rank="0", group="0")
    job.put(TIMEOUT, 600, rank="0", group="0")
    job.put(GROUP_INFO, 1, rank="0", group="0", backend="gloo", desc="pp", size="2")
    story.expect(900)


@_story
def a_dead_rank_pages_at_once_and_the_page_outlasts_the_job(story: Story) -> None:
    job = Job(story, stop=120)
    job.becomes("1", "failed", 100, reason="dead")
    job.becomes("0", "failed", 100, reason="aborted")
    page = job.alert("TorchWorkerUnhealthy", rank="1", reason="dead", **job.agent)
    story.expect(90)
    story.expect(100, page)
    story.expect(390, page)
    story.expect(420)


@_story
def a_job_that_times_out_pages_without_blaming_a_rank(story: Story) -> None:
    job = Job(story, stop=120)
    job.becomes("0", "failed", 100, reason="aborted")
    job.becomes("1", "failed", 100, reason="aborted")
    story.expect(100, job.alert("TorchWorkerUnhealthy", reason="aborted"))


@_story
def a_frozen_rank_pages_past_the_threshold_and_resolves(story: Story) -> None:
    job = Job(story)
    job.becomes("1", "frozen", 100, 200, reason="frozen")
    story.expect(160)
    story.expect(170, job.alert("TorchWorkerUnhealthy", rank="1", reason="frozen", **job.agent))
    story.expect(200)


@_story
def a_held_gil_that_keeps_nobody_waiting_is_no_page(story: Story) -> None:
    Job(story).becomes("1", "gil", 100, reason="gil")
    story.expect(900)


@_story
def an_elastic_restart_only_warns(story: Story) -> None:
    job = Job(story)
    job.becomes("1", "failed", 100, 130, reason="restarting")
    story.expect(100, job.alert("TorchWorkerUnhealthy", "warning", reason="restarting"))
    story.expect(130)


@_story
def a_lost_agent_warns_for_a_while(story: Story) -> None:
    job = Job(story, stop=100)
    story.expect(180)
    story.expect(190, job.alert("RankwatchAgentDown", "warning", **job.agent))
    story.expect(1000)


@_story
def a_clean_end_fires_nothing_then_or_later(story: Story) -> None:
    job = Job(story, stop=110)
    job.becomes("0", "exited", 100)
    job.becomes("1", "exited", 100)
    story.put(LIVE_WORKERS, job.agent, 0, 100, 110)
    for at in (100, 110, 200, 400, 990, 1010, 1700):
        story.expect(at)


@_story
def the_culprit_pages_with_the_first_symptom_and_until_the_last(story: Story) -> None:
    job = Job(story)
    job.waits("0", 100, 300)
    job.put(SUSPECT, 1, 130, 180, **_ABSENT)
    job.put(CULPRIT, 1, 180, 280, **_ABSENT)
    both = job.alert("TorchRankCulprit", **_ABSENT), job.alert("TorchCollectiveStuck")
    story.expect(160)
    for at in (170, 180, 290):
        story.expect(at, *both)
    story.expect(300)


@_story
def a_suspect_that_arrives_in_time_is_no_page(story: Story) -> None:
    job = Job(story)
    job.waits("0", 100, 160)
    job.put(SUSPECT, 1, 130, 170, **_ABSENT)
    for at in (150, 160, 170):
        story.expect(at)


@_story
def a_deadlock_skips_the_threshold_and_no_pause_excuses_it(story: Story) -> None:
    job, culprit = Job(story, threshold=300), {**_ABSENT, "cause": "deadlock"}
    job.put(PAUSED, 1, rank="1")
    job.put(CULPRIT, 1, 110, 200, **culprit)
    story.expect(100)
    story.expect(110, job.alert("TorchRankCulprit", **culprit))
    story.expect(200)


@_story
def a_rank_is_unreachable_only_if_prometheus_cannot_see_it_either(story: Story) -> None:
    job, lost = Job(story), {**_ABSENT, "rank": "2", "cause": "unreachable"}
    job.waits("0", 100)
    job.put(CULPRIT, 1, 170, **{**lost, "rank": "1"})
    job.put(CULPRIT, 1, 200, **lost)
    story.expect(190, job.alert("TorchCollectiveStuck"))
    story.expect(200, job.alert("TorchCollectiveStuck"), job.alert("TorchRankCulprit", **lost))


@_story
def a_checkpoint_warns_and_pages_only_as_the_timeout_nears(story: Story) -> None:
    job = Job(story)
    job.waits("0", 100, 650)
    job.put(TIMEOUT, 600, rank="0", group="0")
    job.put(PAUSED, 1, 100, 710, rank="1")
    job.put(CULPRIT, 1, 170, 650, **_ABSENT)
    paused = job.alert("TorchJobPaused", "warning")
    story.expect(160)
    story.expect(170, paused)
    story.expect(580, paused)
    story.expect(590, paused, job.alert("TorchCollectiveNearTimeout"))
    story.expect(650)


@_story
def without_a_verdict_any_ranks_pause_holds_the_page_back(story: Story) -> None:
    job = Job(story)
    job.waits("0", 100)
    job.put(PAUSED, 1, 100, 300, rank="0")
    story.expect(290, job.alert("TorchJobPaused", "warning"))
    story.expect(300, job.alert("TorchCollectiveStuck"))


@_story
def a_victims_pause_does_not_excuse_the_culprit(story: Story) -> None:
    job = Job(story)
    job.waits("0", 100)
    job.put(PAUSED, 1, 100, rank="0")
    job.put(CULPRIT, 1, 170, **_ABSENT)
    story.expect(170, job.alert("TorchRankCulprit", **_ABSENT), job.alert("TorchCollectiveStuck"))


@_story
def nccls_watchdog_does_not_spare_a_receive_posted_early(story: Story) -> None:
    job = Job(story)
    job.put(OLDEST, None, rank="0", group="0")
    job.put(TIMEOUT, 600, rank="0", group="0")
    job.put(GROUP_INFO, 1, rank="0", group="0", backend="nccl", desc="pp", size="2")
    story.expect(480)
    story.expect(490, job.alert("TorchCollectiveNearTimeout"))


@_story
def an_overdue_phase_pages_at_once(story: Story) -> None:
    job = Job(story)
    job.put(WORKER_UNHEALTHY, None, 100, 200, rank="1", reason="overdue")
    story.expect(90)
    story.expect(100, job.alert("TorchWorkerUnhealthy", rank="1", reason="overdue", **job.agent))
    story.expect(200)


@_story
def a_rendezvous_pages_past_the_threshold_and_resolves(story: Story) -> None:
    job = Job(story)
    job.put(RENDEZVOUS, None, 0, 200, rank="0")
    story.expect(60)
    story.expect(70, job.alert("TorchInitStuck"))
    story.expect(200)


@_story
def a_job_is_idle_only_while_all_its_ranks_are(story: Story) -> None:
    job = Job(story)
    job.becomes("0", "idle", 100, 400)
    job.becomes("1", "idle", 200, 300)
    story.expect(190)
    story.expect(200, job.alert("TorchJobIdle", "warning"))
    story.expect(300)


@_story
def a_straggler_warns_with_its_host_and_resolves(story: Story) -> None:
    job = Job(story)
    for rank in "01":
        job.put(WORKER_INFO, 1, rank=rank, host="node", attempt="0")
        job.put(STRAGGLER_SCORE, 0.07, rank=rank)
    job.put(STRAGGLER_SCORE, 0.17, 100, 300, rank="1")
    story.expect(100)
    story.expect(110, job.alert("TorchStraggler", "warning", rank="1", host="node"))
    story.expect(300)


@_story
def a_collector_that_keeps_failing_warns(story: Story) -> None:
    job = Job(story)
    job.put(COLLECTOR_SUCCESS, 1, rank="0", collector="collectives")
    job.put(COLLECTOR_SUCCESS, 0, 100, 300, rank="0", collector="collectives")
    story.expect(150)
    story.expect(160, job.alert("RankwatchBlind", "warning", collector="collectives"))
    story.expect(300)


def test_file(rule_file: str) -> dict[str, object]:
    tests = []
    for tell in _STORIES:
        story = Story(tell.__name__.replace("_", " "))
        tell(story)
        tests.append(story.as_test())
    return {"rule_files": [rule_file], "evaluation_interval": f"{STEP}s", "tests": tests}
