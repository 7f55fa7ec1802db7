"""One rank of a job that uses TorchComms alone, whose replies follow its source.

Rank 2 never enters the second all_reduce. SIGUSR1 makes the health check fail.
"""

import json
import os
import signal
import time

from torch import recorder

RANK = int(os.environ["RANK"])
health = {"healthy": True}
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


def trace(includecollectives="true", onlyactive="false"):
    shown = [entry for entry in entries if onlyactive == "false" or not entry["retired"]]
    config = {"world": {"name": "world", "desc": "ncclx", "ranks": "0,1,2"}}
    dump = {"version": "2.10", "pg_config": config, "pg_status": {}}
    return json.dumps(dump | ({"entries": shown} if shown else {})).encode()


recorder.HANDLERS["torchcomms_fr_trace_json"] = trace
recorder.HANDLERS["torchcomms_health_check"] = lambda: json.dumps(health).encode()
signal.signal(signal.SIGUSR1, lambda *_: health.update(healthy=False))
__import__("torch.distributed.distributed_c10d")
while True:
    signal.pause()
