"""A worker's cgroups. The count of out-of-memory kills in its own leaves other jobs' out."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from rankwatch import proc
from rankwatch.agent.sources.host import reading
from rankwatch.records.incident import Cgroup

_FILES = {1: ("memory.oom_control", "memory.limit_in_bytes"), 2: ("memory.events", "memory.max")}
_KILLS = re.compile(rb"^oom_kill (\d+)", re.MULTILINE)
_NO_LIMIT = 1 << 62


class MemoryCgroup:
    """The file stays open, since the way to it may lead through a process that has died."""

    def __init__(self, path: PurePosixPath, directory: Path, version: int) -> None:
        events, limit = (directory / name for name in _FILES[version])
        self._file = events.open("rb", buffering=0)
        self._path, text = reading.printable(str(path)), reading.text_of(limit)
        self.limit = int(text) if text.isdecimal() and int(text) < _NO_LIMIT else None
        self.is_whole_host = version == 1 and not path.name and self.limit is None

    def kills(self) -> int | None:
        """None once the cgroup has been removed, and before Linux 4.13."""
        with contextlib.suppress(OSError, ValueError):
            if found := _KILLS.search(os.pread(self._file.fileno(), 4096, 0)):
                return int(found[1])
        return None

    def describe(self) -> Cgroup:
        return Cgroup(self._path, self.limit, self.kills())

    def close(self) -> None:
        self._file.close()


def find(pid: int) -> MemoryCgroup | None:
    # In version 2, a cgroup without the memory controller is counted in one above it.
    for version, path, directory in directories(pid, "memory"):
        with contextlib.suppress(OSError):
            return MemoryCgroup(path, directory, version)
    return None


def directories(pid: int, controller: str) -> Iterator[tuple[int, PurePosixPath, Path]]:
    """The version, path and directory of the process's cgroup, and then of those above it.

    Its own mounts come first, since a sidecar's do not show another container.
    """
    for (version, name), viewer in itertools.product(
        proc.cgroups(pid, controller), (pid, os.getpid())
    ):
        path = PurePosixPath(name)
        for mount in proc.mounts(viewer):
            if _version_of(mount, controller) != version or not path.is_relative_to(mount.root):
                continue
            top, below = Path(proc.seen_by(viewer, mount.point)), path.relative_to(mount.root)
            # A path that leads upwards is outside this mount, whose top is then another's cgroup.
            for own in () if ".." in below.parts else (below, *below.parents):
                yield version, mount.root / own, top / own


def _version_of(mount: proc.Mount, controller: str) -> int | None:
    if mount.kind == "cgroup" and controller in mount.options.split(","):
        return 1
    return 2 if mount.kind == "cgroup2" else None
