"""Running a command so that it cannot tell that it is wrapped.

The command stays in our process group, so the terminal and job control work as they would without
us. Signals are taken synchronously and passed on, unless the command was sent them too.
"""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from rankwatch import proc

STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
_FORWARDED = STOP_SIGNALS | {
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGURG,
    signal.SIGWINCH,
    signal.SIGXCPU,
    signal.SIGABRT,
    signal.SIGPWR,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_SET_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_GROUP_SIGNAL_DELAY = 0.05


class Child:
    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self.status: int | None = None
        """None until the command has ended. A negative status is a signal."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        inherited = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        self._detector = _GroupSignalDetector()
        self.pid = os.posix_spawnp(
            command[0], list(command), environ, setsigmask=inherited, setsigdef=_SET_BY_PYTHON
        )

    def wait(self, timeout: float) -> int | None:
        """Wait for the command to end or for a signal. Returns the signal, already passed on."""
        received = _take_signal(timeout)
        self._reap()
        if received is None or received == signal.SIGCHLD:
            return None
        if self.status is None and not self._was_sent_too(received):
            os.kill(self.pid, received)
        return received

    def ignores(self, number: int) -> bool:
        """As SIGHUP is under nohup. A launcher may still handle what it has inherited so."""
        is_inherited = signal.getsignal(number) is signal.SIG_IGN
        return proc.ignores(self.pid, number) if self.status is None else is_inherited

    def _was_sent_too(self, number: int) -> bool:
        return self._detector.got(number) and os.getpgid(self.pid) == os.getpgrp()

    def _reap(self) -> None:
        """Reap every child, because a container's first process also inherits all orphans."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])


def _take_signal(timeout: float) -> int | None:
    """Call libc: ``signal.sigtimedwait`` invents a signal if we are suspended past the timeout."""
    libc, awaited = ctypes.CDLL(None), (ctypes.c_uint64 * 16)()
    for number in _AWAITED:
        libc.sigaddset(awaited, int(number))
    limit = (ctypes.c_long * 2)(int(timeout), int(timeout % 1 * 1e9))
    taken: int = libc.sigtimedwait(awaited, None, limit)
    return taken if taken > 0 else None


class _GroupSignalDetector:
    """An idle process beside the command, which shows whether a signal went to the whole group.

    Ctrl-C, ``killpg`` and ``scancel`` reach the command by themselves. A second copy from us
    would cut short the shutdown, or the checkpoint, that the first one began.
    """

    def __init__(self) -> None:
        self._process = self._start()

    def got(self, number: int) -> bool:
        if self._process is None:
            return False
        time.sleep(_GROUP_SIGNAL_DELAY)  # a scheduler signals its processes one by one
        if not proc.is_pending(self._process.pid, number):
            return False
        self._process.communicate()  # the signal stays pending in it for good, so replace it
        self._process = self._start()
        return True

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        """The process inherits our blocked signals, and ends when its pipe from us closes."""
        try:
            return subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        except OSError:
            return None


def exec_command(command: Sequence[str]) -> NoReturn:
    for number in _SET_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))


def exit_like(status: int) -> NoReturn:
    """End as the command did, so that a shell or scheduler sees the same status or signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the useful one
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
        status = 128 - status  # a container's first process cannot signal itself
    sys.exit(status)
