"""Rank 0 preprocesses, visibly getting on, while the others wait at a barrier."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    for row in range(250):
        time.sleep(0.1)
        print("tokenized", row)
dist.barrier()
for _ in range(30):
    time.sleep(0.1)
    dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
