"""One rank catches an error and skips a backward pass."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def fetch(step):
    if step == 2 and dist.get_rank() == 2:
        raise torch.OutOfMemoryError("made-up: out of memory")
    return torch.randn(2, 8)


def main():
    dist.init_process_group("gloo")
    net = DistributedDataParallel(torch.nn.Linear(8, 4))
    for _ in range(2):
        for step in range(6):
            try:
                net(fetch(step)).sum().backward()
            except torch.OutOfMemoryError:
                print("FAULT", flush=True)
        dist.all_reduce(torch.ones(1))


main()
