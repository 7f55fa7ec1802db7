"""Simulated jobs with tensor, data and pipeline parallelism, and the dumps that they would leave.

All ranks follow one global order of operations, so a job without a fault runs to its end. An
operation finishes when it is next for all its participants.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

RECORDERS = ["older-gloo", "hook", "nccl", "nccl-unfinished"]


@dataclass(frozen=True)
class Op:
    number: int
    group: str
    ranks: tuple
    name: str = "all_reduce"
    size: int = 16
    dtype: str = "Float"


@dataclass
class Simulation:
    tp: int
    dp: int
    pp: int
    steps: int = 4
    groups: dict = field(default_factory=dict)
    programs: dict = field(default_factory=dict)
    done: dict = field(default_factory=dict)
    stops: dict = field(default_factory=dict)
    """For a rank that hangs, the number of operations that it gets to issue."""

    def __post_init__(self):
        self.size = self.tp * self.dp * self.pp
        self.programs = {rank: [] for rank in range(self.size)}
        self._numbers = itertools.count()
        grid = {
            coordinates: rank
            for rank, coordinates in enumerate(
                itertools.product(range(self.pp), range(self.dp), range(self.tp))
            )
        }

        def along(axis, desc):
            lines = {}
            for coordinates, rank in grid.items():
                lines.setdefault(coordinates[:axis] + coordinates[axis + 1 :], []).append(rank)
            return {line[0]: self._group(desc, line) for line in lines.values() if line[1:]}

        world = self._group("default_pg", list(range(self.size)))
        pp, dp, tp = along(0, "pp"), along(1, "dp"), along(2, "tp")
        for step in range(self.steps):
            self._collective(world, "all_reduce", 1)
            forward, backward = range(self.pp), reversed(range(self.pp))
            for stage, to in [*((s, s + 1) for s in forward), *((s, s - 1) for s in backward)]:
                for first, group in tp.items():
                    if first // (self.dp * self.tp) == stage:
                        self._collective(group, "_all_gather_base", 8 + step)
                        self._collective(group, "_reduce_scatter_base", 32)
                for group in pp.values() if 0 <= to < self.pp else ():
                    members = self.groups[group][1]
                    self._add(Op(next(self._numbers), group, (members[stage], members[to]), "p2p"))
            for group in dp.values():
                self._collective(group, "all_reduce", 1000)
        self._collective(world, "all_reduce", 1)

    def _group(self, desc, ranks):
        self.groups[str(len(self.groups))] = desc, ranks
        return str(len(self.groups) - 1)

    def _collective(self, group, name, size):
        self._add(Op(next(self._numbers), group, tuple(self.groups[group][1]), name, size))

    def _add(self, op):
        for rank in op.ranks:
            self.programs[rank].append(op)

    def change(self, rank, index, **fields):
        self.programs[rank][index] = replace(self.programs[rank][index], **fields)

    def head(self, rank):
        program, done = self.programs[rank], self.done[rank]
        return program[done] if done < min(len(program), self.stops.get(rank, math.inf)) else None

    def run(self):
        self.done = dict.fromkeys(self.programs, 0)
        moved = True
        while moved:
            moved = False
            for rank in self.programs:
                while (op := self.head(rank)) and all(self.head(r) == op for r in op.ranks):
                    moved = True
                    for participant in op.ranks:
                        self.done[participant] += 1

    def waits_for(self, rank):
        op = self.head(rank)
        heads = {r: self.head(r) for r in op.ranks} if op else {}
        return {r for r, head in heads.items() if head is None or head.number != op.number}

    def dump(self, rank, recorder, ring=2000, ahead=0, unreported=0):
        """Returns the dump that the rank would leave.

        With a device, the CPU enqueues ``ahead`` more operations. A failed device does not report
        its last ``unreported`` completions.
        """
        is_device = recorder.startswith("nccl")
        issued = self.programs[rank][: self.stops.get(rank)][
            : self.done[rank] + 1 + ahead * is_device
        ]
        own = [name for name, (_, ranks) in self.groups.items() if rank in ranks]
        counts = {name: [0, 0] for name in own}
        status, entries = {}, []
        wrapper = {"name": "wrapper", "filename": "site-packages/torch/distributed/c.py", "line": 8}
        frames = {  # shared, as in torch's own pickles
            size: [wrapper, {"name": "train", "filename": "/jobs/train.py", "line": 100 + size}]
            for size in {op.size for op in issued}
        }
        for index, op in enumerate(issued):
            is_done, is_p2p = index < self.done[rank] - unreported, op.name == "p2p"
            count, (desc, members) = counts[op.group], self.groups[op.group]
            count[is_p2p] += 1
            name = op.name
            if is_p2p:
                ends = [members.index(end) for end in op.ranks]
                name = "send {}->{}" if rank == op.ranks[0] else "recv {1}<-{0}"
                name = name.format(*ends)
            number = count[is_p2p] if is_device else sum(count) - (recorder == "hook")
            line = status.setdefault(str(own.index(op.group)), {"last_completed_collective": -1})
            line["last_enqueued_collective"] = number
            if is_done:
                line["last_completed_collective"] = number
            entries.append(
                {
                    "record_id": index,
                    "pg_id": own.index(op.group),
                    "process_group": (op.group, desc),
                    "collective_seq_id": count[0],
                    "p2p_seq_id": count[1],
                    "op_id": sum(count),
                    "profiling_name": f"{'nccl' if is_device else 'gloo'}:{name}",
                    "time_created_ns": 10**18 + (rank * 7919 % 100) * 10**9 + index * 1000,
                    "input_sizes": [[op.size]],
                    "output_sizes": [[op.size]],
                    "input_dtypes": [op.dtype],
                    "output_dtypes": [op.dtype],
                    "state": "completed" if is_done and recorder != "older-gloo" else "scheduled",
                    "retired": is_done,
                    "is_p2p": is_p2p,
                    "timeout_ms": 600_000,
                    "frames": list(frames[op.size]),
                }
            )
        config = {
            n: {"name": n, "desc": self.groups[n][0], "ranks": str(self.groups[n][1])} for n in own
        }
        if recorder == "older-gloo":
            config = {"": {"name": "", "desc": "", "ranks": "[]"}}
        entries = [e for e in entries[-ring:] if recorder != "nccl-unfinished" or not e["retired"]]
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}
