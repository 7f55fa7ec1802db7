"""The scenarios of pages that the agents decide."""

import functools
from typing import Any

from rankwatch import catalogue
from rankwatch.mixin.promtool import END, Scenario, ScrapedJob

_CULPRIT, _STUCK = "TorchRankCulprit", "TorchCollectiveStuck"
_ABSENT: dict[str, Any] = {"rank": "1", "host": "node", "cause": "absent"}
_LOST: dict[str, Any] = {"rank": "2", "host": "other", "cause": "unreachable"}
_OTHER = "other:29310"
_ALICE: dict[str, Any] = {"user": "alice", "account": "ml", "job_name": "sft", "partition": "gpu"}


class PageScenarios(Scenario):
    @functools.cached_property
    def job(self) -> ScrapedJob:
        return ScrapedJob(self).introduced()

    def a_page_fires_while_it_is_open(self) -> None:
        for number, name in enumerate(catalogue.PageAlert):
            start = 60 + 120 * number
            self.job.pages(name.value, start, start + 60, page=str(number), origin="code")
            self.expect_change(start, self.job.alert(name.value, origin="code"))
            self.expect_change(start + 60)

    def an_unhealthy_rank_has_the_instance_of_its_own_agent(self) -> None:
        dead: dict[str, Any] = {"rank": "2", "host": "other", "reason": "dead"}
        self.job.put(catalogue.JOB_INFO, 1, 0, 60, host="other", instance=_OTHER)
        self.job.pages("TorchWorkerUnhealthy", 60, **dead)
        self.expect_change(60, self.job.alert("TorchWorkerUnhealthy", instance=_OTHER, **dead))

    def the_agents_decide_and_the_symptoms_add_no_page(self) -> None:
        job = ScrapedJob(self, stop=300).introduced()
        job.waits("0", 0)
        job.becomes("1", "failed", 240, reason="dead")
        for at in (180, 240, 360):
            self.expect(at)

    def failed_scrapes_leave_a_page_as_it_is(self) -> None:
        for start, stop in [(60, 120), (300, 360)]:
            self.job.pages(_CULPRIT, start, 360, until=stop, **_ABSENT)
        self.job.pages(_CULPRIT, 360, 360, **_ABSENT)
        page = self.job.alert(_CULPRIT, **_ABSENT)
        self.expect_change(60, page)
        for at in (120, 180, 299):
            self.expect(at, page)
        self.expect_change(360)

    def without_news_a_page_lasts_for_the_limit_and_its_culprit_longest(self) -> None:
        self.job.pages(_CULPRIT, 60, until=61, **_ABSENT)
        self.job.pages(_STUCK, 60, until=61)
        culprit = self.job.alert(_CULPRIT, **_ABSENT)
        self.expect(600, culprit, self.job.alert(_STUCK))
        if self.step < 60:
            self.expect(661, culprit)
        self.expect(721)

    def one_agent_closes_a_page_although_a_lost_one_left_it_open(self) -> None:
        self.job.pages(_STUCK, 60, until=120, instance=_OTHER)
        self.job.pages(_STUCK, 60, 240, until=241)
        self.expect_change(60, self.job.alert(_STUCK))
        self.expect_change(240)
        for at in (660, 720, 840, 900):
            self.expect(at)

    def a_closed_page_does_not_hide_the_next_with_the_same_labels(self) -> None:
        self.job.pages(_CULPRIT, 60, 120, **_ABSENT)
        self.job.pages(_CULPRIT, 240, page="next", **_ABSENT)
        self.expect(180)
        self.expect_change(240, self.job.alert(_CULPRIT, **_ABSENT))

    def a_rank_that_prometheus_reaches_is_not_named_as_unreachable(self) -> None:
        self.job.put(catalogue.REACHABLE, 1, 0, 120, rank="2", instance=_OTHER)
        self.job.pages(_CULPRIT, 60, **_LOST)
        self.job.pages(_STUCK, 60, cause="unreachable")
        self.expect_change(60, self.job.alert(_STUCK))
        self.expect(600, self.job.alert(_STUCK))

    def a_host_that_is_lost_later_is_named_and_may_come_back(self) -> None:
        self.job.put(catalogue.REACHABLE, 1, 0, 60, rank="2", instance=_OTHER)
        self.job.put(catalogue.REACHABLE, 0, 60, 120, rank="2", instance=_OTHER)
        self.job.put(catalogue.WORKER_STATE, 1, 300, rank="2", state="running", instance=_OTHER)
        self.job.pages(_CULPRIT, 240, **_LOST)
        self.expect_change(240, self.job.alert(_CULPRIT, **_LOST))
        self.expect(360, self.job.alert(_CULPRIT, **_LOST))

    def a_pause_that_only_prometheus_sees_holds_the_page_back(self) -> None:
        self.job.put(catalogue.PAUSED, 1, 0, 181, rank="2", instance=_OTHER)
        self.job.pages(_STUCK, 60, cause="unreachable")
        self.expect(240)
        self.expect(301, self.job.alert(_STUCK))

    def a_victims_pause_holds_no_page_back(self) -> None:
        self.job.put(catalogue.PAUSED, 1, rank="0")
        self.job.pages(_STUCK, 60)
        self.expect_change(60, self.job.alert(_STUCK))

    def a_job_is_not_idle_because_scrapes_of_its_waiting_ranks_fail(self) -> None:
        for rank in "01":
            self.job.becomes(rank, "idle", 60)
        for start, stop in [(60, 120), (180, 300)]:
            self.job.put(
                catalogue.WORKER_STATE, 1, start, stop, rank="2", state="stuck", instance=_OTHER
            )
        for at in (60, 120, 179, 240, 300):
            self.expect(at)
        self.expect(480, self.job.alert("TorchJobIdle", "warning"))

    def pages_and_warnings_say_whose_job_it_is(self) -> None:
        job = ScrapedJob(self).introduced(**_ALICE)
        job.pages(_CULPRIT, 60, 120, **_ABSENT, **_ALICE)
        for rank in "01":
            job.becomes(rank, "idle", 180)
        self.expect_change(60, job.alert(_CULPRIT, **_ABSENT, **_ALICE))
        self.expect(180, job.alert("TorchJobIdle", "warning", **_ALICE))

    def a_page_keeps_its_pod_and_node_when_another_pod_takes_its_place(self) -> None:
        for key, start, stop in [("old", 0, 120), ("new", 120, END)]:
            pod = {"pod_key": key, "pod": f"llm-1-{key}", "node": f"gpu-{key}"}
            self.job.put(catalogue.JOB_INFO, 1, start, stop, host="node", instance=_OTHER, **pod)
        self.job.pages(_CULPRIT, 60, pod_key="old", pod="llm-0", node="gpu-0", **_ABSENT)
        page = self.job.alert(_CULPRIT, pod_key="old", pod="llm-1-old", node="gpu-old", **_ABSENT)
        self.expect_change(60, page)
        self.expect(900, page)
