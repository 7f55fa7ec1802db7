"""Watching, from outside, a process that is not our child."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_PF_EXITING = 0x4
_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15
_PIDFD_INFO_EXIT = 0x8
_PIDFD_INFO = struct.Struct("Q52xi")


@dataclass(frozen=True)
class Sighting:
    """``state`` is the main thread's letter in ps. ``status`` is set once the process is ending."""

    state: str
    status: int | None


class Process:
    """Bound to one process through descriptors, so that a reused pid cannot mislead it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._directory = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
        self.pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):  # before Linux 5.3, or under seccomp
            self.pidfd = os.pidfd_open(pid)

    def look(self) -> Sighting | None:
        """None once the parent has collected the process."""
        fields = self._read("stat").rpartition(b")")[2].split()
        if len(fields) < 50:
            return None
        ending = fields[0] in (b"Z", b"X") or int(fields[6]) & _PF_EXITING
        return Sighting(fields[0].decode(), _exit_code(int(fields[49])) if ending else None)

    def context_switches(self) -> bytes:
        """A value that changes whenever the main thread has run."""
        return self._read("status").partition(b"voluntary_ctxt_switches")[2]

    def collected_status(self) -> int | None:
        """The exit status after the parent has collected it, which only recent kernels keep."""
        if self.pidfd is None:
            return None
        try:
            answer = fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        except OSError:
            return None
        mask, status = _PIDFD_INFO.unpack(answer)
        return _exit_code(status) if mask & _PIDFD_INFO_EXIT else None

    def close(self) -> None:
        os.close(self._directory)
        if self.pidfd is not None:
            os.close(self.pidfd)

    def _read(self, name: str) -> bytes:
        try:
            fd = os.open(name, os.O_RDONLY, dir_fd=self._directory)
            try:
                return os.read(fd, 65536)
            finally:
                os.close(fd)
        except OSError:
            return b""


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = (path / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(path.name))
    found = list(children[ancestor])
    for pid in found:
        found += children[pid]
    return found


def _exit_code(wait_status: int) -> int:
    """As ``subprocess`` gives it: negative for a signal."""
    return -(wait_status & 0x7F) or wait_status >> 8 & 0xFF
