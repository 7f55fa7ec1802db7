"""Healthy training without end, with evaluation and checkpoints. The argument is its kind.

A sleep stands in for the device. It varies from step to step, as real batches do.
"""

import itertools
import random
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import Linear, Sequential

EVALUATE_EVERY, SAVE_EVERY = 200, 500
EVALUATION_BATCHES, SAVE_SECONDS = 100, 12


def compute(seconds):
    time.sleep(seconds * random.uniform(0.9, 1.1))


class SlowDisk(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        time.sleep(SAVE_SECONDS * random.uniform(0.5, 1))
        return super().write_data(plan, planner)


def train(model, train_step, evaluate_step):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in itertools.count(1):
        train_step()
        optimizer.step()
        optimizer.zero_grad()
        if step % EVALUATE_EVERY == 0:
            with torch.no_grad():
                for _ in range(EVALUATION_BATCHES):
                    evaluate_step()
            dist.all_reduce(torch.ones(1))
        if step % SAVE_EVERY == 0:
            dcp.save(model.state_dict(), storage_writer=SlowDisk(f"step{step}"))


def fsdp2():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = Sequential(Linear(16, 16), Linear(16, 16))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)

    def forward(seconds):
        compute(seconds)
        return model(torch.randn(4, 16)).sum()

    train(model, lambda: forward(0.5).backward(), lambda: forward(0.15))


def pipeline():
    class Stage(Linear):
        def forward(self, inputs):
            compute(0.06)
            return super().forward(inputs)

    dist.init_process_group("gloo")
    rank, size, module = dist.get_rank(), dist.get_world_size(), Stage(32, 32)
    stage = PipelineStage(module, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 6, loss_fn=torch.nn.functional.mse_loss)

    def step():
        inputs = [torch.randn(12, 32)] * (rank == 0)
        schedule.step(*inputs, target=torch.randn(12, 32) if rank == size - 1 else None)

    # Only the last stage evaluates, while the others wait for it.
    train(module, step, lambda: rank == size - 1 and module(torch.randn(2, 32)))


def trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class Model(GPT2LMHeadModel):
        def forward(self, input_ids, labels):
            compute(0.25 if self.training else 0.1)
            return super().forward(input_ids, labels=labels)

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=10**6,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=EVALUATE_EVERY,
        save_steps=SAVE_EVERY,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [dict.fromkeys(("input_ids", "labels"), ids) for ids in torch.randint(64, (4000, 16))]
    model = Model(GPT2Config(vocab_size=64, n_positions=16, n_embd=8, n_layer=1, n_head=1))
    held_out = rows[: 4 * EVALUATION_BATCHES]
    Trainer(model, arguments, train_dataset=rows, eval_dataset=held_out).train()


{"trainer": trainer, "fsdp2": fsdp2, "1f1b": pipeline}[sys.argv[1]]()
