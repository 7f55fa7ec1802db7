"""FSDP2 on a 2 x 2 DeviceMesh, with sharded checkpoints. The argument is healthy or hang."""

import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def next_batch(step):
    if sys.argv[1] == "hang" and dist.get_rank() == 3 and step == 15:
        print("FAULT", flush=True)
        time.sleep(9999)
    time.sleep(0.2)
    return torch.randn(4, 16)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(50):
    model(next_batch(step)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 9:
        dcp.save(model.state_dict(), checkpoint_id=f"step{step}")
dist.barrier()
dist.destroy_process_group()
