"""The stories that promtool plays against the rules."""

from __future__ import annotations

from rankwatch.catalogue import GROUP_STUCK_AFTER, IN_FLIGHT, LIVE_WORKERS, OLDEST
from rankwatch.mixin.story import STEP, Job, Story


def a_hang_pages_once_past_the_threshold_and_resolves(story: Story) -> None:
    job = Job(story)
    job.waits("0", 100, 300)
    job.waits("1", 100, 300)
    story.expect(160)
    story.expect(170, job.alert("TorchCollectiveStuck"))
    story.expect(300)


def each_job_has_its_own_threshold_even_under_one_name(story: Story) -> None:
    short, long = Job(story, namespace="a"), Job(story, threshold=300, namespace="b")
    short.waits("0", 100)
    long.waits("0", 100)
    story.expect(400, short.alert("TorchCollectiveStuck"))
    story.expect(410, short.alert("TorchCollectiveStuck"), long.alert("TorchCollectiveStuck"))


def a_group_with_a_short_timeout_pages_sooner(story: Story) -> None:
    job = Job(story)
    job.put(GROUP_STUCK_AFTER, 20, group="1")
    job.waits("0", 100, group="1")
    story.expect(120)
    story.expect(130, job.alert("TorchCollectiveStuck"))


def a_group_with_a_long_timeout_pages_later(story: Story) -> None:
    job = Job(story)
    job.put(GROUP_STUCK_AFTER, 300, group="1")
    job.waits("0", 100, group="1")
    story.expect(400)
    story.expect(410, job.alert("TorchCollectiveStuck"))


def a_receive_posted_early_is_not_stuck(story: Story) -> None:
    job = Job(story)
    job.put(IN_FLIGHT, 1, rank="0", group="0")
    job.put(OLDEST, None, rank="0", group="0")
    story.expect(900)


def a_dead_rank_pages_at_once_and_the_page_outlasts_the_job(story: Story) -> None:
    job = Job(story, stop=120)
    job.becomes("1", "failed", 100, reason="dead")
    job.becomes("0", "failed", 100, reason="aborted")
    page = job.alert("TorchWorkerUnhealthy", rank="1", reason="dead", **job.agent)
    story.expect(90)
    story.expect(100, page)
    story.expect(390, page)
    story.expect(420)


def a_job_that_times_out_pages_without_blaming_a_rank(story: Story) -> None:
    job = Job(story, stop=120)
    job.becomes("0", "failed", 100, reason="aborted")
    job.becomes("1", "failed", 100, reason="aborted")
    story.expect(100, job.alert("TorchWorkerUnhealthy", reason="aborted"))


def a_frozen_rank_pages_past_the_threshold_and_resolves(story: Story) -> None:
    job = Job(story)
    job.becomes("1", "frozen", 100, 200, reason="frozen")
    story.expect(160)
    story.expect(170, job.alert("TorchWorkerUnhealthy", rank="1", reason="frozen", **job.agent))
    story.expect(200)


def a_held_gil_that_keeps_nobody_waiting_is_no_page(story: Story) -> None:
    Job(story).becomes("1", "gil", 100, reason="gil")
    story.expect(900)


def an_elastic_restart_only_warns(story: Story) -> None:
    job = Job(story)
    job.becomes("1", "failed", 100, 130, reason="restarting")
    story.expect(100, job.alert("TorchWorkerUnhealthy", "warning", reason="restarting"))
    story.expect(130)


def a_lost_agent_warns_for_a_while(story: Story) -> None:
    job = Job(story, stop=100)
    story.expect(180)
    story.expect(190, job.alert("RankwatchAgentDown", "warning", **job.agent))
    story.expect(1000)


def a_clean_end_fires_nothing_then_or_later(story: Story) -> None:
    job = Job(story, stop=110)
    job.becomes("0", "exited", 100)
    job.becomes("1", "exited", 100)
    story.put(LIVE_WORKERS, job.agent, 0, 100, 110)
    for at in (100, 110, 200, 400, 990, 1010, 1700):
        story.expect(at)


_STORIES = [
    a_hang_pages_once_past_the_threshold_and_resolves,
    each_job_has_its_own_threshold_even_under_one_name,
    a_group_with_a_short_timeout_pages_sooner,
    a_group_with_a_long_timeout_pages_later,
    a_receive_posted_early_is_not_stuck,
    a_dead_rank_pages_at_once_and_the_page_outlasts_the_job,
    a_job_that_times_out_pages_without_blaming_a_rank,
    a_frozen_rank_pages_past_the_threshold_and_resolves,
    a_held_gil_that_keeps_nobody_waiting_is_no_page,
    an_elastic_restart_only_warns,
    a_lost_agent_warns_for_a_while,
    a_clean_end_fires_nothing_then_or_later,
]


def test_file(rule_file: str) -> dict[str, object]:
    tests = []
    for tell in _STORIES:
        story = Story(tell.__name__.replace("_", " "))
        tell(story)
        tests.append(story.as_test())
    return {"rule_files": [rule_file], "evaluation_interval": f"{STEP}s", "tests": tests}
