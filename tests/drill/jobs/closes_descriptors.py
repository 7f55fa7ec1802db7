"""The script closes its inherited descriptors, then opens files of its own."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
time.sleep(3)
dist.destroy_process_group()
os.closerange(3, 256)
files = [open(f"shard{i}", "wb", buffering=0) for i in range(60)]  # noqa: SIM115
for _ in range(40):
    for f in files:
        f.write(b"x")
    time.sleep(0.1)
print("wrote", sorted({os.path.getsize(f.name) for f in files}))
