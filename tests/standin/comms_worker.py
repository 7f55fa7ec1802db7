"""One rank of a job that uses TorchComms alone, whose replies follow its source.

Rank 2 never enters the second all_reduce. SIGUSR1 makes the health check fail.
"""

import os
import signal
import time

from torch import _hub

RANK = int(os.environ["RANK"])
# TorchComms numbers a process's operations across all groups, so a send shifts those that follow.
names = ["all_reduce", *["send"] * RANK, *["all_reduce"] * (RANK != 2)]
entries = [
    {
        "record_id": index,
        "pg_id": 0,
        "process_group": ["world", "ncclx"],
        "collective_seq_id": index,
        "p2p_seq_id": 0,
        "op_id": index,
        "profiling_name": f"ncclx:{name}",
        "time_created_ns": time.time_ns() + index,
        "input_sizes": [[8]],
        "input_dtypes": ["Float"],
        "output_sizes": [[8]],
        "output_dtypes": ["Float"],
        "state": "scheduled",
        "retired": index == 0 or name == "send",
        "timeout_ms": 600_000,
        "is_p2p": False,
    }
    for index, name in enumerate(names)
]
config = {"world": {"name": "world", "desc": "ncclx", "ranks": "0,1,2"}}
dump = {"version": "2.10", "pg_config": config, "pg_status": {}}
active = [entry for entry in entries if not entry["retired"]]
replies = dump | {"entries": entries}, dump | ({"entries": active} if active else {})


def report(healthy):
    _hub.call("set_reply", "torchcomms_health_check", {"healthy": healthy})


_hub.call("set_reply", "torchcomms_fr_trace_json", *replies)
report(True)
signal.signal(signal.SIGUSR1, lambda *_: report(False))
while True:
    signal.pause()
