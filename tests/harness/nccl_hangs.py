"""Hung 16-rank NCCL jobs with known answers, as the older backend dumps their unfinished entries.

Two are simulated here, and two were recorded on GPUs by a third party. The tests of the recorded
ones skip where those files are absent.
"""

import pickle
from dataclasses import dataclass

from tests.harness import needs
from tests.harness.simulation import Simulation

SIZE = 16
_NCCL_VERSION = "2.28.9"
_ENQUEUED_AHEAD = 12


@dataclass(frozen=True)
class Hang:
    name: str
    culprits: dict
    group: str
    """A group in which rank 0 has an operation pending."""
    timeout: int
    nccl_version: str

    def __str__(self):
        return self.name


class RecordedHang(Hang):
    def folder(self, scratch):
        return needs.recordings(f"dumps/nccl/{self.name}")


class SimulatedHang(Hang):
    def folder(self, scratch):
        folder = scratch / self.name
        folder.mkdir()
        for rank, dump in _dumps(self.culprits).items():
            (folder / f"_dump_{rank}").write_bytes(pickle.dumps(dump, protocol=2))
        return folder


STALLED_GPU = SimulatedHang("stalled_gpu", {5: "device", 10: "device"}, "1", 600, _NCCL_VERSION)
ABSENT_RANK = SimulatedHang("absent_rank", {6: "absent", 11: "absent"}, "1", 600, _NCCL_VERSION)
GPU_ERROR = RecordedHang("gpu_error_1st", {12: "device", 14: "device"}, "35", 180, "2.27.3")
LOCK_GIL = RecordedHang("lock_gil_1st", {9: "absent", 14: "absent"}, "35", 180, "2.27.3")
HANGS = [STALLED_GPU, ABSENT_RANK, GPU_ERROR, LOCK_GIL]


def load(folder, rank):
    return pickle.loads((folder / f"_dump_{rank}").read_bytes())


def _dumps(culprits):
    # With four ranks in a tensor group, no verdict rests on a single peer's dump.
    job = Simulation(tp=4, dp=2, pp=2, steps=5)
    # The culprits stop in the third step, before the reduce-scatter of its forward pass. They are
    # in different replicas, so that neither keeps the other from getting there.
    for rank in culprits:
        program = job.programs[rank]
        scatters = [i for i, op in enumerate(program) if op.name == "_reduce_scatter_base"]
        job.stops[rank] = scatters[4]
    job.run()
    # A stalled GPU never reports the all-gather before that, and its CPU goes on enqueuing.
    stalled = {rank for rank, cause in culprits.items() if cause == "device"}
    for rank in stalled:
        del job.stops[rank]
    dumps = {
        rank: job.dump(rank, "nccl", ahead=_ENQUEUED_AHEAD, unreported=rank in stalled)
        for rank in range(SIZE)
    }
    # Each peer has a stream of its own, so a send can be pending when later ones have finished.
    if stalled:
        finished = [e for e in dumps[0]["entries"] if e["is_p2p"] and e["retired"]]
        finished[-3].update(state="scheduled", retired=False)
    return {rank: _as_dumped_on_timeout(dump) for rank, dump in dumps.items()}


def _as_dumped_on_timeout(dump):
    """Format 2.9 with unfinished entries only, without frames and with timing off."""
    untimed = {"time_discovered_started_ns": None, "time_discovered_completed_ns": None}
    entries = [
        {key: value for key, value in entry.items() if key != "frames"} | untimed
        for entry in dump["entries"]
        if not entry["retired"]
    ]
    status = {
        pg_id: line | {"last_started_collective": -1} for pg_id, line in dump["pg_status"].items()
    }
    header = {"version": "2.9", "nccl_version": _NCCL_VERSION, "pg_config": dump["pg_config"]}
    return header | {"pg_status": status} | ({"entries": entries} if entries else {})
