"""Each rank calls new_group for its own subgroup only."""

import torch
import torch.distributed as dist


def main():
    dist.init_process_group("gloo")
    dist.barrier()
    print("FAULT", flush=True)
    while True:  # both pairs use the same keys of the store, and can miss each other by luck
        pair = dist.new_group([0, 3] if dist.get_rank() in (0, 3) else [1, 2])
        dist.all_reduce(torch.ones(4), group=pair)
        dist.barrier()


main()
