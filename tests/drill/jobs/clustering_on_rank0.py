"""Rank 0 runs k-means, in long calls of torch, while the others wait.

After https://github.com/stanford-futuredata/ColBERT/issues/318
"""

import time

import torch
import torch.distributed as dist


def cluster(points, seconds):
    centres, end = points[:512].clone(), time.time() + seconds
    while time.time() < end:
        nearest = torch.cdist(points, centres).argmin(dim=1)
        centres = torch.zeros_like(centres).index_reduce_(0, nearest, points, "mean")
    return centres


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    cluster(torch.randn(100_000, 128), 16)
dist.barrier()
dist.destroy_process_group()
