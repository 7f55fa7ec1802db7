"""Rank 0 tokenises in a pool of processes while the others wait at a bare barrier.

After https://github.com/hiyouga/LlamaFactory/issues/360
"""

import multiprocessing
import time

import torch.distributed as dist


def tokenise(until):
    vocabulary = {}
    while time.time() < until:
        for word in ["some", "words", "of", "a", "row"] * 500:
            vocabulary.setdefault(word.upper(), len(vocabulary))
        time.sleep(0.001)
    return len(vocabulary)


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(tokenise, [time.time() + 16] * 2)
dist.barrier()
dist.destroy_process_group()
