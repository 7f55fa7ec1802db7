"""The file that keeps a job's totals for its next attempt or agent. These functions block."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

import msgspec

from rankwatch import runtime
from rankwatch.agent.lost_time.totals import Totals
from rankwatch.incidents.folder import Folder
from rankwatch.records.bounds import Amount
from rankwatch.records.incident import slug

KEPT_FOR = 7 * 24 * 3600.0
# Every version fills the same block, so that a disk which has become full still takes it.
_SIZE = 1024


class _Saved(msgspec.Struct, frozen=True):
    totals: Totals
    at: Amount


class TotalsFile:
    """It is in a folder of the user's own, since users may share ``parent``."""

    def __init__(self, parent: Path, run: str, incident_dir: Path) -> None:
        """The incident directory tells apart the jobs of two projects that chose the same name."""
        self.directory = parent / f"totals_{os.getuid()}"
        job = f"{incident_dir}\0{run}".encode(errors="replace")
        digest = hashlib.sha256(job).hexdigest()[:12]
        self._name = f"{slug(run)}-{digest}.json"

    def read(self) -> tuple[Totals, float] | None:
        """With the time at which they were saved. None if there are none that can be used."""
        with contextlib.suppress(OSError), Folder(self.directory) as folder:
            if folder.owner() == os.getuid():
                saved = folder.read(self._name, _Saved, _SIZE)
                if saved and time.time() - saved.at < KEPT_FOR:
                    return saved.totals, saved.at
        return None

    def write(self, totals: Totals, at: float) -> None:
        """In place, with one call. A rename would make some file systems wait for the disk."""
        runtime.make_private_directory(self.directory)
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open(self.directory / self._name, flags, 0o600)
        try:
            os.write(fd, msgspec.json.encode(_Saved(totals, at)).ljust(_SIZE))
            if os.fstat(fd).st_size > _SIZE:
                os.ftruncate(fd, _SIZE)
        finally:
            os.close(fd)

    def remove_old(self) -> None:
        """Of other runs. Call it after ``write``, since a file server has a clock of its own."""
        with contextlib.suppress(OSError):
            runtime.make_private_directory(self.directory)
            now = (self.directory / self._name).stat().st_mtime
            for path in self.directory.glob("*.json"):
                with contextlib.suppress(OSError):
                    if now - path.lstat().st_mtime > KEPT_FOR:
                        path.unlink()
