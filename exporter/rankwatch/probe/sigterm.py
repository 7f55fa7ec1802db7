"""Leaving a trace of SIGTERM, for a rank that has no launcher to report its exit status.

Before Linux 6.15 the agent often misses that status, and would take a cancellation for a crash.
A handler in Python would not run while the rank is blocked. faulthandler's is written in C: it
writes the stack to a file, and then lets the signal do what it would have done.
"""

import contextlib
import faulthandler
import os
import signal
from pathlib import Path

from rankwatch import runtime
from rankwatch.probe.descriptors import Descriptor


class SigtermTrace:
    def __init__(self, directory: Path) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._file = Descriptor(os.open(directory / runtime.TERMINATED, flags, 0o600))
        self._is_on = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if self._is_on:
            faulthandler.register(signal.SIGTERM, self._file.fileno(), False, chain=True)

    def close(self) -> None:
        # Unregistering would replace a handler that the script has set since.
        if self._is_on and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with contextlib.suppress(RuntimeError):
                faulthandler.unregister(signal.SIGTERM)
        self._is_on = False
        self._file.close()
