"""The other ranks wait in a broadcast for rank 0's next request, and then all call NCCL directly.

With ``waits``, rank 0 declares that it waits for requests, and none comes for a long while. With
``hangs``, rank 1 then stops in the middle of a request.
"""

import sys
import time

import nccl.core
import torch
import torch.distributed as dist

import rankwatch

dist.init_process_group("nccl")
torch.cuda.set_device(rank := dist.get_rank())
for request in range(60):
    if rank == 0:
        with rankwatch.phase("waiting for requests"):
            time.sleep(25 if request == 20 and sys.argv[1] == "waits" else 0.05)
    dist.broadcast(tokens := torch.ones(8), src=0)
    tokens.item()
    if rank == 1 and request == 40 and sys.argv[1] == "hangs":
        print("FAULT", flush=True)
        time.sleep(9999)
    nccl.core.all_reduce(tokens)
    tokens.item()
dist.destroy_process_group()
