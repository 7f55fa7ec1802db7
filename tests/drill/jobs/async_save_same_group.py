"""async_save's thread and the main thread share one group."""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


class LatePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        time.sleep(0 if dist.get_rank() == 1 else 1)
        return super().create_local_plan()


def main():
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(4))
    print("FAULT", flush=True)
    where = os.path.join(".", "ckpt")
    pending = dcp.async_save({"w": torch.ones(8)}, checkpoint_id=where, planner=LatePlanner())
    time.sleep(1 if dist.get_rank() == 1 else 0)
    dist.barrier()
    pending.result()


main()
