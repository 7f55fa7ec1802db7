"""Agents of release 0.1.0 still get their stragglers from a later agent that leads their job."""

import msgspec
import pytest

from rankwatch.agent.performance.released_ranking import Ranker, Report


def report(waited):
    loads = {rank: [[thirds, [400.0] * 3]] for rank, thirds in waited.items()}
    return msgspec.convert({"loads": loads}, Report)


@pytest.mark.parametrize(
    ("thirds", "slowest"),
    [
        ([0.1, 0.1, 0.1], {3: pytest.approx(0.2)}),
        ([0.28, 0.29, 0.3], {}),
        ([0.0, 0.0, 0.3], {}),
    ],
)
def test_the_ranks_of_all_such_hosts_are_compared(thirds, slowest):
    ranker = Ranker()
    ranker.add(report({0: [0.3] * 3, 1: [0.3] * 3}), now=0, max_age=8)
    found = ranker.add(report({2: [0.3] * 3, 3: thirds}), now=3, max_age=8)
    assert found.slowest == slowest
    assert [(usual.waited, usual.ranks) for usual in found.typical] == [((0.3, 0.3, 0.3), 4)]


def test_a_host_that_no_longer_reports_is_forgotten():
    ranker = Ranker()
    assert ranker.add(report({0: [0.3] * 3, 1: [0.1] * 3}), now=0, max_age=8).slowest
    assert not ranker.add(report({2: [0.3] * 3, 3: [0.3] * 3}), now=9, max_age=8).slowest
