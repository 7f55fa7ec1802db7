"""Kubernetes takes a pod away, or the whole job."""

import pytest

from rankwatch.mixin.summaries import STATUS, SUMMARY, Status
from tests.cluster import node
from tests.harness.waiting import becomes, until


def last_status(job):
    ((_, code),) = job.query(f"last_over_time({STATUS}{{%s}}[10m])")
    return Status(code)


@pytest.mark.parametrize(
    ("example", "rank"), [("job", 1), ("job-sidecar", 0), ("job-init-container", 1)]
)
def test_an_evicted_pod_is_one_warning_that_names_it(start, example, rank):
    with start(example, f"{example}-evicted") as job:
        job.evict(rank)
        job.wait_until_gone()
        (sent,) = until(job.notifications)
        (alert,) = sent["alerts"]
        assert (sent["receiver"], job.alerts()) == ("rankwatch-warnings", {"TorchPodEvicted"})
        assert alert["labels"].items() >= {"pod": job.pods[rank], "node": node.NAME}.items()
        assert f"The pod {job.pods[rank]} on {node.NAME} was" in alert["annotations"]["description"]
        assert last_status(job) is Status.EVICTED
        ((latest, _),) = job.query(f"topk(1, last_over_time({SUMMARY}{{%s}}[10m]))")
        assert latest["summary"] == f"the pod {job.pods[rank]} was evicted or deleted"


def test_a_job_that_replaces_its_evicted_pod_warns_once_and_trains_on(start):
    with start("trainer", "replaced") as job:
        evicted = job.pods[1]
        job.evict(1)
        job.wait_until_it_trains(without=evicted)
        becomes(lambda: last_status(job), Status.FINE)
        (sent,) = until(job.notifications)
        assert [alert["labels"]["pod"] for alert in sent["alerts"]] == [evicted]
        assert job.alerts() == {"TorchPodEvicted"}


@pytest.mark.parametrize("example", ["job", "trainer"])
def test_a_deleted_job_is_silent(start, example):
    # As with Trainer's SDK, a shell gets the signal. The ranks are then killed with the container.
    shell = {"[torchrun, train.py]": "[bash, -c, 'torchrun train.py; exit']"}
    with start(example, f"{example}-deleted", shell if example == "trainer" else {}) as job:
        job.delete()
        job.wait_until_gone()
        assert (job.alerts(), last_status(job)) == (set(), Status.CANCELLED)
