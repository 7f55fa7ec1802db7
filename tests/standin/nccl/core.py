"""A stand-in for NCCL's own Python package, which calls NCCL without a process group."""

from torch import _hub, distributed


def all_reduce(tensor):
    _hub.blocked("call_nccl_directly", range(distributed.get_world_size()), spins=True)()
