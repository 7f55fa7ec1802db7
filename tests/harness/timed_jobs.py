"""Jobs on the model of NCCL with timing on, whose true loss is known from their running time."""

import pickle
import random

from rankwatch.diagnosis import late_ranks
from rankwatch.records import durations
from rankwatch.records.dump import read_dump
from tests.standin.model.cluster import Cluster
from tests.standin.model.process import Process

ACTIVATION, SCALAR = ((8, 1024, 1024), "Half"), ((1,), "Float")
MESH = {"tp": [[0, 1], [2, 3]], "dp": [[0, 2], [1, 3]]}


class TimedJob:
    """``groups`` has each axis's lists of members. ``step`` is a generator function, which gets
    the rank and the step's number and makes one step's calls."""

    def __init__(self, groups, step, *, steps=30, release=(2, 13)):
        self.cluster, env = Cluster(transfer_seconds=0.002), {"TORCH_NCCL_ENABLE_TIMING": "1"}
        size = 1 + max(max(ranks) for lists in groups.values() for ranks in lists)
        self.ranks = [TimedRank(Process(self.cluster, n, release, env)) for n in range(size)]
        groups = {"world": [list(range(size))], **groups}
        scripts = [rank.train(groups, step, steps) for rank in self.ranks]
        self.seconds = run(self.cluster, [rank.process for rank in self.ranks], scripts)

    def dumps(self):
        return {rank.rank: rank.process.dump() for rank in self.ranks}


class TimedRank:
    def __init__(self, process):
        self.process, self.rank, self._groups = process, process.rank, {}
        self.random = random.Random(self.rank)

    def train(self, groups, step, steps):
        listed = [(axis, ranks) for axis, lists in groups.items() for ranks in lists]
        for name, (axis, ranks) in enumerate(listed):
            desc = axis.replace("world", "default_pg")
            if made := (yield from self.process.new_group(str(name), desc, ranks, 600, self.rank)):
                self._groups[axis] = made
        for number in range(steps):
            yield from step(self, number)
            yield from self.process.gpu.synchronize(all_streams=True)

    def compute(self, seconds):
        yield from self.process.compute(seconds * self.random.uniform(0.98, 1.02))

    def start(self, axis, tensor=ACTIVATION, op="all_reduce"):
        group = self._groups[axis]
        return (yield from group.collective(op, [tensor], [tensor], {}, is_async=True))

    def wait(self, work):
        yield from work.group.wait(work)

    def all_reduce(self, axis, tensor=ACTIVATION):
        yield from self.wait((yield from self.start(axis, tensor)))

    def message(self, kind, peer):
        sent = self._groups["pp"].p2p([(kind, peer, ACTIVATION)], {}, is_batch=False)
        yield from self.wait((yield from sent))


def bucket(number):
    return ((1 << 20) + number,), "Float"


def tensor_parallel(rank, factor):
    for _ in range(2):
        yield from rank.compute(0.1 * factor)
        yield from rank.all_reduce("tp")
    yield from rank.all_reduce("dp", bucket(0))
    yield from rank.all_reduce("world", SCALAR)


def slowed(groups, program, factors, **more):
    """``factors`` gives the slow ranks of a step, by its number."""
    return TimedJob(groups, lambda r, n: program(r, factors(n).get(r.rank, 1)), **more)


def run(cluster, processes, scripts):
    """From one kernel's end to the next, until the scripts end or hang. Returns the time taken."""
    began, idle = cluster.now, 0
    while scripts and idle < 50:
        scripts = [script for script in scripts if next(script, "ended") != "ended"]
        if cluster.advance(cluster.now):
            idle = 0
        elif (idle := idle + 1) > 1 and cluster.next_end() < began + 1e6:
            idle = 0
            cluster.advance(cluster.next_end())
            for process in processes:
                process.watch()
    for group in (group for process in processes for group in process.groups):
        group.watch()
    return cluster.now - began


def reduced(dumps):
    timed = {r: durations.reduce(read_dump(pickle.dumps(dump)), 300) for r, dump in dumps.items()}
    return {rank: found for rank, found in timed.items() if found}


def named(dumps):
    """The loss to each rank that is named."""
    losses = late_ranks.losses(reduced(dumps))
    return {rank: loss for rank, loss in losses.items() if loss}
