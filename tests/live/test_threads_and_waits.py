"""Progress by thread, and waits that no recorder shows."""

import pytest

from tests.harness import needs
from tests.harness.client import blame
from tests.harness.site import together
from tests.harness.waiting import becomes, until

THREADS = """
import threading
control = dist.new_group()

def heartbeat():
    while True:
        dist.all_reduce(torch.ones(1), group=control)
        time.sleep(0.05)

def in_thread(function):
    threading.Thread(target=function, daemon=True).start()
"""


@pytest.fixture
def ranks(site):
    needs.torch_at_least(2, 10)
    found = site.joined_puppets(3, "--stuck-after=5s")
    together(found, THREADS)
    together(found, "dist.barrier()")
    return found


def named(site):
    return site.metrics().label_by_rank("site", "torch_job_culprit_info")


def waited(site, rank):
    return site.metrics().value("torch_worker_last_progress_seconds", rank=rank) or 0


def test_a_heartbeat_hides_no_hang_that_comes_before_the_first_step(site, ranks):
    together(ranks, "in_thread(heartbeat)")
    ranks[1].begin("\n\ntime.sleep(3600)")
    for rank in (ranks[0], ranks[2]):
        rank.begin("dist.barrier()")
    becomes(lambda: named(site), {1: "train.py:3"})


def test_a_listening_thread_raises_no_hang_while_nobody_trains(site, ranks):
    ranks[1].do("in_thread(lambda: dist.broadcast(torch.ones(1), 0, group=control))")
    until(lambda: site.metrics().in_flight(1))
    together(ranks, "dist.barrier()")
    becomes(site.states, dict.fromkeys(range(3), "idle"))
    verdict = until(lambda: (found := site.verdict())["cause"] and found)
    assert (verdict["cause"], verdict["culprits"]) == ("idle", [])
    assert site.metrics().value("torch_host_collective_stalled_seconds") == 0


def test_a_thread_that_has_taken_the_training_over_is_followed(site, ranks):
    code = """
        def train():
            for step in range(10**6):
                if step == 30 and dist.get_rank() == 2:
                    time.sleep(3600)
                dist.all_reduce(torch.ones(1), group=control)
                time.sleep(0.05)
        in_thread(train)
    """
    together(ranks, code)
    becomes(lambda: named(site), {2: "train.py:5"})


def test_a_wait_in_the_store_is_no_hang_until_the_others_stand_still(site, ranks):
    together(ranks, "pair = dist.new_group([0, 1])")
    ranks[2].begin("dist.distributed_c10d._get_default_store().wait(['checkpoint'])")

    def train():
        together(ranks[:2], "dist.barrier(pair)")
        assert named(site) == {}
        assert site.metrics().select("torch_job_stalled_seconds") == []
        return site.states()[2] == "stuck" and waited(site, 2) > 10

    until(train)
    assert "rank 2 waits in a call to the store while" in site.verdict()["summary"]
    ranks[0].begin("dist.barrier(pair)")
    becomes(lambda: blame(site.verdict()), {1: "absent"})


def test_a_rank_in_an_unrecorded_wait_passes_the_blame_on(site, ranks):
    together(ranks, "pair = dist.new_group([0, 1])")
    ranks[0].begin("dist.barrier(pair)")
    ranks[1].begin("dist.recv(torch.ones(1), 2)")
    ranks[2].begin("\ntime.sleep(3600)")
    assert until(lambda: named(site)) == {2: "train.py:2"}


def test_a_loop_that_polls_the_store_is_a_wait(site, ranks):
    together(ranks, "store = dist.distributed_c10d._get_default_store()")
    site.script(
        "import time\ndef wait(store):\n while not store.check(['go']): time.sleep(0.5)", "go.py"
    )
    for rank in ranks[1:]:
        rank.begin("sys.path.insert(0, os.getcwd()); import go; go.wait(store)")
    ranks[0].begin("time.sleep(3600)")
    becomes(lambda: named(site), {0: "train.py:1"})


def test_a_monitored_barrier_names_the_rank_that_is_somewhere_else(site, ranks):
    for rank in ranks[:2]:
        rank.begin("dist.monitored_barrier(timeout=timedelta(seconds=600))")
    ranks[2].begin("time.sleep(3600)")
    becomes(lambda: named(site), {2: "train.py:1"})
    assert 500 < site.metrics().value("torch_job_time_left_seconds") < 600
    assert "-stuck-" in until(site.saved)[-1].name


def test_overlapping_groups_of_one_name_blame_the_minority(site, ranks):
    for rank in ranks:
        rank.begin(f"dist.barrier(dist.new_group({[0, 1] if rank.rank == 0 else [0, 1, 2]}))")
    becomes(lambda: blame(site.verdict()), {0: "mismatch"})
    assert "rank 0 gave 0-1 in" in site.verdict()["summary"]
