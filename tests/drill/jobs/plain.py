"""A healthy job that goes on until something is done to it."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(10**6):
    dist.all_reduce(torch.ones(1024))
    if step == 20:
        print("TRAINING", flush=True)
    time.sleep(0.1)
