import torch
from torch.distributed import distributed_c10d as c10d


def DistributedDataParallel(module):
    """It copies the weights, and then reduces one bucket in each backward pass. Both are done in
    C++, so no frame of ``distributed_c10d`` shows them."""

    def reduce():
        c10d.Work(c10d._collective("all_reduce", bucket, bucket, None, async_op=True)()).wait()

    bucket = torch.ones(300)
    c10d._collective("broadcast", bucket, bucket, None)()
    bucket.item()
    module.after_backward = reduce
    return module
