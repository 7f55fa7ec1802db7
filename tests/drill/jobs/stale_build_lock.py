"""One rank finds the lock of an extension's build that will never end.

After https://github.com/pytorch/pytorch/issues/189245
"""

import fcntl
import os

import torch
import torch.distributed as dist
from torch.utils import cpp_extension


def load_kernels():
    os.mkdir("build")
    fcntl.flock(os.open("build/lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)  # for newer torch
    print("FAULT", flush=True)
    cpp_extension.load_inline("kernels", "int one() { return 1; }", build_directory="build")


dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    load_kernels()
dist.all_reduce(torch.ones(4))
