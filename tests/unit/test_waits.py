"""A group with two backends, whose timeouts do not count from the same moment."""

from types import SimpleNamespace

import pytest

from rankwatch.agent.metrics import job_metrics
from rankwatch.agent.recorders.activity import Activity, combine
from rankwatch.agent.workers.view import GroupView, Progress
from rankwatch.catalogue import HOST_TIME_LEFT
from rankwatch.records.journal import Backend, Group

GROUP = Group(1, "0", ((0, 2, 1),), (Backend("gloo", 600), Backend("nccl", 600)))


def worker(**ages):
    parts = {name: Activity(int(age > 0), oldest=age) for name, age in ages.items()}
    view = GroupView(GROUP, combine(parts), 120)
    info, progress = SimpleNamespace(run="llm"), Progress(120, last_progress=0.1)
    return SimpleNamespace(info=info, exported_groups=[view], progress=progress)


@pytest.mark.parametrize(
    ("workers", "backend"),
    [
        ([worker(gloo=0, nccl=500)], "nccl"),
        ([worker(gloo=500, nccl=3)], "gloo"),
        ([worker(gloo=0, nccl=3), worker(gloo=500, nccl=0)], "gloo"),
    ],
)
def test_the_time_left_names_the_backend_that_runs_out_of_it(workers, backend):
    found = [rest for metric, *rest in job_metrics.waits(workers) if metric is HOST_TIME_LEFT]
    assert found == [[("llm", "0", backend), 100]]


def test_an_unread_recorder_hides_idleness_but_not_a_wait():
    assert combine({"gloo": Activity(), "nccl": None}) is None
    found = combine({"gloo": Activity(2, 7, 30.0), "nccl": None})
    assert found == Activity(2, None, 30.0, backend="gloo")
