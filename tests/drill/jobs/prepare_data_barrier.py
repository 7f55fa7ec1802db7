"""Ranks wait on purpose in a monitored_barrier while rank 0 prepares data."""

import datetime
import time

import torch
import torch.distributed as dist


def prepare_data():
    end = time.time() + 16
    while time.time() < end:
        sum(range(20000))
        time.sleep(0.01)


def main():
    dist.init_process_group("gloo")
    patient = dist.new_group(timeout=datetime.timedelta(days=10000))
    print("FAULT", flush=True)
    if dist.get_rank() == 0:
        prepare_data()
    patient.monitored_barrier()
    dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()


main()
