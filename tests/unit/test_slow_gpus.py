"""How real agents join the durations of collectives to scripted samples of stacks."""

import pytest

from rankwatch.agent.performance import slow_gpus
from rankwatch.agent.workers.worker import Worker
from rankwatch.diagnosis.run_ahead import GpuWaits
from tests.harness.paced import pace
from tests.harness.timed_jobs import MESH, reduced, slowed, tensor_parallel
from tests.unit.test_slow_jobs import scores, verdict

A_FIFTH = pytest.approx(0.2, rel=0.2)
NOBODY = dict.fromkeys(range(4), 0)


def timed(factors, steps=16):
    return reduced(slowed(MESH, tensor_parallel, lambda _: factors, steps=steps).dumps())


@pytest.fixture
def durations(monkeypatch):
    """What the agents have read. In these, rank 2 comes last."""
    found = timed({2: 1.25})
    monkeypatch.setattr(Worker, "durations", lambda worker: found.get(worker.info.rank))
    return found


def reasons(job):
    return {one["rank"]: one["activity"] for one in verdict(job)["stragglers"]}


def test_a_slow_gpu_on_another_host_is_named_until_it_recovers(start_job, durations):
    job = start_job(hosts=2, kind="device")
    pace(job, lambda *_: {"compute": 0.1, "gpu": 0.4})
    job.run_for(36)
    assert (scores(job), reasons(job)) == (NOBODY | {2: A_FIFTH}, {2: "gpu"})
    assert verdict(job)["summary"].endswith("on its GPU")
    durations |= timed({}, steps=20)
    job.run_for(12)
    assert (scores(job), reasons(job)) == (NOBODY, {})


def test_a_rank_whose_stack_explains_it_is_never_said_to_have_a_slow_gpu(start_job, durations):
    job, is_slow = start_job(kind="device"), True
    pace(job, lambda rank, _: {"input": 0.1 * (rank == 2 and is_slow), "gpu": 0.4})
    assert job.seconds_until(lambda: "straggler" in job.triggers()) < 45
    assert reasons(job) == {2: "input"}
    is_slow = False
    job.run_for(27)
    assert scores(job) == NOBODY


@pytest.mark.parametrize("reason", ["gpu", "input"])
def test_where_the_cpu_runs_ahead_only_durations_give_scores(start_job, durations, reason):
    job, kept = start_job(kind="device"), dict(durations)
    durations.clear()
    loading = 0.3 * (reason == "input")
    pace(job, lambda rank, _: {"input": (own := loading * (rank == 2)), "compute": 0.5 - own})
    job.run_for(33)
    assert not scores(job)
    assert "use --gpu-timing" in job.hosts[0].get("/metrics")
    durations |= kept
    job.run_for(10)
    assert (scores(job), reasons(job)) == (NOBODY | {2: A_FIFTH}, {2: reason})


@pytest.mark.parametrize(("work", "named"), [("compute", {}), ("input", {2: "input", 3: "input"})])
def test_no_rank_is_slow_because_only_its_peers_read_the_loss(start_job, work, named):
    job = start_job(kind="device")
    pace(job, lambda rank, _: {"extra": 0.2, work if rank > 1 else "gpu": 0.3})
    job.run_for(36)
    assert (reasons(job), bool(scores(job))) == (named, bool(named))


def test_durations_are_sent_once_to_each_leader():
    latest = timed({})
    known = slow_gpus.SlowGpus().add(slow_gpus.to_report(latest, {}), 0, 10)
    again = slow_gpus.to_report(latest, known)
    assert again == dict.fromkeys(range(4))
    known_to_the_next = slow_gpus.SlowGpus().add(again, 3, 10)
    assert slow_gpus.to_report(latest, known_to_the_next) == latest


def test_a_chance_suspicion_of_its_stack_does_not_end_a_slow_gpus_score():
    gpus = slow_gpus.SlowGpus()
    gpus.add(timed({2: 1.25}), 0, 10)
    for undecided, expected in [({2}, {}), ((), {2: A_FIFTH}), ({2}, {2: A_FIFTH})]:
        gpus.update(NOBODY, undecided, 5, 10)
        assert gpus.scores == expected
    gpus.update(NOBODY, (), 11, 10)
    assert not gpus.scores


@pytest.mark.parametrize(("loading", "loss"), [(0.05, 0), (0.2, 1 - 1.6 / 2.16)])
def test_a_loader_costs_only_what_the_work_queued_on_the_gpu_does_not_hide(
    start_job, loading, loss
):
    """The GPU takes 0.16 s for a step, and the script waits for it in every tenth."""
    job = start_job(kind="device")
    ten_steps = max(10 * loading + 0.16, loading + 1.6)

    def work(rank, _):
        own = 10 * loading * (rank == 2)
        return {"input": own, "gpu": ten_steps - own}

    pace(job, work, counts_as=10)
    job.run_for(55)
    assert scores(job) == NOBODY | {2: pytest.approx(loss, rel=0.2)}


@pytest.mark.parametrize(
    ("steps", "apart"),
    [
        (range(0, 90, 10), 1),
        (range(3, 130, 10), 10),
        ([*range(0, 150, 10), 155, *range(160, 400, 20)], 10),
        ([3 * n + n * n % 5 for n in range(30)], 1),
    ],
    ids=["too few", "logs", "saves in between", "waits in every step"],
)
def test_the_steps_between_waits_for_the_gpu(steps, apart):
    waits = GpuWaits()
    for step in sorted([*steps] * 2):
        waits.observe(step)
    assert waits.steps_apart() == apart
