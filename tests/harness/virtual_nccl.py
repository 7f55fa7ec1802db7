"""Real agents around the ranks of a ``Layout``, on a clock that the test moves.

The ranks answer as the probe would, from the model of NCCL and with the probe's own gate.
"""

import asyncio
import json
import pickle
import time

from rankwatch.probe.status_gate import StatusGate
from rankwatch.ranks import to_spans
from tests.harness.virtual import Rank, VirtualJob
from tests.standin.model.recorder import as_json

_C10D = "torch/distributed/distributed_c10d.py"
_FUNCTIONS = {
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
}


class ModelRank(Rank):
    def _begin(self):
        self._model, self._gate, self._announced = (
            self._job.layout.processes[self.rank],
            StatusGate(),
            0,
        )
        is_blocking = self._job.layout.is_blocking
        self.write(
            "recorder", backend=self._backend, kind=self._kind, on=True, is_blocking=is_blocking
        )
        self.announce_groups()

    def announce_groups(self):
        for group in self._model.groups[self._announced :]:
            pg_id = group.uid if self._kind == "device" else None
            backend = {"name": self._backend, "timeout": group.timeout, "pg_id": pg_id}
            known = {"desc": group.desc, "is_default": not group.uid, "backends": [backend]}
            spans = to_spans(group.ranks)
            self.write("group", serial=group.uid, name=group.name, spans=spans, **known)
        self._announced = len(self._model.groups)

    def dump(self, *, entries=True, only_unfinished=False):
        return as_json(self._model.dump(entries, False, only_unfinished)).encode()

    def _probe_reply(self, request, *words):
        if request == "status":
            return self._heartbeat(only_if_still="if-still" in words)
        if request in ("entries", "frames"):
            return {}, {self._backend: pickle.dumps(self._model.dump(frames=request == "frames"))}
        frames, awaited = self._call()
        if request == "introspect":
            return {}, {"found": json.dumps({"awaited": to_spans(awaited)}).encode()}
        frames = [{"name": name, "filename": file, "line": 1} for name, file in frames]
        threads = [{"thread_id": 1, "thread_name": "MainThread", "frames": frames}]
        return {}, {"stacks": json.dumps(threads).encode()}

    def _call(self):
        """Its frames, and the ranks that its arguments name."""
        layout, script = self._job.layout, ("train", "/jobs/train.py")
        step = layout.at[self.rank]
        if step.kind == "load_batch":
            return [("load_batch", "/jobs/train.py")], ()
        if layout.calls_from_cpp:
            return [
                ("_verify_param_shapes", "/site-packages/torch/distributed/utils.py"),
                script,
            ], ()
        if step.kind == "synchronize":
            return [("synchronize", "torch/cuda/__init__.py"), script], ()
        if step.axis == "pp" and len(step.peers) == 1 and layout.is_batched:
            return [("batch_isend_irecv", _C10D), script], layout.members(self.rank, "pp")
        return [(_FUNCTIONS.get(step.kind, step.kind), _C10D), script], step.peers

    def _heartbeat(self, *, only_if_still):
        gate, now = self._gate, time.monotonic()
        gate.observe({group.name: group.sequence_number for group in self._model.groups}, now)
        skips = only_if_still and (self._job.layout.is_blocking or not gate.is_open(now))
        if not skips and (status := self.dump(entries=False)) != self._status:
            self._status, self._status_since = status, now
        header = {
            "unchanged_for": now - max(self._status_since, gate.moved_at),
            "sequence_numbers": gate.numbers,
            "skipped": [self._backend] * skips,
        }
        return header, {} if skips else {self._backend: self._status}


class VirtualNcclJob(VirtualJob):
    rank_type = ModelRank

    def __init__(self, directory, patch, layout, **settings):
        self.layout, self.size = layout, layout.size
        kind = "hook" if layout.release >= (2, 15) else "device"
        super().__init__(directory, patch, kind=kind, **settings)

    async def _train(self):
        while True:
            self.layout.advance(time.time())
            for rank in self.ranks:
                rank.announce_groups()
            await asyncio.sleep(0.1)
