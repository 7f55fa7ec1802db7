"""``run.py SCRIPT [ARGUMENTS]`` runs one rank of a drill's script on a real GPU.

A script that was written for Gloo gets NCCL in its place, and its tensors are made on the GPU.
Where there are fewer GPUs than ranks, the ranks share them.
"""

import functools
import os
import runpy
import sys
import warnings

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own.
SHARING = {
    "NCCL_HOSTID": f"rank-{RANK}",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}


def replace_argument(owner, name, position, value):
    original = getattr(owner, name)

    @functools.wraps(original)
    def changed(*args, **kwargs):
        return original(*args[:position], value, *args[position + 1 :], **kwargs)

    setattr(owner, name, changed)


def move_to_nccl(device):
    from torch.distributed import device_mesh, pipelining

    torch.cuda.set_device(device)
    with warnings.catch_warnings():  # set_default_device would put its own frames on every stack
        warnings.simplefilter("ignore")
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
    replace_argument(dist, "init_process_group", 0, "nccl")
    replace_argument(device_mesh, "init_device_mesh", 0, "cuda")
    replace_argument(pipelining, "PipelineStage", 3, device)


del sys.argv[0]
gpus = torch.cuda.device_count()
os.environ.update(SHARING if gpus < SIZE else {})
os.write(1, f"GPU {RANK} {torch.cuda.get_device_properties(RANK % gpus).uuid}\n".encode())
if not sys.argv[0].endswith("nccl_job.py"):
    move_to_nccl(torch.device("cuda", RANK % gpus))
runpy.run_path(sys.argv[0], run_name="__main__")
