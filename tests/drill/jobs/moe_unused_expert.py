"""Each expert is sharded by itself, and one rank routes no token to one of them."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, chosen):
        return sum(self.experts[e](x) for e in chosen)


def main():
    dist.init_process_group("gloo")
    mesh, net = init_device_mesh("cpu", (3,)), Mixture()
    for expert in net.experts:
        fully_shard(expert, mesh=mesh)
    fully_shard(net, mesh=mesh)
    for step in range(5):
        odd = step == 3 and dist.get_rank() == 1
        if odd:
            print("FAULT", flush=True)
        net(torch.randn(2, 6), [0, 2] if odd else [0, 1, 2]).sum().backward()
        dist.all_reduce(torch.ones(1))


main()
