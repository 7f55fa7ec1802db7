"""A job whose rank 1 hangs in its first attempt. It resumes from its checkpoint when restarted.

rankwatch run --stuck-after 10s --on-stuck stop -- \
    torchrun --nproc-per-node 2 --max-restarts 1 hangs_once.py
"""

import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, HANGS_AT = 20, 10
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
CHECKPOINT = Path("hangs_once.checkpoint")
TIMEOUT = timedelta(seconds=float(os.environ.get("TIMEOUT_SECONDS", 1800)))


def load_batch(step: int) -> torch.Tensor:
    if (ATTEMPT, dist.get_rank(), step) == (0, 1, HANGS_AT):
        print(f"rank 1 hangs at step {step}", flush=True)
        time.sleep(86400)
    return torch.ones(4)


# torchrun's store outlives a restart, and Gloo would read the last attempt's addresses from it.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt-{ATTEMPT}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)

first = int(CHECKPOINT.read_text()) if ATTEMPT else 0
for step in range(first, STEPS):
    dist.all_reduce(load_batch(step))
    if rank == 0:
        CHECKPOINT.write_text(str(step + 1))
dist.barrier()
if rank == 0:
    CHECKPOINT.unlink()
    print(f"finished steps {first} to {STEPS} in attempt {ATTEMPT + 1}", flush=True)
dist.destroy_process_group()
