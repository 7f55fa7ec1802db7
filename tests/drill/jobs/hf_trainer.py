"""Hugging Face's Trainer, with preprocessing on rank 0 first, evaluation and checkpoints.

The argument is healthy or hang.
"""

import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

HANGS = sys.argv[1] == "hang"
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=30,
    per_device_train_batch_size=2,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    report_to="none",
    disable_tqdm=True,
)


def tokenise(text):
    return [ord(letter) % 64 for letter in text[:16]]


def preprocess(seconds):
    end = time.time() + seconds
    while time.time() < end:
        for _ in range(1000):
            tokenise("a few words that fill a row")


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count, self.read = count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read += 1
        if HANGS and arguments.process_index == 1 and self.read == 30:
            print("FAULT", flush=True)
            time.sleep(9999)
        ids = torch.tensor(tokenise(f"row {index} and a few words"))
        return {"input_ids": ids, "labels": ids}


with arguments.main_process_first(desc="tokenising"):
    # In the healthy run this takes over three thresholds, so being a pause is not enough.
    preprocess(0 if HANGS or arguments.process_index else 27)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=8, n_layer=1, n_head=1))
Trainer(model, arguments, train_dataset=Rows(200), eval_dataset=Rows(8)).train()
torch.distributed.destroy_process_group()
