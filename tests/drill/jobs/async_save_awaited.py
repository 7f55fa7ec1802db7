"""One rank's async_save upload is slow, and the script waits for the future."""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

dist.init_process_group("gloo")
R = dist.get_rank()
ckpt_group = dist.new_group(backend="gloo")


class Upload(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        if R == 1:
            time.sleep(18)
        return super().write_data(plan, planner)


for _ in range(20):
    time.sleep(0.1)
    dist.all_reduce(torch.ones(4))
future = dcp.async_save(
    {f"w{R}": torch.ones(4)},
    storage_writer=Upload("ckpt", overwrite=True),
    process_group=ckpt_group,
)
future.result()
dist.destroy_process_group()
