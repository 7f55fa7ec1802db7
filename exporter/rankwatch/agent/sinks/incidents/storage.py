"""The incident directory. These functions block and the disk may be remote, so use threads."""

import contextlib
import errno
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from rankwatch import runtime
from rankwatch.records.incident import MANIFEST, NAME, Manifest


@dataclass(frozen=True)
class Stored:
    path: Path
    size: int
    files: list[str]
    manifest: Manifest | None


class Folder:
    """A new incident. It never takes more than ``budget`` bytes."""

    def __init__(self, directory: Path, run: str, trigger: str, budget: int) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        slug = re.sub(r"[^A-Za-z0-9_.]+", "-", run).strip("-.")[:60] or "run"
        self.path = directory / f"{stamp}-{slug}-{trigger}-{os.urandom(3).hex()}"
        self.path.mkdir(mode=0o700)
        self._budget = budget
        self._sizes: dict[str, int] = {}

    def write(self, name: str, data: bytes) -> None:
        """Atomically. An older file of that name stays until the new one is complete."""
        others = sum(size for other, size in list(self._sizes.items()) if other != name)
        if others + len(data) > self._budget and name != MANIFEST:
            raise OSError(errno.EDQUOT, "over --incident-bytes")
        runtime.write_atomically(self.path / name, data, sync=True)
        self._sizes[name] = len(data)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()


def listing(directory: Path) -> list[Stored]:
    """Newest first. Whatever is not named like an incident is not ours, and is left alone."""
    found: list[Stored] = []
    with contextlib.suppress(OSError):
        found += filter(None, (look_up(directory, name) for name in os.listdir(directory)))
    return sorted(found, key=lambda s: (s.manifest.created if s.manifest else "", s.path))[::-1]


def look_up(directory: Path, name: str) -> Stored | None:
    path = directory / name
    if not NAME.fullmatch(name) or path.is_symlink():
        return None
    try:
        sizes = {
            e.name: e.stat().st_size for e in os.scandir(path) if e.is_file(follow_symlinks=False)
        }
    except OSError:
        return None
    manifest = None
    with contextlib.suppress(OSError, msgspec.MsgspecError, UnicodeError):
        manifest = msgspec.json.decode((path / MANIFEST).read_bytes(), type=Manifest)
    files = sorted(name for name in sizes if not name.startswith("."))
    return Stored(path, sum(sizes.values()), files, manifest)


def prune(newest: Path, max_count: int, max_bytes: int) -> None:
    """Periodic incidents and pauses go first, even the newest, then requests, then the rest."""
    stored = listing(newest.parent)
    count, size = len(stored), sum(found.size for found in stored)

    def worth(found: Stored) -> int:
        trigger = getattr(found.manifest, "trigger", "")
        return {"periodic": 0, "pause": 0, "request": 1}.get(trigger, 2)

    oldest_first = [found for found in reversed(stored) if found.path != newest or not worth(found)]
    for found in sorted(oldest_first, key=worth):
        if count > max_count or size > max_bytes:
            shutil.rmtree(found.path, ignore_errors=True)
            count, size = count - 1, size - found.size


def pack(stored: Stored, into: IO[bytes]) -> None:
    import tarfile  # most agents never make an archive

    with tarfile.open(fileobj=into, mode="w|") as archive:
        for name in stored.files:
            with contextlib.suppress(FileNotFoundError):
                archive.add(stored.path / name, f"{stored.path.name}/{name}")
