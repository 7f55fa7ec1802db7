"""The file systems that one rank uses, and which of them is to blame for being full."""

import asyncio
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rankwatch import proc
from rankwatch.agent.sources.host import infiniband, mounts
from rankwatch.agent.sources.host.reading import Reading
from rankwatch.proc import Mount
from rankwatch.records.incident import Disk

BUS_ERROR = "Bus error"
_NO_SPACE = re.compile(r"No space left|PytorchStreamWriter failed writing|unexpected pos \d+ vs")
_OF_SHARED_MEMORY = re.compile(f"shared memory|</torch_|/dev/shm|{BUS_ERROR}")
_PATH_IN_ERROR = re.compile(r"No space left on device: '([^']+)'")
_MAX_DISKS, _MAX_ARGUMENTS = 64, 32
# Measuring a remote mount takes a child process, and a call to its server.
_SHARED_FOR, _REMOTE_SHARED_FOR = 0.4, 15.0

Spaces = Callable[[Mount], Reading[os.statvfs_result]]


@dataclass(frozen=True)
class FileUse:
    table: Sequence[Mount] = ()
    directory: str | None = None
    written: frozenset[str] = frozenset()
    """The devices on which it has a file open for writing."""
    named: frozenset[str] = frozenset()
    """The devices of its working directory, and of the paths among its arguments."""
    adapters: frozenset[str] = frozenset()
    """The InfiniBand adapters that it has open."""


def read_use(pid: int, own_directory: Path) -> FileUse:
    """The probe's files in ``own_directory`` do not count."""
    files = {f for f in proc.files_open_for_writing(pid) if f"/{own_directory.name}/" not in f}
    directory = proc.path_of(pid, None)
    given = (word.rpartition("=")[2] for word in proc.arguments(pid))
    paths = [word for word in given if word.startswith("/")][:_MAX_ARGUMENTS]
    if not (table := proc.mounts(pid)):  # this is read last, so that the rest is known to be whole
        raise ProcessLookupError("the process has ended")
    named = [mounts.resolve(path, pid, table) for path in filter(None, [directory, *paths])]
    adapters = frozenset(infiniband.devices_behind(files))
    return FileUse(table, directory, _devices(files, table), _devices(named, table), adapters)


def _devices(paths: Iterable[str], table: Sequence[Mount]) -> frozenset[str]:
    return frozenset(mount.device for path in paths if (mount := mounts.holding(path, table)))


class RankDisks:
    def __init__(self, spaces: Spaces, viewers: Sequence[int], clock: Callable[[], float]) -> None:
        self._spaces, self._viewers = spaces, viewers
        self._use = FileUse()
        self._measured: list[Mount] = []
        self._had_room: set[str] = set()
        self._in_error: Reading[Mount | None] = Reading(clock)

    async def note_start(self, use: FileUse) -> None:
        local = list(filter(mounts.is_local, _writable(use)))
        await self._measure(local, _REMOTE_SHARED_FOR)
        spaces = ((mount.device, self._spaces(mount).value) for mount in local)
        self._had_room = {device for device, space in spaces if space and not mounts.is_full(space)}

    async def read(self, use: FileUse, error: str | None) -> None:
        """Others than its own are measured only if its error says that some disk is full."""
        self._use, lacks_space = use, bool(_NO_SPACE.search(error or ""))
        own = use.written | use.named
        self._measured = [
            mount
            for mount in _writable(use)
            if lacks_space or mount.device in own or mount.point == mounts.SHARED_MEMORY
        ]
        reads = [self._measure(self._measured, _SHARED_FOR if lacks_space else _REMOTE_SHARED_FOR)]
        if found := _PATH_IN_ERROR.search(error or ""):
            reads.append(self._in_error.take(functools.partial(self._mount_of, found[1])))
        await asyncio.gather(*reads)

    def describe(self) -> tuple[Disk, ...]:
        return tuple(map(self._describe, self._measured))

    def signs(self, error: str | None) -> list[str]:
        return [_sign(self._describe(mount)) for mount in self._to_blame(error)]

    def _to_blame(self, error: str | None) -> list[Mount]:
        use, full = self._use, [mount for mount in self._measured if self._is_full(mount)]
        if error is None:  # root can go on writing to the blocks that are reserved for it
            written = (mount for mount in full if mount.device in use.written)
            return [mount for mount in written if self._is_full(mount, for_root=not os.geteuid())]
        if _OF_SHARED_MEMORY.search(error):
            return [mount for mount in full if mount.point == mounts.SHARED_MEMORY]
        if not _NO_SPACE.search(error):
            return []
        if _PATH_IN_ERROR.search(error):
            named = self._in_error.value
            return [mount for mount in full if named and mount.device == named.device]
        # A failed write does not name its file, which is closed by now. So it takes one disk that
        # is full while no other can be, and a reason to think that the rank wrote there.
        remote = [mount for mount in self._measured if not mounts.is_local(mount)]
        is_unsure = any(self._describe(mount).total_bytes is None for mount in remote)
        likely = [m for m in full if m.device in use.written | use.named | self._had_room]
        candidates = [*likely, *(m for m in full if m in remote and m not in likely)]
        candidates = candidates or ([] if remote else full)
        return candidates if len(candidates) == 1 and not is_unsure else []

    def _is_full(self, mount: Mount, *, for_root: bool = False) -> bool:
        reading = self._spaces(mount)
        space = None if reading.problem else reading.value
        return space is not None and mounts.is_full(space, for_root=for_root)

    def _describe(self, mount: Mount) -> Disk:
        reading = self._spaces(mount)
        if reading.problem or (space := reading.value) is None:
            return mounts.unmeasured(mount, reading.problem or "it has not answered yet")
        return msgspec.structs.replace(
            mounts.unmeasured(mount),
            is_full=mounts.is_full(space),
            total_bytes=space.f_blocks * space.f_frsize,
            free_bytes=space.f_bavail * space.f_frsize,
            free_inodes=space.f_ffree if space.f_files else None,
        )

    async def _measure(self, chosen: Iterable[Mount], remote_max_age: float) -> None:
        reads = (
            self._spaces(mount).take(
                functools.partial(mounts.measure, mount, self._viewers),
                _SHARED_FOR if mounts.is_local(mount) else remote_max_age,
            )
            for mount in chosen
        )
        await asyncio.gather(*reads)

    def _mount_of(self, name: str) -> Mount | None:
        table, path = self._use.table, os.path.join(self._use.directory or "", name)
        viewer = next((pid for pid in self._viewers if proc.mounts(pid)), None)
        if viewer is None or not path.startswith("/"):
            return None
        return mounts.holding(mounts.resolve(path, viewer, table), table)


def _writable(use: FileUse) -> list[Mount]:
    """One mount of each file system, with those that it uses first."""
    found: dict[str, Mount] = {}
    shown = {mount.point: mount for mount in use.table}.values()
    for mount in sorted(shown, key=lambda mount: len(mount.point)):
        if mount.is_writable and mounts.is_storage(mount):
            found.setdefault(mount.device, mount)
    own = use.written | use.named
    return sorted(found.values(), key=lambda mount: mount.device not in own)[:_MAX_DISKS]


def _sign(disk: Disk) -> str:
    what = f"{disk.mount} ({disk.kind} from {disk.source})"
    if disk.mount == mounts.SHARED_MEMORY:
        return f"{disk.mount} is full at {(disk.total_bytes or 0) >> 20} MB"
    if disk.is_local:
        return f"the local disk {what} is full" + ", with no inode left" * (disk.free_inodes == 0)
    return f"No space left on device: the mount {what} is full"
