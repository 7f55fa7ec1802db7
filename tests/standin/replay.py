"""``replay.py DUMP`` is a rank whose recorder stands still and holds that dump.

This is for dumps from real GPUs, and for jobs too large to run. SIGUSR1 fails its health check.
"""

import json
import os
import pickle
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

from torch import _hub
from torch.distributed import distributed_c10d as c10d

BACKEND = "nccl2" if _hub.RELEASE >= (2, 15) else "nccl"
dump = pickle.loads(Path(sys.argv[1]).read_bytes())
entries = dump.get("entries", [])
shift = time.time_ns() - max((entry["time_created_ns"] for entry in entries), default=0)
for entry in entries:
    entry["time_created_ns"] += shift
    if milliseconds := os.environ.get("STANDIN_DURATION_MS"):  # as with TORCH_NCCL_ENABLE_TIMING
        entry.update(state="completed", retired=True, duration_ms=float(milliseconds))
if BACKEND == "nccl2":  # it numbers a group's operations from 0, sends and receives included
    for pg_id, status in dump["pg_status"].items():
        of_group = [entry for entry in entries if entry["pg_id"] == int(pg_id)]
        own = [entry["collective_seq_id"] + entry["p2p_seq_id"] for entry in of_group]
        last = own[-1] if own else status["last_enqueued_collective"]
        status["last_enqueued_collective"] = last - 1
        status["last_completed_collective"] = (own[0] - 1 if own else last) - 1
_hub.call("replay_dump", dump)

c10d.rendezvous("env://")
# The dump does not say which id is which group. In the tests' jobs both are in numeric order.
configs = sorted(dump["pg_config"].items(), key=lambda item: int(item[0]))
for (name, config), uid in zip(configs, sorted(map(int, dump["pg_status"])), strict=True):
    ranks = json.loads(config["ranks"])
    c10d.ProcessGroup(name, config["desc"], ranks, timedelta(seconds=180), uid, BACKEND)
    c10d._is_barrier_after_init()

unhealthy = {"healthy": False, "unhealthy_backends": [BACKEND]}
signal.signal(signal.SIGUSR1, lambda *_: _hub.call("set_reply", "c10d_health_check", unhealthy))
while True:
    signal.pause()
