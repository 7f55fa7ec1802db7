"""What a process group is on both NCCL backends."""

import math
from dataclasses import dataclass

from tests.standin.model.cluster import CURRENT_STREAM, Exchange, Kernel

_BYTES = {"Half": 2, "BFloat16": 2, "Long": 8}
_MAY_DIFFER = ("all_to_all", "all_to_all_single")


class BackendError(RuntimeError):
    pass


@dataclass(eq=False)
class Work:
    group: "Group"
    kernel: Kernel
    entries: list
    seq: int
    made_at: float


class Group:
    """One rank's view of it. A tensor is its shape and its dtype, and a peer is a global rank."""

    def __init__(self, process, uid, name, desc, ranks, timeout):
        self.process, self.uid, self.name, self.desc = process, uid, name, desc
        self.ranks, self.timeout = tuple(ranks), timeout
        self.collectives = self.messages = self.op_id = 0
        self.status = dict.fromkeys(
            (f"last_{what}_collective" for what in ("enqueued", "started", "completed")), -1
        )
        self.works = []
        self.communicator = "communicator", name, self.ranks
        self.is_timed = process.env.get("TORCH_NCCL_ENABLE_TIMING") == "1"
        self._set_up = set()

    def make_communicator(self, key=None, ranks=None):
        yield from self._once(key or self.communicator, ranks or self.ranks)
        self._list_members()

    def split_from(self, parent):
        """``ncclCommSplit``, which every rank of the parent calls (``performNocolorSplit``)."""
        yield from parent.take_part_in_split()
        self._set_up.add(self.communicator)
        self._list_members()

    def take_part_in_split(self):
        yield from self._once((self.communicator, "split", next(self.process.splits)), self.ranks)

    def wait(self, work):
        """``WorkNCCL::wait`` holds up the current stream, and not the CPU."""
        if self.process.gpu.capture is None:
            yield from self.process.gpu.launch(Kernel(after=(work.kernel,)))

    def _list_members(self):
        """``record_pg_ranks``, at the end of ``initNCCLComm``."""
        config = {"name": self.name, "desc": self.desc, "ranks": str(list(self.ranks))}
        self.process.recorder.config[self.name] = config

    def _once(self, place, ranks):
        if place not in self._set_up:
            yield from self.process.cluster.meet(place, self.process.rank, ranks)
            self._set_up.add(place)

    def _collective_kernel(self, op, tensors):
        amount = None if op in _MAY_DIFFER else tuple(map(_bytes, tensors))
        exchange = Exchange(self.communicator, self.ranks, (op, amount))
        return Kernel(exchanges=(exchange,), communicator=self.communicator)

    def _p2p_kernel(self, messages, communicator):
        exchanges = []
        for kind, peer, tensor in messages:
            ends = (self.process.rank, peer) if kind == "send" else (peer, self.process.rank)
            exchanges.append(Exchange((communicator, ends), ends, _bytes(tensor)))
        return Kernel(exchanges=tuple(exchanges), communicator=communicator)

    def _p2p_name(self, kind, peer):
        own, other = self.ranks.index(self.process.rank), self.ranks.index(peer)
        return f"send {own}->{other}" if kind == "send" else f"recv {own}<-{other}"

    def _launch(self, kernel, *, is_async):
        """NCCL connects to its peers inside the first call that needs them, on the CPU. From torch
        2.8 on, a call that is not asynchronous runs on the current stream."""
        for exchange in sorted(kernel.exchanges):
            yield from self._once(("connect", exchange.channel), exchange.ranks)
        stream = (kernel.communicator, "stream") if is_async else CURRENT_STREAM
        yield from self.process.gpu.launch(kernel, stream)


def _bytes(tensor):
    shape, dtype = tensor
    return math.prod(shape) * _BYTES.get(dtype, 4)
