"""A breakpoint on a rank whose output nobody sees.

After https://github.com/pytorch/torchtitan/issues/652
"""

import os

import torch
import torch.distributed as dist


def main():
    os.dup2(os.pipe()[0], 0)  # a terminal at which nobody types
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(4))
    print("FAULT", flush=True)
    dist.breakpoint(rank=1)
    dist.all_reduce(torch.ones(2))


main()
