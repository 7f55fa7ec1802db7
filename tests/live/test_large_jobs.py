"""One real agent among hundreds of simulated ones."""

import concurrent.futures

import pytest

from rankwatch.agent.cluster.roster import SEEDS
from rankwatch.ranks import from_ranges
from tests.harness import large_job
from tests.harness.client import blame
from tests.harness.incidents import diagnose, read
from tests.harness.waiting import becomes, until

SIZE = 4000


@pytest.mark.slow
def test_an_agent_that_is_no_seed_learns_the_job_from_one_and_names_the_culprit(site):
    large_job.start(site, SIZE, ahead=SEEDS + 8, delay=0.3)
    culprit = large_job.culprit_of(SIZE)
    until(lambda: site.metrics().select("torch_job_culprit_info", rank=culprit))
    until(lambda: len(site.verdict()["victims"]) == SIZE - 1)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda _: site.verdict(), range(4)))
    assert [blame(verdict) for verdict in verdicts] == [{culprit: "absent"}] * 4
    assert f"on node-{culprit // 8} " in verdicts[0]["summary"]

    (folder,) = until(site.saved)
    kept = {snapshot["rank"] for snapshot in read(folder, "snapshots.json")}
    (left_out,) = read(folder, "incident.json")["missing"]["snapshots"]
    assert (culprit in kept, len(kept)) == (True, 2048)
    assert from_ranges(left_out).isdisjoint(kept)
    assert blame(diagnose(folder)) == {culprit: "absent"}

    simulator = site.started[1].process
    simulator.kill()
    simulator.wait()

    def culprits_and_no_data():
        """If the simulator dies during a diagnosis, only some of its agents have replied."""
        verdict = site.verdict()
        assert blame(verdict) in ({culprit: "absent"}, {})
        return verdict["culprits"], verdict["no_data"]

    becomes(culprits_and_no_data, ([], list(range(8, SIZE))))
