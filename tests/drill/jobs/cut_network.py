"""The stand-in's network stops carrying data, while every rank and GPU goes on."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
for step in range(10**6):
    if step == 30 and dist.get_rank() == 0:
        print("FAULT", flush=True)
        torch._hub.call("cut_the_network")
    dist.all_reduce(loss := torch.ones(8))
    loss.item()
    time.sleep(0.05)
