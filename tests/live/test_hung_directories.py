"""The file system of the incidents and the target files hangs, as a shared one does at times."""

import contextlib
import json
import signal

import pytest

from tests.harness import hosts
from tests.harness.client import blame
from tests.harness.collector import Collector
from tests.harness.site import PUPPET, PYTHON, RANKWATCH, torchrun
from tests.harness.training import alone
from tests.harness.waiting import becomes, until


@pytest.fixture
def enter(site):
    """The words before a command for which ``site.incidents`` hangs."""
    with hosts.hung_mount(site.incidents) as words:
        yield words
        site.kill_all()


def test_a_job_starts_its_hang_is_named_and_it_ends(site, enter):
    options = "--stuck-after=3s", "--linger=1s"
    job = site.start([*enter, *RANKWATCH, "run", *options, "--", *torchrun(2), PUPPET])
    waiting, late = site.ranks(2)
    waiting.begin("dist.barrier()")
    becomes(lambda: site.metrics().label_by_rank("cause", "torch_job_culprit_info"), {1: "absent"})
    assert blame(site.get("/diagnosis").json()) == {1: "absent"}
    late.do("dist.barrier()")
    waiting.finish()
    for rank in (waiting, late):
        rank.close()
    assert job.wait() == 0


@pytest.mark.slow
def test_an_incident_that_cannot_be_saved_is_still_pushed_and_its_loss_is_told(site, enter):
    with contextlib.closing(Collector()) as collector:
        job = site.start([*enter, *RANKWATCH, "run", "--", PYTHON, PUPPET], alone() | collector.env)
        (rank,) = site.ranks(1)
        until(site.states)
        found = [check for check in site.get("/doctor").json() if check["name"] == "incidents"]
        assert [check["detail"] for check in found] == [f"{site.incidents} does not answer"]
        rank.signal(signal.SIGKILL)
        (trace,) = until(collector.traces, 30)
        assert trace.root.name == "incident death"
        told = f"cannot write an incident to {site.incidents} (its file system does not answer)"
        until(lambda: told in job.output + site.agent_log())
        assert job.wait() == -signal.SIGKILL


def test_start_returns(site, enter):
    job = site.start([*enter, PYTHON, "-c", "import rankwatch; rankwatch.start()"])
    assert job.wait() == 0


def test_a_service_starts_and_leaves_with_a_read_under_way(site, enter):
    agent = site.start([*enter, *RANKWATCH, "agent"])
    until(site.is_up)
    assert site.get("/").status == 200  # it gives up on the list of incidents
    agent.process.send_signal(signal.SIGTERM)
    assert agent.wait() == 0


def test_the_doctor_names_the_directories(site, enter):
    targets = site.incidents / "targets"
    doctor = site.start([*enter, *RANKWATCH, "doctor", "--json", f"--targets-dir={targets}"])
    assert doctor.wait() == 1
    found = {check["name"]: check["detail"] for check in json.loads(doctor.output)}
    assert found["incidents"] == f"{site.incidents} does not answer"
    assert found["targets"] == f"{targets} does not answer"
