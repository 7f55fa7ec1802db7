"""The checkpoint file system hangs, so every rank blocks in torch.save."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for _ in range(20):
    time.sleep(0.1)
    dist.all_reduce(torch.ones(4))
path = f"fifo{os.getpid()}"
os.mkfifo(path)  # stands in for a dead NFS mount
print("FAULT", flush=True)

torch.save({"w": torch.ones(4)}, path)
dist.barrier()
