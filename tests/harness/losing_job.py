"""A DDP job that loses time as its plan says, and notes by its own clock how much.

The plan is JSON: for each attempt a list of ``[what, ranks, seconds]``. The script declares nothing
to rankwatch.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP, SLOWER_BY = 0.1, 0.025
notes = Path(sys.argv[1])
plan, *later = json.loads(sys.argv[2])[notes.read_text().count("crash") :]
rank = int(os.environ["RANK"])


def note(what, seconds):
    with notes.open("a") as file:
        print(json.dumps([what, seconds]), file=file)


def spend(what, seconds, is_noted=True):
    began = time.monotonic()
    time.sleep(seconds)
    if is_noted:
        note(what, time.monotonic() - began)


def save_checkpoint(seconds, is_noted):
    spend("checkpoint", seconds, is_noted)


class Batches(torch.utils.data.IterableDataset):
    delay = None

    def __iter__(self):
        while True:
            if self.delay:
                spend("input", *self.delay)
                self.delay = None
            yield torch.ones(8, 16)


def step():
    inputs = next(loader)
    time.sleep(STEP)
    model(inputs).sum().backward()
    optimizer.step()


def train(seconds, what=None, ranks=()):
    for _ in range(round(seconds / STEP)):
        if what == "slow input" and rank in ranks:
            batches.delay = SLOWER_BY, rank == ranks[0]
        elif what == "straggler" and rank in ranks:
            spend(what, SLOWER_BY)
        step()


# torchrun keeps its store across restarts, with the keys of the attempts before.
store, _, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
loader = iter(torch.utils.data.DataLoader(batches := Batches(), batch_size=None))
for what, ranks, seconds in plan:
    is_own, is_noted = rank in ranks, rank in ranks[:1]
    if what == "load":
        time.sleep(seconds)
        dist.barrier()
        if is_noted:
            note("first step", time.monotonic())
    elif what in ("train", "slow input", "straggler"):
        train(seconds, what, ranks)
    elif what == "checkpoint" and is_own:
        save_checkpoint(seconds, is_noted)
    elif what == "input" and is_own:
        batches.delay = seconds, is_noted
    elif what == "hang" and is_own:
        spend(what, seconds, is_noted)
    elif what == "crash" and is_own:
        note(what, time.monotonic())
        raise RuntimeError("a planted failure")
if rank == 0 and not later:
    note("end", time.monotonic())
train(3600)
