"""A script that knows nothing of rankwatch. It trains until a test creates /tmp/done.

A rank hangs for as long as its pod has the file /tmp/hang, and takes 2 GiB once it has /tmp/grow.
"""

import time
from pathlib import Path

import torch
import torch.distributed as dist


def load_batch():
    while Path("/tmp/hang").exists():
        time.sleep(1)
    if Path("/tmp/grow").exists():
        torch.ones(2 << 30, dtype=torch.uint8)
    time.sleep(0.3)
    return torch.tensor([float(Path("/tmp/done").exists())])


dist.init_process_group("gloo")
print(f"rank {dist.get_rank()} trains", flush=True)
done = torch.zeros(1)
while not done:
    done = load_batch()
    dist.all_reduce(done)
dist.destroy_process_group()
