"""The parts that tell what slows a job: activities, rhythm, stragglers, uneven work, the norm."""

import random

import pytest

from rankwatch.agent.performance.norm import ACCEPTED_AFTER, Norm
from rankwatch.agent.performance.ranking import Ranker, Report
from rankwatch.agent.workers.steps import Rhythm
from rankwatch.diagnosis import stragglers, uneven
from rankwatch.diagnosis.stragglers import Stretch
from rankwatch.diagnosis.uneven import StepWait, StepWaits
from rankwatch.records import activities
from rankwatch.records.replies import Frame
from rankwatch.records.snapshot import Site

SCRIPT = Frame("train", "/jobs/train.py", 9)


def in_torch(function, file):
    return Frame(function, f"/site-packages/torch/{file}", 1), SCRIPT


LOADER = in_torch("__next__", "utils/data/dataloader.py")
BACKWARD = in_torch("_engine_run_backward", "autograd/graph.py")
REDUCE = in_torch("all_reduce", "distributed/distributed_c10d.py")


@pytest.mark.parametrize(
    ("stacks", "line", "how", "activity"),
    [
        ([LOADER], "", "asleep", "input"),
        ([REDUCE], "work.wait()", "", "wait"),
        ([in_torch("save", "serialization.py")], "", "", "checkpoint"),
        ([BACKWARD], "", "", "other"),
        ([BACKWARD], "", "asleep", "wait"),
        ([(SCRIPT,)], "total += loss.item()", "gpu", "gpu"),
        ([(SCRIPT,)], "total += loss.item()", "", "other"),
        ([(SCRIPT, *LOADER)], "batch = batch.to(device)", "gpu", "other"),
        ([(SCRIPT,)], "time.sleep(1)", "", "other"),
    ],
)
def test_a_stack_shows_an_activity(stacks, line, how, activity):
    seen = activities.of_stacks(stacks, line, is_asleep=how == "asleep", uses_gpu=how == "gpu")
    assert seen.activity == activity


def test_the_rhythm_is_the_calls_of_a_step_despite_one_that_logs_now_and_then():
    rhythm, chance, step = Rhythm(), random.Random(0), 0
    for _ in range(60):
        step += chance.randint(1, 4)
        place = chance.randrange(3)
        rhythm.observe((place,), 7 * step + 2 * place + step // 100)
    assert rhythm.calls_per_step == 7


def sampled(shares, chance, samples=80):
    """A rank's load after stretches of 2 s in which it truly waited these shares, newest first."""
    held = (sum(chance.random() < share for _ in range(samples)) / samples for share in shares)
    return stragglers.load([Stretch(2, 2 * share, 4 / samples) for share in held], ())


def scores(shares_by_rank, seed=0, samples=80):
    chance = random.Random(seed)
    loads = [sampled(shares, chance, samples) for shares in shares_by_rank]
    usual = stragglers.typical(loads)
    return [stragglers.judge(load, usual, was_named=False).score for load in loads]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_stragglers_score_is_what_its_peers_wait_beyond_it(ranks):
    found = scores([[0.02] * 12] + [[0.22] * 12] * (ranks - 1))
    assert found == [pytest.approx(0.2, rel=0.2)] + [0] * (ranks - 1)


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_chance_names_nobody_in_a_large_job_that_is_sampled_rarely(share):
    assert not any(scores([[share] * 24] * 400, samples=6))


def test_one_burst_of_lateness_names_nobody():
    assert not any(scores([[0.0] * 12, *[[0.6] * 5 + [0.0] * 7] * 3]))


def test_a_rank_that_has_recovered_is_no_longer_named():
    assert not any(scores([[0.0] * 72, *[[0.0] * 6 + [0.3] * 66] * 3]))


def test_weak_hints_cost_a_healthy_job_little_close_sampling():
    ranker, chance, rounds = Ranker(), random.Random(0), []
    for now in range(0, 3000, 3):
        loads = {rank: sampled([0.4] * 12, chance, samples=6) for rank in range(2)}
        rounds.append(bool(ranker.add(Report(loads, can_be_surveyed=False), now, 7.5).closely))
    assert 0 < sum(rounds) / len(rounds) < 0.02


def test_hot_spots_are_the_lines_where_its_peers_spend_less():
    forward, decode = Site("forward", "/jobs/train.py", 3), Site("decode", "/jobs/data.py", 8)
    peers = [{forward: 0.7}, {forward: 0.68, decode: 0.02}]
    (spot,) = stragglers.hot_spots({forward: 0.7, decode: 0.3}, peers)
    assert (spot.site, spot.share, spot.peers_share) == ("data.py:8", 0.3, 0.01)


def uneven_loss(waits, ranks=32):
    chance, steps = random.Random(0), []
    for step in range(48):
        merged = None
        for rank in range(ranks):
            share = waits(step, rank)
            halves = (sum(chance.random() < share for _ in range(20)) / 20 for _ in range(2))
            own = StepWaits.of(StepWait(step, 1.0, *halves))
            merged = merged.merge(own) if merged else own
        steps.append(merged)
    return uneven.lost(steps)


def test_noise_among_many_ranks_is_not_uneven_work():
    assert uneven_loss(lambda step, rank: 0.4) == 0


def test_uneven_work_is_the_wait_for_each_steps_last_rank():
    lost = uneven_loss(lambda step, rank: 0 if step % 32 == rank else 0.4)
    assert lost == pytest.approx(0.4, rel=0.1)


class Paced:
    def __init__(self):
        self.norm, self.now, self.steps, self.was_slow = Norm(), 0.0, 0, False

    def train(self, seconds, step):
        ends, per_lap = self.now + seconds, max(round(3 / step), 1)
        while self.now < ends:
            self.now, self.steps = self.now + per_lap * step, self.steps + per_lap
            self.norm.observe(self.now, self.steps, ())
            self.was_slow |= bool(self.norm.slowdown)


def test_warm_up_evaluations_and_a_faster_pace_do_not_make_a_job_slow():
    job = Paced()
    job.train(30, step=15)
    for _ in range(5):
        job.train(40, step=0.5)
        job.train(200, step=200)
    job.train(200, step=0.4)
    assert not job.was_slow


def test_a_slow_job_stays_slow_until_it_recovers_or_an_hour_has_passed():
    job = Paced()
    job.train(200, step=0.5)
    job.train(1000, step=0.6)
    assert job.norm.slowdown.ratio == pytest.approx(0.2)
    job.train(60, step=0.5)
    assert not job.norm.slowdown
    job.train(ACCEPTED_AFTER + 200, step=0.6)
    assert (job.norm.slowdown, job.norm.usual_step) == (None, pytest.approx(0.6))
