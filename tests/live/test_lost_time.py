"""Lost time of real jobs. ``benchmarks/lost_time.py`` measures how exact it is."""

import functools
import shutil

import pytest

from tests.harness import hosts
from tests.harness.grafana import grafana, url
from tests.harness.losses import COUNTED, LosingJob
from tests.harness.monitoring import monitoring
from tests.harness.site import PUPPET, PYTHON
from tests.harness.training import alone
from tests.harness.waiting import becomes, until

pytestmark = pytest.mark.slow
TRAIN = ["train", [], 3]
SECONDS = 3600 / 2
"""Of a job with two ranks, in one GPU-hour."""


def test_the_dashboards_show_what_two_launches_on_two_hosts_have_lost(site, other_site):
    first = [["load", [0], 0], TRAIN, ["checkpoint", [1], 8], TRAIN, TRAIN, ["crash", [1], 0]]
    job = LosingJob([site, other_site], 1, first, [["load", [0], 0], TRAIN, TRAIN])
    with monitoring(site, other_site) as watched, grafana(watched) as browser:
        job.launch("--linger=1s")
        job.wait_for_exit()
        for host in (site, other_site):
            host.kill_all()
            shutil.rmtree(host.runtime)
        job.launch()
        job.wait_for_note("end")
        planted = job.planted()
        assert planted.keys() == {"startup", "checkpoint", "restart"}
        of_job, fleet = browser.open(url("job", run="llm")), browser.open(url("fleet"))
        for board, title in [(of_job, "Where the time went"), (fleet, "GPU-hours lost by cause")]:
            expected = pytest.approx({"input": 0} | planted, abs=3)
            becomes(functools.partial(seconds_by_cause, board, title), expected)
        row = fleet.row("GPU-hours lost by job", Job="llm")
        assert row["GPU-hours"]["value"] * SECONDS == pytest.approx(planted.total(), abs=5)
        (goodput,) = until(lambda: of_job.panel("Goodput"))
        assert goodput["value"] == pytest.approx(1 - planted.total() / job.age, abs=0.1)
        assert until(lambda: of_job.lines("Time lost", "value"))["checkpoint"] > 0
    assert job.counted()[1] <= 1


def seconds_by_cause(board, title):
    """Now and then a sample finds the job in its DataLoader, though no wait is planted there."""
    hours = {row["Cause"]["text"]: row["GPU-hours"]["value"] for row in board.panel(title)}
    return {"input": 0} | {cause: value * SECONDS for cause, value in hours.items()}


@pytest.mark.parametrize("disk", [hosts.small_disk, hosts.hung_mount])
def test_counting_goes_on_and_the_agent_leaves_if_the_shared_disk_is_full_or_hangs(site, disk):
    with disk(site.incidents) as enter:
        if disk is hosts.small_disk:
            site.start([*enter, "dd", "if=/dev/zero", f"of={site.incidents}/big"]).wait()
        unused = f"--incident-dir={site.directory / 'unused'}"  # the job's directory holds
        agent = site.start([*enter, PYTHON, "-m", "rankwatch", "agent", unused])
        until(site.is_up)
        site.run([PYTHON, PUPPET], f"--lost-time-dir={site.incidents}", env=alone())
        (rank,) = site.ranks(1)
        rank.begin(
            "import rankwatch\nwhile True: dist.barrier(); rankwatch.step(); time.sleep(0.1)"
        )
        until(lambda: (site.metrics().value(COUNTED) or 0) > 15)
        if disk is hosts.small_disk:
            until(lambda: "cannot save the job's lost time" in agent.output)
        agent.process.terminate()
        assert agent.wait() == 0
