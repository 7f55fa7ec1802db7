"""A rank raises, and its clean-up waits for peers that are still training.

After https://github.com/pytorch/torchtitan/issues/1790
"""

import time

import torch
import torch.distributed as dist


def forward(step):
    if dist.get_rank() == 1 and step == 10:
        print("FAULT", flush=True)
        raise ValueError("shapes differ: (2, 3) and (2, 4)")
    dist.all_reduce(torch.ones(4))


dist.init_process_group("gloo")
try:
    for step in range(100):
        time.sleep(0.1)
        forward(step)
finally:
    dist.barrier()
    dist.destroy_process_group()
