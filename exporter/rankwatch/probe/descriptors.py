"""Descriptors that the probe keeps open in the script's process.

A script may close every descriptor that it did not open itself, and its own files then get the
same numbers. So each use first checks that the number still stands for the file that we opened.
"""

import _socket
import contextlib
import errno
import os
from collections.abc import Callable

from rankwatch import proc


class _BorrowedSocket(_socket.socket):
    """gevent and its kind replace ``socket.socket``, with a class that would close the number."""

    _accept: Callable[[], tuple[int, object]]

    def __del__(self) -> None:
        """It closes nothing, since the number may be the script's by now."""

    def accept(self) -> int:
        return self._accept()[0]


class Descriptor:
    """Unlike a file or socket object, it closes nothing when it is garbage collected."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._socket: _BorrowedSocket | None = None
        self.identity = os.fstat(number)

    def fileno(self) -> int:
        if not self.is_at(self._number):
            self._number = -1
            raise OSError(errno.EBADF, "the script closed a descriptor of rankwatch's")
        return self._number

    def is_at(self, where: os.PathLike[str] | str | int) -> bool:
        try:
            return os.path.samestat(os.stat(where), self.identity)
        except OSError:
            return False

    def as_socket(self) -> _BorrowedSocket:
        """Make one call on it, which does not block, so that the check is always a recent one."""
        number = self.fileno()
        if self._socket is None:
            kind = _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK  # so that Python changes no flag
            self._socket = _BorrowedSocket(_socket.AF_UNIX, kind, 0, number)
        return self._socket

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fileno())
        self._number = -1


def find_listener(path: str) -> tuple[int, int] | None:
    """The number and the inode of the socket that torch has just bound to ``path``."""
    for number in reversed(proc.own_descriptors()):
        with contextlib.suppress(OSError):
            if (found := Descriptor(number)).as_socket().getsockname() == path:
                return number, found.identity.st_ino
    return None
