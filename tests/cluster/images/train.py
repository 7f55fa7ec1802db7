"""A script that knows nothing of rankwatch. It trains until a test creates /tmp/done.

A rank hangs while its pod has the file /tmp/hang, and computes while it has /tmp/work. It takes
2 GiB once it has /tmp/grow.
"""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist


def load_batch():
    while Path("/tmp/hang").exists():
        time.sleep(1)
    while Path("/tmp/work").exists():
        json.loads(json.dumps(list(range(100_000))))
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
