"""The picture of waits, and the other parts that the pages share."""

import itertools

import pytest

from rankwatch import runbooks
from rankwatch.diagnosis.verdict import Cause, Culprit, Link, Status, Straggler, Verdict
from rankwatch.ranks import to_ranges
from rankwatch.webui import runbook, wait_graph, wording
from rankwatch.webui.verdicts import runbook_for
from tests.unit.snapshots import call, held, in_collective, judged, still


def stuck(cause, culprits, waits):
    links = [Link(to_ranges(a), to_ranges(b), "0", "recv", 1, "recv #1") for a, b in waits]
    named = tuple(Culprit(rank, cause) for rank in culprits)
    return Verdict(status=Status.STUCK, summary="", culprits=named, waits=tuple(links))


def drawn(verdict):
    return [(r.shape, [box.title for box in r.boxes]) for r in wait_graph.draw(verdict).roots]


def test_a_loop_is_in_the_order_of_its_waits_and_each_loop_is_apart():
    waits = [([0], [2]), ([1], [0]), ([2], [1]), ([3], [4]), ([4], [3])]
    assert drawn(stuck(Cause.DEADLOCK, range(5), waits)) == [
        ("loop", ["rank 0", "rank 2", "rank 1"]),
        ("loop", ["rank 3", "rank 4"]),
    ]


@pytest.mark.parametrize("step", [1, -1])
def test_a_ring_longer_than_the_verdicts_list_is_still_one_loop(step):
    waits = [([(rank - step) % 1000], [rank]) for rank in range(200)]
    picture = wait_graph.draw(stuck(Cause.DEADLOCK, range(1000), waits))
    (root,) = picture.roots
    assert (root.shape, len(root.boxes), picture.left_out) == ("loop", 8, 168)
    assert sum(len(box.ranks) for box in root.boxes) == 1000
    first = [min(box.ranks) for box in root.boxes[:-1]]
    assert {(b - a - step) % 1000 for a, b in itertools.pairwise(first)} == {0}


def test_a_deadlock_that_no_recorder_shows_is_a_loop_too():
    verdict = judged(held(0, "send", awaited=[1]), held(1, "send", awaited=[0]))
    ((shape, titles),) = drawn(verdict)
    assert (shape, sorted(titles)) == ("loop", ["rank 0", "rank 1"])


def test_every_waiting_rank_is_drawn_once_whatever_it_called():
    def ranks(boxes):
        return [rank for box in boxes for rank in [*box.ranks, *ranks(box.behind)]]

    calls = [call(), call(size=8), call("broadcast")]
    for made, absent in itertools.product(itertools.product(calls, repeat=3), (0, 1)):
        waiting = [in_collective(rank, made=one) for rank, one in enumerate(made)]
        roots = wait_graph.draw(judged(*waiting, *[still(3)] * absent)).roots
        shown = ranks([box for root in roots for box in (*root.boxes, *root.behind)])
        assert sorted(rank for rank in shown if rank < 3) == [0, 1, 2]


def test_a_large_group_with_a_stride_is_drawn():
    verdict = stuck(Cause.ABSENT, [0], [(range(8, 16_000, 8), [0])])
    assert len(wait_graph.draw(verdict).roots[0].behind[0].ranks) == 1999


def test_every_verdicts_runbook_exists():
    culprits = [(), (Culprit(0, Cause.ABSENT),), (Culprit(0, Cause.ABSENT, phase="save"),)]
    slow = [(), (Straggler(0, 1, 1),)]
    names = {
        runbook_for(Verdict(status=status, summary="", cause=cause, culprits=named, stragglers=s))
        for status, cause, named, s in itertools.product(Status, [None, *Cause], culprits, slow)
    }
    assert names - runbooks.every().keys() == {None}


def test_markup_in_a_runbook_stays_text(monkeypatch):
    monkeypatch.setattr(runbooks, "every", lambda: {"Odd": "# A\n\n<b>x</b> [y](javascript:z)"})
    assert runbook.body("Odd", 2) == "<h2>A</h2>\n<p>&lt;b&gt;x&lt;/b&gt; [y](javascript:z)</p>\n"


def test_durations_have_two_units():
    found = [wording.duration(seconds) for seconds in (-1, 59.6, 185, 3601, 7830, 273_600)]
    assert found == ["0 s", "1 min", "3 min 5 s", "1 h", "2 h 10 min", "3 d 4 h"]
