"""A healthy job whose ranks run the ``fault.py`` in their own folders, once rank 1 has one."""

import os
import runpy
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(10**6):
    is_due = torch.full([1024], float(dist.get_rank() == 1 and os.path.exists("fault.py")))
    dist.all_reduce(is_due)
    if step == 20:
        print("TRAINING", os.getpid(), flush=True)
    if is_due[0] and os.path.exists("fault.py"):
        runpy.run_path("fault.py", {"torch": torch, "dist": dist, "os": os, "time": time})
    time.sleep(0.1)
