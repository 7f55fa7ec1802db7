"""Only rank 0 saves a sharded model, which needs every rank."""

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def save_checkpoint(net):
    return get_model_state_dict(net, options=StateDictOptions(full_state_dict=True))


def main():
    dist.init_process_group("gloo")
    net = fully_shard(torch.nn.Linear(8, 4), mesh=init_device_mesh("cpu", (2,)))
    for step in range(8):
        net(torch.randn(2, 8)).sum().backward()
        if step == 3:
            if dist.get_rank() == 0:
                print("FAULT", flush=True)
                save_checkpoint(net)
            dist.barrier()


main()
