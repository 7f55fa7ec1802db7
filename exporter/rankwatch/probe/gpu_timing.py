"""``--gpu-timing``: having NCCL record durations, and keeping their reads away from captures.

A read of the older backend's entries queries CUDA events, which spoils a graph capture. So the
agent reads durations only while a file of ours exists, which it checks under its lock on our
directory. A capture removes the file, and then waits for that lock.

Import this only once the script has loaded torch.distributed.
"""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from rankwatch import runtime
from rankwatch.probe import cuda_api, torch_api


class GpuTiming:
    def __init__(self, directory: Path, wait_for_server: Callable[[], None]) -> None:
        self._file = directory / runtime.MAY_READ_DURATIONS
        self._wait_for_server = wait_for_server
        self._captures: set[int] = set()
        self._changing = threading.RLock()
        self._is_on = torch_api.enable_timing() and cuda_api.on_capture(self._begins, self._ended)
        self.allow_reads()

    def allow_reads(self) -> None:
        with self._changing, contextlib.suppress(OSError):
            if self._is_on and not self._captures:
                self._file.touch()

    def _begins(self, graph: object) -> None:
        with self._changing, contextlib.suppress(OSError):
            self._captures.add(id(graph))
            self._file.unlink()
            self._wait_for_server()

    def _ended(self, graph: object) -> None:
        self._captures.discard(id(graph))
        self.allow_reads()
