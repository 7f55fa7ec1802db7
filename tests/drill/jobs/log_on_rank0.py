"""Rank 0 alone all-reduces its loss for logging, in a DDP job."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
for step in range(10**6):
    time.sleep(0.1)
    loss = model(torch.randn(4, 64)).mean()
    loss.backward()
    if step == 30 and dist.get_rank() == 0:
        print("FAULT", flush=True)
        dist.all_reduce(loss.detach())
