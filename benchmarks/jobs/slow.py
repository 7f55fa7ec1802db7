"""A job with one planted slowness. Arguments: its kind, and ``slow`` or ``healthy``.

Rank 0 prints the time at the end of each step.
"""

import gc
import itertools
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import Linear, Sequential
from torch.nn.parallel import DistributedDataParallel

KIND, IS_SLOW = sys.argv[1], sys.argv[2] == "slow"
SLOWS_AFTER = 25
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
IS_CULPRIT = IS_SLOW and RANK == 1


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.4 if KIND == "loader" and IS_CULPRIT else 0.01)
            yield torch.randn(4, 512)


class Stage(Linear):
    def forward(self, inputs):
        time.sleep(0.06 if IS_CULPRIT else 0.04)
        return super().forward(inputs)


class Upload(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        time.sleep(35 * IS_CULPRIT)
        return super().write_data(plan, planner)


def collects_garbage():
    while True:
        time.sleep(0.3)
        if IS_CULPRIT:
            gc.collect()
        yield dist.all_reduce(torch.ones(4))


def large_model():
    """71 MB in DDP's default buckets, and no optimizer."""
    layers = Linear(512, 2048), *(Linear(2048, 2048) for _ in range(4))
    model = DistributedDataParallel(Sequential(*layers))
    while True:
        time.sleep(0.3)
        if IS_CULPRIT:
            time.sleep(0.3)
        model(torch.randn(4, 512)).mean().backward()
        yield model.zero_grad()


def pipeline():
    module = Stage(32, 32)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    stage = PipelineStage(module, RANK, SIZE, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 6, loss_fn=torch.nn.functional.mse_loss)
    while True:
        inputs = [torch.randn(12, 32)] * (RANK == 0)
        schedule.step(*inputs, target=torch.randn(12, 32) if RANK == SIZE - 1 else None)
        optimizer.step()
        yield optimizer.zero_grad()


def uploads_in_the_background():
    group = dist.new_group()
    for step in itertools.count():
        time.sleep(0.2)
        if step == 50:
            state = {f"weights{RANK}": torch.ones(4)}
            dcp.async_save(state, storage_writer=Upload("checkpoint"), process_group=group)
        yield dist.all_reduce(torch.ones(4))


def small_model():
    model, began = DistributedDataParallel(Linear(512, 4)), time.monotonic()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(torch.utils.data.DataLoader(Rows(), None, num_workers=1)):
        has_slowed = KIND == "all" and IS_SLOW and time.monotonic() - began > SLOWS_AFTER
        time.sleep(0.36 if has_slowed else 0.3)
        if KIND == "rotating" and IS_SLOW and step % SIZE == RANK:
            time.sleep(0.15)
        model(batch).mean().backward()
        optimizer.step()
        yield optimizer.zero_grad()


JOBS = {
    "gc": collects_garbage,
    "large-ddp": large_model,
    "pipeline": pipeline,
    "upload": uploads_in_the_background,
    **dict.fromkeys(("loader", "rotating", "all"), small_model),
}
for _ in JOBS[KIND]():
    if RANK == 0:
        print("STEP", time.time(), flush=True)
