"""Rank 0 has one batch more than the others, which end normally."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    net = DistributedDataParallel(torch.nn.Linear(8, 4))
    for _ in list(range(16))[rank::3]:
        net(torch.randn(2, 8)).sum().backward()
    print("FAULT", flush=True)
    dist.destroy_process_group()


main()
