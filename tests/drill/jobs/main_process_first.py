"""Rank 0 tokenises while the others wait, by design."""

import contextlib
import time

import torch
import torch.distributed as dist


@contextlib.contextmanager
def main_process_first():
    if dist.get_rank():
        dist.barrier()
    yield
    if not dist.get_rank():
        dist.barrier()


def tokenise(seconds):
    end = time.time() + seconds
    while time.time() < end:
        [hash(word) for word in ("a few words " * 2000).split()]


def main():
    dist.init_process_group("gloo")
    print("FAULT", flush=True)
    with main_process_first():
        tokenise(0 if dist.get_rank() else 16)
    dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()


main()
