"""Rank 0 waits for its experiment tracker, whose service keeps logging that it retries.

After https://github.com/EleutherAI/bergson/pull/249
"""

import subprocess
import sys

import torch
import torch.distributed as dist

SERVICE = """
import sys, time
while True:
    print("connection refused; retrying", file=sys.stderr, flush=True)
    time.sleep(0.5)
"""


def start_tracking():
    service = subprocess.Popen([sys.executable, "-c", SERVICE], stdout=subprocess.PIPE)
    print("FAULT", flush=True)
    return service.stdout.readline()


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    start_tracking()
dist.all_reduce(torch.ones(4), group=dist.new_group())
