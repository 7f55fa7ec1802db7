"""Jobs whose status is expensive to read: with many past groups, or with a very large one."""

import os
import pickle
import signal

import pytest

from rankwatch.demo.processes import free_port
from tests.harness import needs, standin
from tests.harness.client import blame
from tests.harness.site import together
from tests.harness.waiting import becomes, until

QUIET = "torch_worker_last_progress_seconds"
CHURN = """
for number in range(1000):
    passing = dist.new_group([number % 2])
    if dist.get_rank() == number % 2:
        dist.all_reduce(torch.ones(1), group=passing)
        dist.destroy_process_group(passing)
"""
TRAIN_IN_A_NEW_GROUP = """
import threading
group, stop = dist.new_group(), torch.zeros(1)
def train():
    while True:
        dist.all_reduce(stopping := stop.clone(), group=group)
        if stopping:
            return
        time.sleep(0.05)
(trainer := threading.Thread(target=train)).start()
result = group.group_name
"""
KNOWS_THE_COST = """
from rankwatch.probe import session
result = session._session._worker._status_is_costly
"""
COUNT_CALLS = """
from rankwatch.probe import sources, torch_api
calls = {"dump_status": 0, "names": 0}  # each heartbeat lists the sources' names
def count(module, name):
    original = getattr(module, name)
    def counted(*args):
        calls[name] += 1
        return original(*args)
    setattr(module, name, counted)
count(torch_api, "dump_status"), count(sources, "names")
"""


@pytest.mark.slow
def test_after_many_groups_status_is_read_less_often_and_a_hang_is_still_named(site):
    needs.torch_at_least(2, 8)
    ranks = site.puppets(2, "--stuck-after=20s")
    together(ranks, CHURN)
    name, _ = together(ranks, TRAIN_IN_A_NEW_GROUP)
    until(lambda: site.metrics().value("torch_collectives_completed_total", rank=0, group=name))
    until(lambda: ranks[0].do(KNOWS_THE_COST))
    ranks[0].do(COUNT_CALLS)
    until(lambda: ranks[0].do("result = calls['names']") >= 6)
    calls = ranks[0].do("result = calls")
    assert calls["dump_status"] < calls["names"]
    assert site.states() == {0: "running", 1: "running"}

    together(ranks, "stop += 1; trainer.join()")
    ranks[0].begin("dist.barrier(group)")
    until(lambda: (site.metrics().value(QUIET, rank=0) or 0) > 10)
    os.kill(site.agent_pid(), signal.SIGKILL)
    assert until(lambda: site.metrics().value(QUIET, rank=0)) > 6
    becomes(lambda: site.states().get(0), "stuck")
    becomes(lambda: blame(site.verdict()), {1: "absent"})
    ranks[1].do("dist.barrier(group)")
    becomes(site.states, {0: "running", 1: "running"})


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_a_very_large_groups_status_is_read_without_the_gil(site, backend):
    group_size = 100_000
    waiting = {"process_group": ("0", "default_pg"), "profiling_name": "nccl:all_reduce"}
    waiting |= {"pg_id": 0, "collective_seq_id": 9, "p2p_seq_id": 0, "time_created_ns": 0}
    dump = {
        "pg_config": {"0": {"desc": "default_pg", "ranks": str(list(range(group_size)))}},
        "pg_status": {"0": {"last_enqueued_collective": 9, "last_completed_collective": 8}},
        "entries": [waiting],
    }
    (site.directory / "dump").write_bytes(pickle.dumps(dump))
    position = 0, group_size, free_port()
    standin.replay(site, site.directory / "dump", backend, position, "--stuck-after=15s")

    def reads_by_probe_when_quiet_for(seconds):
        until(lambda: (site.metrics().value(QUIET, rank=0) or 0) > seconds)
        return len(standin.reads(site, "probe"))

    assert reads_by_probe_when_quiet_for(4) >= reads_by_probe_when_quiet_for(9) - 1
    assert site.metrics().in_flight(0) == {"0": 1}
