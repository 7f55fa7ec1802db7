"""A DataLoader worker hangs, or is killed. The argument is hang or kill."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
R = dist.get_rank()


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, i):
        if R == 1 and i == 30:
            print("FAULT", flush=True)
            if sys.argv[1] == "kill":
                os.kill(os.getpid(), 9)
            time.sleep(9999)
        return torch.ones(4)


for x in torch.utils.data.DataLoader(Data(), batch_size=None, num_workers=1):
    time.sleep(0.1)
    dist.all_reduce(x)
