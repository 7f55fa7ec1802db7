"""torch.distributed.pipelining, 1F1B. The argument is healthy or hang."""

import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

F = sys.argv[1]
dist.init_process_group("gloo")
R = dist.get_rank()
W = dist.get_world_size()
step = 0


class Stage(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.04)
        if F == "hang" and R == 1 and step == 8:
            print("FAULT", flush=True)
            time.sleep(9999)
        return super().forward(x)


module = Stage(32, 32)
opt = torch.optim.SGD(module.parameters(), lr=0.01)
schedule = Schedule1F1B(
    PipelineStage(module, R, W, torch.device("cpu")), 6, loss_fn=torch.nn.functional.mse_loss
)
for step in range(10**6 if F == "hang" else 50):  # noqa: B007 (the stage reads it)
    if R == 0:
        schedule.step(torch.randn(12, 32))
    elif R == W - 1:
        schedule.step(target=torch.randn(12, 32))
    else:
        schedule.step()
    opt.step()
    opt.zero_grad()
dist.destroy_process_group()
