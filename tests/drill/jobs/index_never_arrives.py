"""A rank polls for a file that its leader has put somewhere else.

After https://github.com/mosaicml/streaming/issues/293
"""

import os
import time

import torch.distributed as dist


def wait_for_file(path, tick, timeout):
    began = time.time()
    while True:
        time.sleep(tick)
        if os.path.exists(path):
            return
        if time.time() - began > timeout:
            raise RuntimeError(f"{path} took too long")


dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    print("FAULT", flush=True)
    wait_for_file("rank1/index.json", 0.007, 3600)
dist.barrier()
