"""The incident directory. These functions block and the disk may be remote, so use threads."""

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Collection
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent import logs
from rankwatch.incidents import folder, guard, index, report
from rankwatch.records.incident import MANIFEST, REPORT, ROUTINE, Manifest, slug

_WORTH = {**dict.fromkeys(ROUTINE, 0), "request": 1}


class Folder:
    """A new incident. It never takes more than ``budget`` bytes."""

    def __init__(
        self, directory: Path, run: str, trigger: str, budget: int, group: str | None = None
    ) -> None:
        runtime.make_incident_dir(directory, group)
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.path = directory / f"{stamp}-{slug(run)}-{trigger}-{os.urandom(3).hex()}"
        self.path.mkdir(mode=0o700)
        self.warning = _share(self.path, group) if group else None
        """Why the group cannot read it."""
        self._budget = budget
        self._sizes: dict[str, int] = {}

    def begin(self, manifest: bytes, token_files: Collection[str]) -> None:
        if token_files:
            folder.write(self.path, guard.FILE, guard.make(token_files))
        self.write(MANIFEST, manifest)

    def write(self, name: str, data: bytes) -> None:
        """Atomically. An older file of that name stays until the new one is complete."""
        if len(data) > self._room_for(name) and self._sizes.pop(REPORT, 0):
            (self.path / REPORT).unlink(missing_ok=True)  # it can be made again from the rest
        if len(data) > self._room_for(name) and name != MANIFEST:
            raise OSError(errno.EDQUOT, "over --incident-bytes")
        folder.write(self.path, name, data)
        self._sizes[name] = len(data)

    def write_report(self, manifest: Manifest) -> None:
        """No evidence is lost without it, so a failure is only logged."""
        if data := _report(self.path, manifest):
            with contextlib.suppress(OSError):
                self.write(REPORT, data)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _room_for(self, name: str) -> int:
        return self._budget - sum(n for other, n in list(self._sizes.items()) if other != name)


def renew_report(path: Path) -> None:
    with contextlib.suppress(OSError):
        if (path / REPORT).exists() and (data := _report(path)):
            folder.write(path, REPORT, data)


def prune(newest: Path, max_count: int, max_bytes: int) -> None:
    """Periodic incidents and pauses go first, even the newest, then requests, then the rest.

    Only those of the newest one's owner count, since users may share the directory.
    """
    try:
        owner, sizes = newest.stat().st_uid, {}
    except FileNotFoundError:  # another agent has just pruned
        return
    worth = {}
    for found in reversed(index.listing(newest.parent).found):
        path = newest.parent / found.entry.id
        with contextlib.suppress(OSError), folder.Folder(path) as opened:
            if opened.owner() == owner:
                sizes[path] = sum(opened.sizes().values())
                worth[path] = _WORTH.get(found.entry.trigger or "", 2)
    count, size = len(sizes), sum(sizes.values())
    for path in sorted(worth, key=worth.__getitem__):
        if (count > max_count or size > max_bytes) and (path != newest or not worth[path]):
            shutil.rmtree(path, ignore_errors=True)
            count, size = count - 1, size - sizes[path]


def _report(path: Path, manifest: Manifest | None = None) -> bytes | None:
    try:
        return report.render(path, manifest)
    except Exception as error:
        logs.warn_once(f"cannot make {REPORT} for an incident in {path.parent}: {error!r}")
        return None


def _share(path: Path, group: str) -> str | None:
    try:
        runtime.share_with_group(path, group)
        directory = path.parent.stat()
        is_theirs = directory.st_gid == path.stat().st_gid
        needed = stat.S_IRGRP | stat.S_IXGRP if is_theirs else stat.S_IROTH | stat.S_IXOTH
        if directory.st_mode & needed == needed:
            return None
        why = "it may not list the directory"
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or str(error)
    return (
        f"--incident-group: {group} cannot read the incidents in {path.parent} ({why}); have root "
        f"prepare that directory with: install -d -m 3777 -g {group} DIR"
    )
