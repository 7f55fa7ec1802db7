"""The examples' jobs hang, die and end, on real pods."""

import functools
import re
from urllib.parse import urlsplit

import pytest
import yaml

from rankwatch.demo.processes import fetch
from tests.cluster import node
from tests.cluster.jobs import EXAMPLES, ROOTS_NAMESPACE
from tests.harness.kubernetes_operators import expanded
from tests.harness.waiting import becomes, until

SOONER = {"ON_STUCK, value: report": "STUCK_AFTER, value: 20s"}


def assert_ends_cleanly(job):
    job.wait_until_gone()
    assert job.phases() == ["Succeeded"] * 2
    last = job.query("last_over_time(torch_worker_state{%s}[10m]) == 1")
    assert [labels["state"] for labels, _ in last] == ["exited"] * 2
    assert not re.findall("rankwatch: .* (?:warning|error): .*", job.logs())


@pytest.mark.parametrize("example", ["job", "job-sidecar", "job-init-container", "trainer"])
def test_a_hang_is_one_page(start, example):
    with start(example, f"{example}-hangs", SOONER) as job:
        job.execute(1, "touch", "/tmp/hang")
        (alert,) = until(job.notifications)[0]["alerts"]
        labels, notes = alert["labels"], alert["annotations"]
        assert (labels["alertname"], labels["rank"]) == ("TorchRankCulprit", "1")
        assert (labels["pod"], labels["node"]) == (job.pods[1], node.NAME)
        assert "load_batch" in notes["description"]
        assert "rank 1 trains" in job.run_as_user(notes["logs"])
        link = urlsplit(notes["status_url"])
        assert link.hostname == job.kubectl("get", "pod", job.pods[1], "-ojsonpath={.status.podIP}")
        assert "load_batch" in fetch(notes["status_url"])
        if example != "trainer":  # which has no shared volume
            (stacks,) = until(lambda: [*job.incidents.glob(f"*-{job.name}-stuck-*/stacks.txt")])
            assert "load_batch" in stacks.read_text()

        job.execute(1, "rm", "/tmp/hang")
        becomes(lambda: job.query("torch_job_culprit_info{%s}"), [])
        job.execute(0, "touch", "/tmp/done")
        assert_ends_cleanly(job)
        assert len(job.notifications()) == 1


@pytest.mark.parametrize("example", ["jobset-sidecar", "pytorchjob"])
def test_a_job_that_completes_is_silent(start, example):
    """It runs the example's own script. The other two examples are made of the same parts."""
    with start(example, f"{example}-completes", {"--steps=3000": "--steps=250"}) as job:
        assert_ends_cleanly(job)
        assert job.alerts() == set()


def test_the_sidecar_outlives_a_container_that_runs_out_of_memory(start):
    image = "image: localhost/torch:test"
    limit = {image: f"resources: {{limits: {{memory: 1Gi}}}}\n          {image}"}
    with start("job-init-container", "out-of-memory", limit) as job:
        job.execute(1, "touch", "/tmp/grow")
        job.wait_until_gone()
        (page,) = until(job.notifications)
        (alert,) = page["alerts"]
        assert alert["labels"].items() >= {"severity": "critical", "pod": job.pods[1]}.items()
        assert "out-of-memory" in alert["annotations"]["description"]
        assert "TorchPodEvicted" not in job.alerts()


def test_the_sidecar_sees_a_rank_work_although_its_root_file_system_is_read_only(start):
    """py-spy writes its samples to a temporary file."""
    with start("job-sidecar", "works", SOONER) as job:
        job.execute(1, "touch", "/tmp/work")
        (alert,) = until(job.notifications)[0]["alerts"]
        assert alert["labels"]["alertname"] == "TorchJobPaused"
        assert "working" in alert["annotations"]["description"]


def test_the_examples_have_the_variables_that_the_image_prints(cluster):
    kubectl = functools.partial(cluster.kubectl, f"--namespace={ROOTS_NAMESPACE}")
    pod = ["--image=localhost/rankwatch:test", "--restart=Never"]
    kubectl("run", "env", *pod, "--", "env", "--format=pod", "--no-spawn-agent")
    becomes(lambda: kubectl("get", "pod", "env", "-ojsonpath={.status.phase}"), "Succeeded")
    printed = yaml.safe_load(kubectl("logs", "env"))["env"]
    for example in ("job-init-container", "trainer"):
        *_, job = expanded(yaml.safe_load_all((EXAMPLES / f"{example}.yaml").read_text()))
        (container,) = job["spec"]["template"]["spec"]["containers"]
        assert [found for found in printed if found not in container["env"]] == []
