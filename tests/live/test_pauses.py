"""Waits that are no hang. One job and one Prometheus serve them all."""

import signal

import pytest

from tests.harness import needs
from tests.harness.client import blame
from tests.harness.monitoring import monitoring
from tests.harness.site import together
from tests.harness.waiting import becomes, until

HELPERS = """
import rankwatch, threading
released = threading.Event()
signal.signal(signal.SIGUSR2, lambda *_: released.set())

def hold():
    released.wait()
    released.clear()

class Slow:
    def __reduce__(self):
        hold()
        return int, ()
"""


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture(scope="module")
def watched(site):
    with monitoring(site) as running:
        yield running


@pytest.fixture(scope="module")
def ranks(site, watched):
    needs.torch_at_least(2, 8)
    found = site.joined_puppets(2, "--run=llm", "--stuck-after=6s")
    together(found, HELPERS)
    together(found, "idle_pipeline = dist.new_group(); dist.barrier(idle_pipeline)")
    return found


def firing(watched):
    return {labels["alertname"] for labels, _ in watched.query('ALERTS{alertstate="firing"}')}


def release(ranks, watched):
    ranks[1].signal(signal.SIGUSR2)
    ranks[1].finish()
    ranks[1].do("dist.barrier()")
    ranks[0].finish()
    until(lambda: together(ranks, "dist.barrier()") and not firing(watched))


def test_steps_are_absent_until_the_first_is_counted(site, ranks):
    assert site.metrics().select("torch_worker_steps_total") == []
    ranks[0].do("for _ in range(3): rankwatch.step()")
    becomes(lambda: site.metrics().by("rank", "torch_worker_steps_total"), {0: 3})


@pytest.mark.parametrize(
    ("code", "phase", "source"),
    [
        ("with rankwatch.phase('eval', timeout='1h'): hold()", "eval", "declared"),
        ("torch.save(Slow(), 'model.pt')", "checkpoint", "detected"),
        (
            "torch.compile(lambda x: x + 1, backend=lambda g, _: hold() or g)(torch.ones(1))",
            "compile",
            "detected",
        ),
    ],
)
def test_a_pause_past_the_threshold_only_warns(site, watched, ranks, code, phase, source):
    # Compile once beforehand, to get torch.compile's imports done.
    ranks[1].do("torch.compile(lambda x: x - 1, backend='eager')(torch.ones(1))")
    until(
        lambda: (
            together(ranks, "dist.barrier()") and not site.metrics().select("torch_worker_paused")
        )
    )
    ranks[0].begin("dist.barrier()")
    ranks[1].begin(code)
    becomes(lambda: firing(watched), {"TorchJobPaused"})
    metrics = site.metrics()
    assert metrics.by("rank", "torch_worker_phase", phase=phase, source=source) == {1: 1}
    remaining = metrics.value("torch_worker_phase_remaining_seconds")
    assert 3500 < remaining < 3600 if source == "declared" else remaining is None
    assert site.verdict()["culprits"][0]["phase"] == phase
    release(ranks, watched)
    becomes(lambda: site.metrics().select("torch_worker_phase"), [])
    assert watched.pages() == []


def test_a_declared_phase_is_seen_under_a_held_gil(site, watched, ranks):
    ranks[1].begin("with rankwatch.phase('save'): hold_gil()")
    until(lambda: site.states()[1] == "gil")
    assert site.metrics().label_by_rank("phase", "torch_worker_phase") == {1: "save"}
    ranks[1].release_gil()
    together(ranks, "dist.barrier()")


def test_a_receive_posted_early_and_a_slow_step_make_no_deadlock(site, watched, ranks):
    together(ranks, "dist.barrier()")
    ranks[1].begin("with rankwatch.phase('data'): work = dist.irecv(torch.ones(1), 0); hold()")
    ranks[0].begin("dist.barrier()")
    becomes(lambda: firing(watched), {"TorchJobPaused"})
    assert blame(site.verdict()) == {1: "absent"}
    release(ranks, watched)
    ranks[0].do("dist.send(torch.ones(1), 1)")
    ranks[1].do("work.wait()")
    assert watched.pages() == []


def test_a_phase_past_its_deadline_is_one_page(site, watched, ranks):
    ranks[0].begin("dist.barrier()")
    ranks[1].begin("with rankwatch.phase('save', timeout=9): hold()")
    (alert,) = watched.first_page()["alerts"]
    assert (alert["labels"]["alertname"], alert["labels"]["rank"]) == ("TorchRankCulprit", "1")
    assert site.metrics().reasons() == {1: "overdue"}
    assert "past the deadline of save" in site.verdict()["summary"]
    release(ranks, watched)
    until(lambda: watched.pages("resolved"))
    assert len(watched.pages()) == 1
    expired = "torch_worker_deadlines_expired_total"
    assert site.metrics().by("rank", expired, source="phase", scope="save") == {1: 1}
    assert "-overdue-" in until(site.saved)[-1].name
