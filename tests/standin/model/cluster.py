"""GPUs with their streams, and the places where ranks meet: what CUDA and NCCL do."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

# CUDA blocks a launch when about this many kernels are waiting.
LAUNCH_QUEUE = 1024
CURRENT_STREAM = "current"


class CudaError(RuntimeError):
    pass


class Exchange(NamedTuple):
    """It ends once all of ``ranks`` run it. NCCL checks nothing, so if their ``amount`` differs
    it never does."""

    channel: tuple
    ranks: tuple
    amount: object


@dataclass(eq=False)
class Kernel:
    seconds: float = 0.0
    exchanges: tuple = ()
    communicator: object = None
    fails: bool = False
    after: tuple = ()
    """The kernels on other streams that it waits for."""
    turns: tuple = ()
    started_at: float | None = None
    due_at: float | None = None
    """When its own work ends, and then when its transfer does."""
    has_met: bool = False
    ended_at: float | None = None


class Gpu:
    def __init__(self, cluster, rank):
        self.error = None
        self.is_gone = False
        self.capture = None
        """The kernels of the graph that is being captured."""
        self._cluster, self._rank = cluster, rank
        self._streams = defaultdict(deque)
        self._latest = {}
        self._turns = Counter()

    def check(self):
        """A device's error sticks: every later CUDA call returns it."""
        if self.error:
            raise CudaError(f"CUDA error: {self.error}")

    def launch(self, kernel, stream=CURRENT_STREAM):
        """A kernel on a side stream waits for the current one (``syncStream``). NCCL runs the
        kernels of one communicator in order, whatever their streams."""
        self.check()
        if self.capture is not None:
            self.capture.append(kernel)
            return
        while sum(map(len, self._streams.values())) >= LAUNCH_QUEUE:
            yield
            self.check()
        before = self._latest.get(CURRENT_STREAM), self._latest.get(kernel.communicator)
        kernel.after = (*kernel.after, *filter(None, before))
        for exchange in kernel.exchanges:
            self._turns[exchange.channel] += 1
            kernel.turns += ((exchange.channel, self._turns[exchange.channel]),)
        self._streams[stream].append(kernel)
        self._latest[stream] = kernel
        if kernel.communicator:
            self._latest[kernel.communicator] = kernel

    def synchronize(self, *, all_streams):
        while self._streams[CURRENT_STREAM] or (all_streams and any(self._streams.values())):
            self.check()
            yield
        self.check()

    def advance(self):
        """Returns whether anything started or ended."""
        has_moved = False
        for queue in () if self.error or self.is_gone else self._streams.values():
            while queue and all(other.ended_at is not None for other in queue[0].after):
                has_moved |= queue[0].started_at is None
                if not self._runs_to_its_end(queue[0]):
                    break
                queue.popleft().after, has_moved = (), True
        return has_moved

    def ends(self):
        return [queue[0].due_at for queue in self._streams.values() if queue and queue[0].due_at]

    def _runs_to_its_end(self, kernel):
        cluster, pairs = self._cluster, list(zip(kernel.turns, kernel.exchanges, strict=True))
        if kernel.started_at is None:
            kernel.started_at, kernel.due_at = cluster.now, cluster.now + kernel.seconds
            for turn, exchange in pairs:
                cluster.arrive(turn, self._rank, exchange.amount)
        if pairs and not kernel.has_met:
            kernel.has_met = all(cluster.have_met(turn, one.ranks) for turn, one in pairs)
            kernel.due_at = cluster.now + cluster.transfer_seconds if kernel.has_met else None
        if kernel.due_at is None or cluster.now < kernel.due_at:
            return False
        if kernel.fails:
            self.error = "device-side assert triggered"
        else:
            kernel.ended_at = cluster.now
        return kernel.ended_at is not None


class Cluster:
    def __init__(self, now=1e9, transfer_seconds=0.0):
        self.now, self.transfer_seconds = now, transfer_seconds
        self.gpus = []
        self.is_dump_wanted = False
        """The key in the store by which a rank that timed out has all ranks dump."""
        self.is_network_down = False
        self._arrived = defaultdict(dict)

    def add_gpu(self, rank):
        self.gpus.append(Gpu(self, rank))
        return self.gpus[-1]

    def advance(self, now):
        """It stops at each kernel's end on the way, so durations are exact however late this is."""
        has_moved = False
        while True:
            self.now = min(self.next_end(), now)
            while sum(gpu.advance() for gpu in self.gpus):
                has_moved = True
            if self.now == now:
                return has_moved

    def next_end(self):
        return min(
            (at for gpu in self.gpus for at in gpu.ends() if at > self.now), default=math.inf
        )

    def arrive(self, place, rank, amount=None):
        self._arrived[place][rank] = object() if self.is_network_down else amount

    def have_met(self, place, ranks):
        arrived = self._arrived[place]
        return arrived.keys() >= set(ranks) and len(set(arrived.values())) == 1

    def meet(self, place, rank, ranks):
        """On the CPU, as in ``ncclCommInitRank`` or when NCCL first connects to a peer."""
        self.arrive(place, rank)
        while not self.have_met(place, ranks):
            yield
