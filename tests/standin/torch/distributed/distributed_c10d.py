"""The functions have torch's names and arguments, since the probe and the agent read those."""

import itertools
import os
from datetime import timedelta
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import _hub

_TIMEOUT = timedelta(minutes=10)
_world = SimpleNamespace(default_pg=None, pg_names={}, pg_group_ranks={})
_names = map(str, itertools.count())
group = SimpleNamespace(WORLD=None)
_groups = group
if _hub.RELEASE >= (2, 15):
    _FR_SELF_RECORDING_BACKENDS = frozenset({"nccl"})


class ProcessGroup:
    _device_types = ("cuda",)

    def __init__(self, name, desc, ranks, timeout, uid, backend, device=None):
        self.group_name, self.group_desc, self.ranks, self.uid = name, desc, ranks, uid
        self.bound_device_id = None if device is None else torch.device("cuda", device)
        options = SimpleNamespace(_timeout=timeout)
        self._backend = SimpleNamespace(name=lambda: backend, options=options, uid=uid)
        _groups.WORLD = _world.default_pg = _world.default_pg or self
        _world.pg_names[self] = name
        _world.pg_group_ranks[self] = {rank: index for index, rank in enumerate(ranks)}

    def rank(self):
        return self.ranks.index(get_rank())

    def size(self):
        return len(self.ranks)

    def _get_backend(self, device):
        return self._backend

    def _enable_collectives_timing(self):
        _hub.call("enable_timing", self.uid)

    def _get_sequence_number_for_group(self):
        return _hub.call("sequence_number", self.uid)


class Work:
    def __init__(self, index):
        self._index = index

    @property
    def wait(self):
        return _hub.blocked("wait", self._index)


class P2POp(NamedTuple):
    op: object
    tensor: object
    peer: int
    group: object = None


def get_rank():
    return int(os.environ["RANK"])


def get_world_size():
    return int(os.environ["WORLD_SIZE"])


# Groups


def rendezvous(url, rank=-1, world_size=-1):
    pass


def _is_barrier_after_init():
    return 0


def _get_default_store():
    return SimpleNamespace(host=os.environ["MASTER_ADDR"], port=int(os.environ["MASTER_PORT"]))


def init_process_group(backend=None, timeout=_TIMEOUT, device_id=None):
    """Under torchrun the store is there already, so with NCCL only a bound device waits."""
    rendezvous("env://")
    everyone = list(range(get_world_size()))
    _new_process_group_helper(everyone, next(_names), "default_pg", timeout, device_id)
    _is_barrier_after_init()


def new_group(ranks=None, timeout=_TIMEOUT, group_desc="undefined"):
    ranks = sorted(range(get_world_size()) if ranks is None else ranks)
    made = _new_process_group_helper(ranks, next(_names), group_desc, timeout)
    _is_barrier_after_init()
    return made


def split_group(parent_pg=None, split_ranks=None, timeout=_TIMEOUT, group_desc="split"):
    """Up to torch 2.9 the siblings share a name. The probe has no hook here."""
    own = next(ranks for ranks in split_ranks if get_rank() in ranks)
    name = next(_names) + (f"_{own[0]}" if _hub.RELEASE >= (2, 10) else "")
    details = name, group_desc, own
    made = _hub.blocked("new_group", *details, timeout.total_seconds())()
    return ProcessGroup(*details, timeout, *made)


def _new_process_group_helper(global_ranks_in_group, group_name, desc, timeout, device_id=None):
    details, device = (group_name, desc, global_ranks_in_group), device_id and device_id.index
    _hub.call("set_variables", dict(os.environ))
    made = _hub.blocked("new_group", *details, timeout.total_seconds(), device)()
    if made and made[2] is not None:
        torch.cuda.make_context(made[2])
    return made and ProcessGroup(*details, timeout, *made)


def destroy_process_group():
    _hub.blocked("synchronize", all_streams=True)()
    _world.pg_names.clear()
    _world.pg_group_ranks.clear()
    _groups.WORLD = _world.default_pg = None


# Operations


def _described(*tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _call(group, name, *args, **keywords):
    uid = (group or _world.default_pg).uid
    return _hub.blocked("call", uid, name, *args, _hub.caller(), spins=True, **keywords)


def _collective(name, source, result, group, async_op=False):
    tensors = _described(source), _described(result)
    return _call(group, "collective", name, *tensors, is_async=async_op)


def _p2p(group, *messages, is_batch=False):
    described = [(kind, peer, *_described(tensor)) for kind, peer, tensor in messages]
    return _call(group, "p2p", described, is_batch=is_batch)


def all_reduce(tensor, group=None, async_op=False):
    work = Work(_collective("all_reduce", tensor, tensor, group, async_op)())
    return work if async_op else None


def broadcast(tensor, src, group=None):
    _collective("broadcast", tensor, tensor, group)()


def all_gather_into_tensor(output_tensor, input_tensor, group=None):
    _collective("_all_gather_base", input_tensor, output_tensor, group)()


def reduce_scatter_tensor(output, input, group=None):
    _collective("_reduce_scatter_base", input, output, group)()


def all_to_all_single(output, input, group=None):
    _collective("all_to_all", input, output, group)()


def all_gather(tensor_list, tensor, group=None):
    """Only for tensors of different sizes."""
    _call(group, "uneven_all_gather", _described(*tensor_list))()


def barrier(group=None):
    """It is an all-reduce, after which the CPU waits for the stream."""
    name = "barrier" if _hub.RELEASE >= (2, 15) else "all_reduce_barrier"
    _collective(name, torch.ones(1), torch.ones(1), group)()
    _hub.blocked("synchronize", all_streams=False, spins=True)()


def isend(tensor, dst, group=None):
    return Work(_p2p(group, ("send", dst, tensor))())


def irecv(tensor, src, group=None):
    return Work(_p2p(group, ("recv", src, tensor))())


def send(tensor, dst, group=None):
    isend(tensor, dst, group).wait()


def recv(tensor, src, group=None):
    irecv(tensor, src, group).wait()


def batch_isend_irecv(p2p_op_list):
    messages = [(op.op.__name__[1:], op.peer, op.tensor) for op in p2p_op_list]
    return [Work(_p2p(p2p_op_list[0].group, *messages, is_batch=True)())]
