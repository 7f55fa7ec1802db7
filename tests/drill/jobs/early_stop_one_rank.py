"""One rank meets its stopping rule soon after the start, and ends normally."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main():
    dist.init_process_group("gloo")
    net = DistributedDataParallel(torch.nn.Linear(8, 4))
    for epoch in range(9):
        net(torch.randn(2, 8)).sum().backward()
        if epoch == 4 and dist.get_rank() == 1:
            print("FAULT", flush=True)
            break
    dist.destroy_process_group()


main()
