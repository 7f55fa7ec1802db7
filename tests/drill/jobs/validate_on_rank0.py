"""Rank 0 alone validates through DDP, which broadcasts the buffers of a batch norm.

After https://github.com/pytorch/pytorch/issues/20611
"""

import torch
import torch.distributed as dist


def validate(model):
    with torch.no_grad():
        return model(torch.randn(4, 8)).mean()


dist.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
model = torch.nn.parallel.DistributedDataParallel(layers)
for _ in range(10):
    model(torch.ones(4, 8)).sum().backward()
if dist.get_rank() == 0:
    print("FAULT", flush=True)
    validate(model.eval())
dist.barrier()
