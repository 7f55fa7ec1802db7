"""Lost time, from real agents around scripted ranks."""

import json
import shutil
import signal
import time

import pytest
from msgspec.structs import replace

from rankwatch import proc, runtime
from rankwatch.agent.cluster.client import JobClient
from rankwatch.agent.cluster.roster import Roster
from rankwatch.agent.lost_time.judgement import Judgement
from rankwatch.agent.lost_time.loop import Report
from rankwatch.agent.lost_time.totals import Totals
from rankwatch.agent.transport.channels import Unavailable
from tests.harness.paced import pace
from tests.harness.virtual import STEP, Rank, VirtualJob

LOST, COUNTED = "torch_job_lost_seconds_total", "torch_job_rank_seconds_total"
RANKS = VirtualJob.size
CAUSES = ["startup", "hang", "restart", "checkpoint", "input", "straggler", "uneven"]
FUNCTIONS = {"train": "t.py", "save_checkpoint": "t.py", "next": "torch/utils/data/dataloader.py"}


class SampledRank(Rank):
    """It counts its steps, and each heartbeat brings one sample, of the function ``doing``."""

    doing, _sampled_at = "train", None

    def _probe_reply(self, request, *words):
        header, parts = super()._probe_reply(request, *words)
        if request != "status":
            return header, parts
        now, steps = time.monotonic(), min(len(self.calls), self._job.done)
        if steps:
            header |= {
                "steps": steps,
                "stepped_at": self.calls[steps - 1][1] / 1e9 - time.time() + now,
            }
        seconds, self._sampled_at = now - (self._sampled_at or now), now
        stack = [list(FUNCTIONS).index(self.doing), 1]
        sample = [seconds, 0, now, steps, 0, None, False, [stack]]
        samples = json.dumps([0, list(FUNCTIONS.items()), None, [sample]])
        return header, parts | {runtime.STACK_SAMPLES: samples.encode()}


@pytest.fixture
def start(start_job, monkeypatch):
    monkeypatch.setattr(VirtualJob, "rank_type", SampledRank)
    monkeypatch.setattr(proc, "age", lambda pid: 0.0)
    return lambda **options: start_job(**{"stuck_after": 8, **options})


def lost(*hosts):
    """In seconds of the whole job, from the one host that exports them."""
    (found,) = [one for one in (host.metrics() for host in hosts) if one.select(LOST)]
    seconds = {cause: value / RANKS for cause, value in found.by("cause", LOST).items()}
    assert list(seconds) == CAUSES
    assert sum(seconds.values()) <= found.value(COUNTED) / RANKS + 1e-6
    return seconds | {"counted": found.value(COUNTED) / RANKS}


def only(counted, **seconds):
    return pytest.approx(dict.fromkeys(CAUSES, 0) | seconds | {"counted": counted}, abs=1.6)


def hold(job, seconds, ranks=(3,), doing="train"):
    for rank in ranks:
        job.ranks[rank].trains, job.ranks[rank].doing = False, doing
    job.run_for(seconds)
    for rank in ranks:
        job.ranks[rank].trains, job.ranks[rank].doing = True, "train"


def kill_all(job):
    job.ranks[0].raise_error("ValueError: bad batch")
    for rank in job.ranks[1:]:
        rank.kill(signal.SIGTERM)


def restart(job, starting_for):
    for host in job.hosts:
        job.restart(host)
    for rank in job.ranks:
        rank.trains = False
    job.run_for(starting_for)
    for rank in job.ranks:
        rank.trains = True
    job.run_for(4)


def test_a_hang_counts_from_the_last_progress_once_it_is_known_and_a_short_wait_never(start):
    job = start()
    hold(job, 5)
    job.run_for(3)
    assert lost(*job.hosts) == only(12)
    hold(job, 6)
    assert lost(*job.hosts) == only(13)
    hold(job, 10)
    assert lost(*job.hosts) == only(27, hang=14)
    job.run_for(4)
    assert lost(*job.hosts) == only(32, hang=16)


def test_a_restart_counts_until_the_first_step_and_takes_nothing_from_the_hang(start):
    job = start()
    hold(job, 14)
    kill_all(job)
    job.run_for(5)
    restart(job, 4)
    assert lost(*job.hosts) == only(31, hang=14, restart=9)


