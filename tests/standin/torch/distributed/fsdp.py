import torch
from torch.distributed import distributed_c10d as c10d


def fully_shard(module, mesh=None):
    shard, whole = torch.ones(100), torch.ones(100 * c10d.get_world_size())
    module.before_forward = lambda: c10d.all_gather_into_tensor(whole, shard)
    module.after_backward = lambda: c10d.reduce_scatter_tensor(shard, whole)
    return module
