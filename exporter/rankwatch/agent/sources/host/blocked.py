"""The file on which a thread is blocked. The kernel tells it without a look at the file itself."""

import ctypes
import os
import platform
from collections.abc import Sequence

from rankwatch import proc
from rankwatch.agent.sources.host import mounts
from rankwatch.agent.sources.host.reading import printable
from rankwatch.records.incident import FileWait

_BLOCKED_AFTER = 1.0
_MAX_THREADS = 512
_CURRENT_DIRECTORY = -100
# Each call's number on x86-64 and on arm64. Locks are left out, since they wait for a process.
_ON_DESCRIPTOR = {
    "read": (0, 63),
    "write": (1, 64),
    "fstat": (5, 80),
    "lseek": (8, 62),
    "pread": (17, 67),
    "pwrite": (18, 68),
    "readv": (19, 65),
    "writev": (20, 66),
    "fsync": (74, 82),
    "fdatasync": (75, 83),
    "ftruncate": (77, 46),
    "getdents": (217, 61),
    "fallocate": (285, 47),
}
_ON_PATH = {
    "open": (2, None),
    "stat": (4, None),
    "lstat": (6, None),
    "access": (21, None),
    "rename": (82, None),
    "mkdir": (83, None),
    "unlink": (87, None),
    "readlink": (89, None),
    "statfs": (137, 43),
}
_ON_BOTH = {
    "openat": (257, 56),
    "mkdirat": (258, 34),
    "fstatat": (262, 79),
    "unlinkat": (263, 35),
    "renameat": (264, 38),
    "readlinkat": (267, 78),
    "faccessat": (269, 48),
    "statx": (332, 291),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_CALLS = {
    numbers[_COLUMN]: name
    for name, numbers in (_ON_DESCRIPTOR | _ON_PATH | _ON_BOTH).items()
    if _COLUMN is not None
}
_ON_NAMED_PIPE = ("pipe_", "fifo_", "wait_for_partner")


class BlockedThreads:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._asleep: dict[int, tuple[proc.Sleep, float]] = {}

    def read(self, now: float, *, with_helpers: bool) -> list[FileWait]:
        """Those that have not woken since an earlier read. One that reads a file wakes often.

        ``with_helpers`` adds its other threads and its children to its main thread.
        """
        threads = [(self._pid, self._pid)]
        if with_helpers:
            processes = self._pid, *proc.descendants(self._pid)
            threads = [(pid, pid) for pid in processes]
            threads += [(pid, n) for pid in processes for n in proc.threads(pid) if n != pid]
        before, self._asleep, found = self._asleep, {}, []
        table: tuple[proc.Mount, ...] = ()
        for pid, thread in threads[:_MAX_THREADS]:
            if sleep := proc.sleep_of(pid, thread):
                earlier, since = before.get(thread, (None, now))
                self._asleep[thread] = sleep, since = sleep, since if sleep == earlier else now
                if now - since >= _BLOCKED_AFTER and (sleep.state != "S" or _call(sleep)):
                    table = table or proc.mounts(self._pid)
                    found.append(_wait(pid, thread, round(now - since, 1), sleep, table))
        return list(filter(None, found))


def _call(sleep: proc.Sleep) -> str | None:
    return _CALLS.get(sleep.call[0]) if sleep.call else None


def _wait(
    pid: int, thread: int, seconds: float, sleep: proc.Sleep, table: Sequence[proc.Mount]
) -> FileWait | None:
    call = _call(sleep)
    path = _path(pid, call, sleep.call[1:], table) if call else None
    mount = mounts.holding(path, table) if path else None
    if path and mount and mounts.is_storage(mount):
        # A wait for a local disk cannot be interrupted. FUSE and Lustre also have some that can.
        is_remote = not mounts.is_local(mount) and not any(
            name in sleep.function for name in _ON_NAMED_PIPE
        )
        if sleep.state == "D" or is_remote:
            where = printable(f"{mount.point} ({mount.kind} from {mount.source})")
            return FileWait(pid, thread, seconds, sleep.function, call, printable(path), where)
    return FileWait(pid, thread, seconds, sleep.function, call) if sleep.state == "D" else None


def _path(pid: int, call: str, arguments: Sequence[int], table: Sequence[proc.Mount]) -> str | None:
    descriptor = _CURRENT_DIRECTORY if call in _ON_PATH else ctypes.c_int(arguments[0]).value
    base = proc.path_of(pid, None if descriptor == _CURRENT_DIRECTORY else descriptor)
    if call in _ON_DESCRIPTOR:
        return base
    name = proc.string_at(pid, arguments[call in _ON_BOTH])
    if name is None or not (base or name.startswith("/")):
        return None
    return mounts.resolve(os.path.join(base or "/", name), pid, table)