def test_an_agent_that_starts_again_during_a_hang_goes_on_where_the_last_left_off(start):
    job = start()
    (host,) = job.hosts
    hold(job, 14)
    before = lost(host)
    host.stop_agent()
    shutil.rmtree(job.lost_time_dir)
    hold(job, 3)
    host.start_agent()
    hold(job, 2)
    assert lost(host)["hang"] >= before["hang"]
    job.run_for(4)
    assert lost(host) == only(27, hang=19)


def test_the_next_leader_goes_on_and_hands_back_what_it_has_counted(start):
    job = start(hosts=2)
    first, second = job.hosts
    hold(job, 12, doing="next")
    job.run_for(3)
    assert lost(first, second) == only(19, hang=12)
    first.stop_agent()
    hold(job, 16)
    job.run_for(3)
    assert lost(second) == only(38, hang=28)
    first.start_agent()
    job.run_for(7)
    assert lost(first) == lost(first, second) == only(45, hang=28)


def test_agents_that_cannot_reach_each_other_do_not_each_begin_a_count(start, monkeypatch):
    async def refuse(*_):
        raise Unavailable("a firewall")

    monkeypatch.setattr(JobClient, "call", refuse)
    job = start(hosts=2)
    job.run_for(5)
    assert lost(*job.hosts) == lost(job.hosts[0]) == only(9)


def test_a_leader_without_rank_0_gets_the_count_from_its_host(start, monkeypatch):
    learn = Roster.learn
    monkeypatch.setattr(
        Roster, "learn", lambda own, peers: learn(own, [replace(p, index=-p.index) for p in peers])
    )
    job = start(hosts=2)
    job.run_for(5)
    assert lost(*job.hosts) == lost(job.hosts[1]) == only(9)


def test_an_older_count_that_turns_up_late_does_not_take_the_same_seconds_again(start):
    job = start(hosts=2)
    job.run_for(2)
    leader = job.hosts[0]
    before = leader.metrics().by("since", COUNTED)
    leader.agent.jobs["llm"].lost_time.answer(Report(Totals("2020-01-01T00:00:00Z", 1e6)))
    job.run_for(2)
    assert leader.metrics().by("since", COUNTED).keys() == before.keys()


def test_a_stragglers_slow_input_counts_once_beside_the_input_that_all_ranks_have(start_job):
    job = start_job(hosts=2)
    pace(job, lambda rank, _: {"input": 0.2 if rank else 0.5, "compute": 0.5})
    job.run_for(45)
    before = lost(*job.hosts)
    job.run_for(45)
    grown = {name: value - before[name] for name, value in lost(*job.hosts).items()}
    shares = {cause: grown[cause] / grown["counted"] for cause in CAUSES if grown[cause]}
    assert shares == pytest.approx({"straggler": 0.3, "input": 0.2}, rel=0.2)


def test_beside_uneven_work_only_a_stall_that_is_too_long_for_a_step_is_input(start, monkeypatch):
    monkeypatch.setattr(Judgement, "is_uneven", True)
    job = start(stuck_after=20)
    for seconds, counted in [(4, 0), (12, 12)]:
        hold(job, seconds, doing="next")
        job.run_for(4)
        assert lost(*job.hosts)["input"] == pytest.approx(counted, abs=1.6)


def test_a_pause_on_any_host_costs_every_rank_once(start):
    job = start(hosts=2)
    for ranks, doing in [([3], "save_checkpoint"), ([0, 1, 2], "save_checkpoint"), ([2], "next")]:
        hold(job, 5, ranks, doing)
        job.run_for(3)
    job.run_for(2)
    assert lost(*job.hosts) == only(30, checkpoint=10, input=5)


@pytest.mark.parametrize(
    ("ending", "gap", "expected"),
    [
        ("fails", 20, only(30, restart=22)),
        ("fails", 1000, only(10, restart=2)),
        ("finishes", 20, only(10, startup=2)),
    ],
)
def test_a_new_launch_goes_on_from_the_shared_directory(start, ending, gap, expected):
    job = start()
    (host,) = job.hosts
    if ending == "fails":
        kill_all(job)
    else:
        for rank in job.ranks:
            rank.write("farewell", at=time.monotonic(), status=0)
            rank.kill(signal.SIGKILL)
    job.run_for(STEP)
    host.stop_agent()
    for path in host.directory.iterdir():
        if path != host.launcher.directory:
            shutil.rmtree(path)
    job.loop.now += gap
    job.run_for(STEP)
    host.start_agent()
    restart(job, 2)
    assert lost(host) == expected
    assert job.incidents() == []
