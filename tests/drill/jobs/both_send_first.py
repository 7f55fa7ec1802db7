"""Two ranks exchange activations, and each sends before it receives.

After https://github.com/NVIDIA/nccl/issues/479
"""

import torch
import torch.distributed as dist


def exchange(peer):
    dist.send(torch.ones(1 << 20), peer)
    dist.recv(torch.empty(1 << 20), peer)


dist.init_process_group("gloo")
dist.barrier()
print("FAULT", flush=True)
exchange(1 - dist.get_rank())
