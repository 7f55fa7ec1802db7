"""A worker that runs, on its main thread, whatever code the test sends it."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def hold_gil():
    """Hold the GIL until the test calls ``Rank.release_gil``."""
    signal.signal(signal.SIGUSR1, lambda *_: None)
    ctypes.PyDLL(None).sleep(3600)


def let_gloo_finish():
    """Gloo's threads take the GIL to drop a finished operation's tensors.

    One that gets there as the interpreter shuts down aborts the process, with or without rankwatch.
    Reading a file lets go of the GIL, so a thread that waits for it shows as running too.
    """

    def is_busy(thread):
        with contextlib.suppress(OSError):
            return b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes()

    while any(map(is_busy, Path("/proc/self/task").iterdir())):
        time.sleep(0.01)


def obey(**names):
    scope = {**globals(), "timedelta": timedelta, "torch": torch, "time": time, **names}
    connection = socket.socket(socket.AF_UNIX)
    address = os.environ["PUPPET_SOCKET"]  # only a path reaches into another network namespace
    connection.connect(address if address.startswith("/") else "\0" + address)
    stream = connection.makefile("rw")
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
    print(json.dumps([rank, os.getpid()]), file=stream, flush=True)
    try:
        for request in stream:
            scope["result"] = None
            exec(compile(json.loads(request), "/jobs/train.py", "exec"), scope)
            print(json.dumps(scope["result"]), file=stream, flush=True)
    finally:
        let_gloo_finish()


if __name__ == "__main__":
    if "--no-init" not in sys.argv:
        dist.init_process_group("gloo")
    obey()
