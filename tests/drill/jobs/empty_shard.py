"""An endless iterator over a shard without samples. From outside it looks like work.

After https://github.com/NVlabs/long-video-gan/issues/4
"""

import torch
import torch.distributed as dist


def endless(loader):
    while True:
        yield from loader


dist.init_process_group("gloo")
rows = [torch.ones(4)] * (1 if dist.get_rank() == 1 else 8)
dist.barrier()
print("FAULT", flush=True)
for batch in endless(torch.utils.data.DataLoader(rows, batch_size=2, drop_last=True)):
    dist.all_reduce(batch)
