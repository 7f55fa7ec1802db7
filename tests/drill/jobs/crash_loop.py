"""Rank 1 raises the same error in every attempt. Run it with --max-restarts 2."""

import os
import time

import torch
import torch.distributed as dist

store = dist.PrefixStore(
    os.environ["TORCHELASTIC_RESTART_COUNT"],
    dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])),
)
dist.init_process_group(
    "gloo", store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
)
for step in range(100):
    time.sleep(0.1)
    dist.all_reduce(torch.ones(4))
    if step == 30 and dist.get_rank() == 1:
        print("FAULT", flush=True)
        raise RuntimeError("corrupt shard 17")
