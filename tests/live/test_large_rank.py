"""One real rank of 16,384, whose peers torch's fake backend plays."""

import pytest

from tests.harness.large_rank import LAYOUTS, LargeRank, missing_features, start_two
from tests.harness.waiting import becomes, until

COUNT_SCANS = """
from rankwatch.probe.groups import GroupWatch
scans, scan = [], GroupWatch.scan
GroupWatch.scan = lambda *args, **more: (scans.append(1), scan(*args, **more))
"""


def test_only_the_groups_that_a_rank_is_in_cost_it_anything(site):
    rank = LargeRank(site, "Megatron", 16_384)
    rank.puppet.do(COUNT_SCANS)
    rank.set_up()
    scans, own = rank.puppet.do("result = len(scans), len(groups)")
    assert own <= scans <= 2 * own  # the probe's thread may notice a group first
    becomes(lambda: sizes(site), {1, 8, 16, 128, 1024, 16_384})


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_has_steps_time_by_activity_and_a_score(site, layout):
    for rank in start_two(site, layout, 16_384):
        rank.puppet.begin("train(1e6)")
    until(site.is_up)
    # With two ranks to a host the job has 8,192 agents, so each reports only every 82 s.
    until(lambda: not missing_features(site.metrics()), 200, every=1)


def sizes(site):
    return {
        int(found.labels["size"]) for found in site.metrics().select("torch_process_group_info")
    }
