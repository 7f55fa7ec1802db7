"""Seeded training jobs for the model of NCCL, parallel in tensors, data, pipeline and experts."""

import itertools
import random
from typing import NamedTuple

from tests.standin.model.cluster import Cluster, CudaError
from tests.standin.model.process import Process

FOREVER = 1e9
STEP_SECONDS = 0.5
_RELEASES = [(2, 9), (2, 13), (2, 16)]


class Step(NamedTuple):
    """One call of the script. ``kind`` is its function, and ``peers`` are the ranks it needs."""

    kind: str
    axis: str = "world"
    peers: tuple = ()
    size: int = 8


class Layout:
    """A fault is a rank and an index into its program, in one of the three dicts."""

    def __init__(self, seed, *, most_ranks=32, steps=4, may_block=False):
        self.random = rng = random.Random(seed)
        shapes = itertools.product([1, 2, 3, 4], [1, 2, 4], [1, 2], [1, 2, 4])
        self.shape = rng.choice([s for s in shapes if 3 <= s[0] * s[1] * s[2] * s[3] <= most_ranks])
        self.release = rng.choice(_RELEASES)
        self.is_eager = self.release >= (2, 15) or rng.random() < 0.5
        self.is_timed, self.is_batched, self.is_sharded, self.syncs, self.gathers_unevenly = (
            rng.random() < 0.5 for _ in range(5)
        )
        self.is_blocking = may_block and self.release < (2, 15) and rng.random() < 0.25
        self.size = len(places := list(itertools.product(*map(range, self.shape))))
        self.groups = {"world": [tuple(range(self.size))]}
        for index, axis in enumerate(["pp", "dp", "ep", "tp"]):
            lines = {}
            for rank, place in enumerate(places):
                lines.setdefault(place[:index] + place[index + 1 :], []).append(rank)
            if self.shape[index] > 1:
                self.groups[axis] = list(map(tuple, lines.values()))
        self.programs = [list(self._step(rank)) * steps for rank in range(self.size)]
        self.stops, self.hung_kernels, self.wrong_sizes = {}, {}, {}
        self.calls_from_cpp = False
        """Whether no frame shows its collectives, as in DDP's constructor."""
        self.at = [None] * self.size
        """The call that each rank is in."""
        self.cluster = Cluster()
        env = {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_NCCL_ENABLE_TIMING": str(+self.is_timed)}
        env["TORCH_NCCL_BLOCKING_WAIT"] = str(+self.is_blocking)
        self.processes = [Process(self.cluster, r, self.release, env) for r in range(self.size)]
        self._scripts = [self._script(process) for process in self.processes]
        self._seed = seed

    def __str__(self):
        flags = [name for name, value in vars(self).items() if value is True]
        faults = {
            name: {rank: (index, self.programs[rank][index]) for rank, index in found.items()}
            for name in ("stops", "hung_kernels", "wrong_sizes")
            if (found := getattr(self, name))
        }
        return f"seed {self._seed}: {self.release}, pp dp ep tp {self.shape}, {flags}, {faults}"

    def pick(self, fits=lambda step: True, *, in_steps=(1, 2)):
        """A rank, and the index of a call that it makes in one of those training steps."""
        found = [
            (rank, number * len(steps) + index)
            for rank in range(self.size)
            for steps in [list(self._step(rank))]
            for number, (index, step) in itertools.product(in_steps, enumerate(steps))
            if step.peers and fits(step)
        ]
        return self.random.choice(found)

    def advance(self, now):
        """Let every CPU and GPU go as far as it can, and then the watchdogs tick."""
        self.cluster.advance(now)
        for _ in range(4):
            for script in self._scripts:
                next(script, None)
            self.cluster.advance(now)
        for process in self.processes:
            process.watch()

    def run_for(self, seconds):
        for _ in range(round(seconds / 0.1)):
            self.advance(self.cluster.now + 0.1)

    def members(self, rank, axis):
        return next((ranks for ranks in self.groups.get(axis, ()) if rank in ranks), ())

    def _step(self, rank):
        def collectives(axis, *kinds):
            members = self.members(rank, axis)
            return [Step(kind, axis, members) for kind in kinds if members]

        def message(kind, offset):
            stages = self.members(rank, "pp")
            if stages and 0 <= stages.index(rank) + offset < len(stages):
                yield Step(kind, "pp", (stages[stages.index(rank) + offset],))

        yield Step("load_batch")
        yield from collectives("pp", "all_reduce")  # a batch may not be a group's first call
        for direction in (1, 1, -1, -1):  # two microbatches, forward and then backward
            yield from message("recv", -direction)
            yield from collectives("dp", *["_all_gather_base"] * self.is_sharded)
            yield from collectives("tp", "_all_gather_base", "_reduce_scatter_base")
            yield from collectives("ep", "all_to_all", "all_to_all")
            yield from message("send", direction)
        yield from collectives("dp", "_reduce_scatter_base" if self.is_sharded else "all_reduce")
        yield from collectives("world", "all_gather" if self.gathers_unevenly else "all_reduce")
        yield from [Step("synchronize")] * self.syncs

    def _script(self, process):
        rank, groups, names = process.rank, {}, itertools.count()
        for axis, siblings in self.groups.items():
            # DeviceMesh splits a bound group, and before torch 2.10 the siblings share a name.
            is_split = self.is_eager and axis != "world" and self.release < (2, 10)
            for ranks in [self.members(rank, axis)] if is_split else siblings:
                desc, device = axis.replace("world", "default_pg"), rank if self.is_eager else None
                made = yield from process.new_group(str(next(names)), desc, ranks, 600, device)
                groups[axis] = made or groups.get(axis)
        try:
            for index, step in enumerate(self.programs[rank]):
                while self.stops.get(rank) == index:
                    self.at[rank] = Step("load_batch")
                    yield
                self.at[rank] = step
                if self.hung_kernels.get(rank) == index:
                    yield from process.compute(FOREVER)
                size = step.size + (self.wrong_sizes.get(rank) == index)
                yield from self._call(process, groups[step.axis], step, size)
            self.at[rank] = Step("synchronize")
            yield from process.gpu.synchronize(all_streams=True)
        except CudaError:
            return
        self.at[rank] = Step("finished")

    def _call(self, process, group, step, size):
        tensor = (size,), "Float"
        caller = {"frames": [{"name": "train", "filename": "/jobs/train.py", "line": 20}]}
        if step.kind == "load_batch":
            until = self.cluster.now + STEP_SECONDS
            while self.cluster.now < until:
                yield
        elif step.kind == "synchronize":
            yield from process.gpu.synchronize(all_streams=False)
        elif step.kind in ("send", "recv"):
            messages = [(step.kind, step.peers[0], tensor)]
            yield from group.wait(
                (yield from group.p2p(messages, caller, is_batch=self.is_batched))
            )
        elif step.kind == "all_gather":
            outputs = [((size + n,), "Float") for n in range(len(step.peers))]
            yield from group.uneven_all_gather(outputs, caller)
        else:
            is_async = step.axis == "dp"
            call = group.collective(step.kind, [tensor], [tensor], caller, is_async=is_async)
            yield from group.wait((yield from call))
