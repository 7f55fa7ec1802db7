"""Rank 0 blocks for ever in a checkpoint write, and the timeout is two hours."""

import datetime
import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=7200))
for step in range(10**6):
    time.sleep(0.1)
    dist.all_reduce(torch.ones(4))
    if step == 20 and dist.get_rank() == 0:
        r, w = os.pipe()  # nobody reads: stands in for a dead mount
        print("FAULT", flush=True)
        f = os.fdopen(w, "wb")
        torch.save({"w": torch.ones(10**6)}, f)
