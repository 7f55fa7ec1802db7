"""The training loop hangs while a background thread all-reduces in its own group."""

import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
control = dist.new_group(backend="gloo")


def poll_preemption():
    while True:
        dist.all_reduce(torch.zeros(1), group=control)
        time.sleep(2)


threading.Thread(target=poll_preemption, daemon=True).start()


for step in range(10**6):
    time.sleep(0.1)
    if dist.get_rank() == 1 and step == 20:
        print("FAULT", flush=True)
        time.sleep(9999)
    dist.all_reduce(torch.ones(4))
