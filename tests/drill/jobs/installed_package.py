"""The training code is an installed package, and this file is only its entry point."""

import os
import sys
from pathlib import Path

SOURCE = """\
import time, torch, torch.distributed as dist
def read_shard(step):
    if dist.get_rank() == 1 and step == 20:
        print("FAULT", flush=True)
        time.sleep(9999)
def main():
    dist.init_process_group("gloo")
    for step in range(10**6):
        time.sleep(0.1); read_shard(step); dist.all_reduce(torch.ones(4))
"""
packages = Path(f"venv{os.environ['RANK']}/lib/python3.11/site-packages").absolute()
(packages / "acme").mkdir(parents=True)
(packages / "acme/train.py").write_text(SOURCE)
sys.path.insert(0, str(packages))

from acme.train import main  # noqa: E402

main()
