"""Ranks wait in new_group, through the store, for a rank that hangs."""

import time

import torch.distributed as dist


def tokenise():
    time.sleep(600)


def main():
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        print("FAULT", flush=True)
        tokenise()
    dist.barrier(dist.new_group())


main()
