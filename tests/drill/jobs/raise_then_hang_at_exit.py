"""A rank raises, then hangs in an exit handler."""

import atexit
import threading

import torch
import torch.distributed as dist


def drain():
    threading.Event().wait()


def check(step):
    if step == 4 and dist.get_rank() == 1:
        print("FAULT", flush=True)
        raise FloatingPointError("loss is nan")


def main():
    dist.init_process_group("gloo")
    atexit.register(drain)
    for step in range(9):
        check(step)
        dist.all_reduce(torch.ones(64))


main()
