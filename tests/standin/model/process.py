"""One rank: its GPU, its groups and their watchdogs, and its recorder."""

import dataclasses
import itertools
import math

from tests.standin.model.cluster import CudaError, Exchange, Kernel
from tests.standin.model.nccl2 import Nccl2Group
from tests.standin.model.older import OlderGroup
from tests.standin.model.recorder import Event, Recorder


class Process:
    def __init__(self, cluster, rank, release, env):
        self.cluster, self.rank, self.release, self.env = cluster, rank, release, env
        self.kind = Nccl2Group if release >= (2, 15) else OlderGroup
        self.gpu, self.recorder = cluster.add_gpu(rank), Recorder(cluster, 0)
        self.groups, self.splits = [], itertools.count()
        self.bound_device = None
        self.cached_event = Event()
        self.is_healthy = True
        self.timeout_dump = None
        self.aborts_at, self.last_words = math.inf, None
        self._watched_at = cluster.now
        self._graphs, self._is_capture_spoiled = [], False

    def new_group(self, name, desc, ranks, timeout, device=None):
        """``_new_process_group_helper``. With a bound device the default group connects at once
        (``eagerConnectSingleDevice``), and every later one is split off it."""
        if not self.groups:
            usual = 2000 if self.release >= (2, 10) else 0
            self.recorder = Recorder(self.cluster, int(self.env.get("TORCH_FR_BUFFER_SIZE", usual)))
            self.bound_device = self.rank if device is None and self.kind.is_eager else device
        is_split = bool(self.groups) and self.bound_device is not None
        if self.rank not in ranks:
            yield from self.groups[0].take_part_in_split() if is_split else ()
            return None
        group = self.kind(self, len(self.groups), name, desc, ranks, timeout)
        if is_split:
            yield from group.split_from(self.groups[0])
        elif self.bound_device is not None:
            yield from group.make_communicator()
        self.groups.append(group)
        return group

    def compute(self, seconds=0.0, *, fails=False):
        yield from self.gpu.launch(Kernel(seconds, fails=fails))

    def call_nccl_directly(self, ranks):
        yield from self.gpu.launch(Kernel(exchanges=(Exchange(("direct",), tuple(ranks), None),)))

    def begin_capture(self):
        self.gpu.capture, self._is_capture_spoiled = [], False

    def end_capture(self):
        self._graphs.append(self.gpu.capture)
        self.gpu.capture = None
        if self._is_capture_spoiled:
            raise CudaError("CUDA error: operation failed due to a previous error during capture")
        return len(self._graphs) - 1

    def replay(self, graph):
        """``CUDAGraph::replay`` launches the kernels, and no process group hears of it."""
        for kernel in self._graphs[graph]:
            yield from self.gpu.launch(dataclasses.replace(kernel))

    def dump(self, entries=True, frames=True, only_active=False):
        """A query of any CUDA event, by any thread, spoils a capture in the default mode."""
        if entries and self.gpu.capture is not None and self.recorder.queries_events:
            self._is_capture_spoiled = True
        return self.recorder.dump(entries, frames, only_active)

    def watch(self):
        """Let the watchdogs tick, if that is due. One that has found a fault only waits."""
        if self.cluster.now - self._watched_at >= self.kind.tick and not self.last_words:
            self._watched_at = self.cluster.now
            for group in self.groups:
                group.watch()

    def write_dump(self):
        self.timeout_dump = self.timeout_dump or self.dump()

    def abort(self, message, delay):
        if not self.last_words:
            self.aborts_at, self.last_words = self.cluster.now + delay, message
