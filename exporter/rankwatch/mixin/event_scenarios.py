"""The scenarios that promtool runs against the alerts in ``events.py`` and ``evictions.py``."""

from rankwatch import catalogue
from rankwatch.mixin.promtool import END, Scenario, ScrapedJob

_DOWN, _EVICTED = "RankwatchAgentDown", "TorchPodEvicted"
_OWNED = {"host": "node", "user": "ada", "account": "ml", "job_name": "gpt", "partition": "gpu"}


def leave_note(scenario: Scenario, job: ScrapedJob, event: str, start: int, stop: int) -> None:
    labels = {**job.agent, **job.labels, catalogue.EVENT_LABEL: event}
    scenario.put(catalogue.Metric("up", "gauge", (), ""), labels, 0, start, stop)


class EventScenarios(Scenario):
    def a_lost_agent_warns_for_a_while_with_its_host_and_owner(self) -> None:
        job = ScrapedJob(self, stop=60)
        job.put(catalogue.JOB_INFO, 1, 0, None, agent="10.0.0.1:29310", **_OWNED)
        job.put(catalogue.RUN_STOPPING, 0)
        self.expect_change(150, job.alert(_DOWN, "warning", **job.agent, **_OWNED))
        self.expect(961)

    def a_lost_agent_of_an_earlier_release_warns_too(self) -> None:
        job = ScrapedJob(self, stop=60)
        self.expect_change(150, job.alert(_DOWN, "warning", **job.agent))

    def a_minute_without_scrapes_is_no_lost_agent(self) -> None:
        job = ScrapedJob(self, stop=60)
        job.put(catalogue.WORKER_STATE, 1, 120, END, rank="0", state="running")
        self.put(catalogue.LIVE_WORKERS, job.agent, 2, 120)
        for at in (60, 119, 120, 180):
            self.expect(at)

    def a_cancelled_job_that_is_killed_before_it_has_ended_is_silent(self) -> None:
        job = ScrapedJob(self, stop=180)
        job.put(catalogue.RUN_STOPPING, 0)
        job.put(catalogue.RUN_STOPPING, 1, 120)
        self.expect(300)

    def a_job_that_survived_a_stop_signal_can_still_lose_its_agent(self) -> None:
        job = ScrapedJob(self, stop=180)
        job.put(catalogue.RUN_STOPPING, 0)
        job.put(catalogue.RUN_STOPPING, 1, 60, 120)
        self.expect_change(270, job.alert(_DOWN, "warning", **job.agent))

    def an_agent_that_is_suspended_is_silent_until_its_note_is_gone(self) -> None:
        job = ScrapedJob(self, stop=60)
        leave_note(self, job, "suspended", 120, 480)
        self.expect(300)
        self.expect_change(570, job.alert(_DOWN, "warning", **job.agent))

    def a_note_excuses_no_other_job_and_no_other_host(self) -> None:
        job = ScrapedJob(self, stop=60)
        earlier, elsewhere = ScrapedJob(self, stop=0, run="earlier"), ScrapedJob(self, stop=0)
        elsewhere.agent = {"instance": "other:29310"}
        for other in (earlier, elsewhere):
            leave_note(self, other, "cancelled", 0, END)
        self.expect_change(150, job.alert(_DOWN, "warning", **job.agent))

    def an_evicted_pod_is_named_by_its_own_target_and_not_by_its_replacement(self) -> None:
        job = ScrapedJob(self).introduced()
        for key, start, stop in [("old", 0, 120), ("new", 180, END)]:
            pod = {"instance": f"{key}:29310", "pod": f"llm-1-{key}", "node": f"gpu-{key}"}
            job.put(catalogue.JOB_INFO, 1, start, stop, host="llm-1", pod_key=key, **pod)
        job.put(catalogue.EVICTED, 1, 120, 121, host="llm-1", pod_key="old", pod="llm-0-a")
        warning = job.alert(_EVICTED, "warning", host="llm-1", pod="llm-1-old", node="gpu-old")
        self.expect_change(120, warning)
        self.expect(360, warning)
        self.expect(421)

    def an_evicted_pod_that_was_never_scraped_is_named_by_its_host(self) -> None:
        job = ScrapedJob(self).introduced()
        job.put(catalogue.EVICTED, 1, 60, 180, host="llm-1", pod_key="old", pod="llm-0-a")
        self.expect_change(60, job.alert(_EVICTED, "warning", host="llm-1"))
