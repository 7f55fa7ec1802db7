"""Descriptors that the probe keeps open in the script's process.

A script may close every descriptor that it did not open itself, and its own files then get the
same numbers. So each use first checks that the number still stands for the file that we opened.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from rankwatch import proc


class Descriptor:
    """Unlike a file or socket object, it closes nothing when it is garbage collected."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.identity = os.fstat(number)

    def fileno(self) -> int:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._number), self.identity):
                return self._number
        self._number = -1
        raise OSError(errno.EBADF, "the script closed a descriptor of rankwatch's")

    def is_at(self, path: os.PathLike[str]) -> bool:
        try:
            return os.path.samestat(os.stat(path), self.identity)
        except OSError:
            return False

    @contextlib.contextmanager
    def as_socket(self) -> Iterator[socket.socket]:
        """Make no call on it that blocks, so that the check is always a recent one."""
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK  # so that Python changes no flag of it
        borrowed = socket.socket(socket.AF_UNIX, kind, 0, self.fileno())
        try:
            yield borrowed
        finally:
            borrowed.detach()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fileno())
        self._number = -1


def find_listener(path: str) -> tuple[int, int] | None:
    """The number and the inode of the socket that torch has just bound to ``path``."""
    for number in reversed(proc.own_descriptors()):
        with contextlib.suppress(OSError), (found := Descriptor(number)).as_socket() as candidate:
            if candidate.getsockname() == path:
                return number, found.identity.st_ino
    return None
