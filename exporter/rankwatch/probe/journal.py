"""A process's journal: JSON lines that say who it is, which groups it has and how it ended.

It is a file because an agent that starts late, or starts again, must learn all this about a
worker that can no longer answer. ``records/journal.py`` lists the events.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

from rankwatch import runtime
from rankwatch.options import Options

FORMAT = 1


class Journal:
    def __init__(self, place: runtime.Place, kind: str, **hello: object) -> None:
        self.name = f"{kind}-{os.getpid()}-{os.urandom(4).hex()}"
        self.directory = place.path / self.name
        self._place = place
        # Built under a hidden name, so that the agent never finds a journal without its lock.
        draft = place.path / f".{self.name}"
        try:
            draft.mkdir(mode=0o700)
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._fd = os.open(draft / runtime.JOURNAL, flags, 0o600)
            self._file = os.fstat(self._fd)
            runtime.take_lock(self._fd)
            self.write("hello", format=FORMAT, pid=os.getpid(), at=time.monotonic(), **hello)
            draft.rename(self.directory)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise runtime.unwritable(f"{place.path} ({error.strerror})") from None

    def write(self, event: str, **fields: object) -> None:
        if not self._is_ours():
            raise OSError(errno.EBADF, "the journal's descriptor was closed by the script")
        data = _line(event, fields)
        if os.write(self._fd, data) != len(data):
            raise OSError(errno.ENOSPC, f"no space left in {self._place.path}")

    def write_settings(self, options: Options) -> None:
        self.write("settings", **options.of_job())

    def close(self) -> None:
        """Let go. The agent forgets a live process that does, without calling it dead."""
        if self._is_ours():
            os.close(self._fd)
        self._fd = -1

    def tidy(self) -> None:
        """Removing the directory is the agent's job, unless there is no agent."""
        if not self._place.agent().alive:
            shutil.rmtree(self.directory, ignore_errors=True)

    def _is_ours(self) -> bool:
        """A script that closes all descriptors may have reused the number for its own file."""
        try:
            return os.path.samestat(os.fstat(self._fd), self._file)
        except OSError:
            return False


def tell_launcher(directory: Path, event: str, **fields: object) -> None:
    """Add a line to the journal of the ``rankwatch run`` above this process."""
    with contextlib.suppress(OSError), open(directory / runtime.JOURNAL, "ab") as file:
        file.write(_line(event, fields))


def _line(event: str, fields: dict[str, object]) -> bytes:
    text = json.dumps({"event": event, **fields}, ensure_ascii=False) + "\n"
    return text.encode(errors="replace")


def of_ancestors(place: runtime.Place) -> dict[str, dict[str, Any]]:
    """The journals of this process's ancestors, by name: the latest event of each kind."""
    found = {}
    for pid in ancestors_of(os.getpid()):
        for directory in place.path.glob(f"[!.]*-{pid}-*"):
            if runtime.journal_holder(directory) == pid:
                latest: dict[str, Any] = {}
                with contextlib.suppress(OSError, ValueError):
                    for line in (directory / runtime.JOURNAL).read_bytes().splitlines():
                        event = json.loads(line)
                        latest[event["event"]] = event
                found[directory.name] = latest
    return found


def ancestors_of(pid: int) -> list[int]:
    pids: list[int] = []
    with contextlib.suppress(OSError):
        while True:
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
            if pid <= 0 or pid in pids:
                break
            pids.append(pid)
    return pids
