"""A process's journal: JSON lines that say who it is, which groups it has and how it ended.

It is a file because an agent that starts late, or starts again, must learn all this about a
worker that can no longer answer. ``records/journal.py`` lists the events.

A job that keeps making groups would fill the disk with them. So a long journal is rotated: it
continues in the file ``sequel``, which starts with the events that still apply and is rotated too.
"""

import contextlib
import ctypes
import errno
import json
import os
import shutil
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from rankwatch import proc, runtime
from rankwatch.options import Options
from rankwatch.probe import identity
from rankwatch.probe.descriptors import Descriptor

FORMAT = 1

_ROTATE_SIZE = 256 << 10
_RESERVE = 64 << 10
_MAX_DESTROYED_GROUPS = 300
_FALLOC_FL_KEEP_SIZE = 1


class _File(Descriptor):
    """Its space is allocated ahead, so that the last event can be written on a full disk."""

    def __init__(self, path: Path, room: int) -> None:
        super().__init__(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600))
        self.size = 0
        self.room = room
        with contextlib.suppress(AttributeError, OSError):
            start, length = ctypes.c_int64(0), ctypes.c_int64(room + _RESERVE)
            ctypes.CDLL(None).fallocate(self.fileno(), _FALLOC_FL_KEEP_SIZE, start, length)

    def append(self, data: bytes) -> None:
        if os.write(self.fileno(), data) != len(data):
            raise OSError(errno.ENOSPC, "no space left for the journal")
        self.size += len(data)


class _Summary:
    """The lines that an agent which starts now would need."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, object], bytes] = {}
        self._groups: dict[object, bytes] = {}
        self._destroyed: deque[bytes] = deque(maxlen=_MAX_DESTROYED_GROUPS)

    def note(self, event: str, fields: dict[str, object], line: bytes) -> None:
        if event == "group":
            self._groups[fields["serial"]] = line
        elif event == "destroyed":
            self._destroyed.append(self._groups.pop(fields["serial"], b"") + line)
        else:
            self._latest[event, fields.get("backend")] = line

    def text(self) -> bytes:
        return b"".join([*self._latest.values(), *self._destroyed, *self._groups.values()])


class Journal:
    def __init__(self, agent_dir: runtime.AgentDir, kind: str, **hello: object) -> None:
        self.name = f"{kind}-{os.getpid()}-{os.urandom(4).hex()}"
        self.directory = agent_dir.path / self.name
        self._paths = [str(self.directory / n) for n in (runtime.JOURNAL, runtime.NEXT_JOURNAL)]
        self._agent_dir = agent_dir
        self._summary = _Summary()
        self._writing = threading.RLock()
        hello = {"format": FORMAT, "pid": os.getpid(), "at": time.monotonic(), **hello}
        self._hello = _line("hello", {"slurm_task": identity.slurm_task(os.environ), **hello})
        # Built under a hidden name, so that the agent never finds a journal without its lock.
        draft = agent_dir.path / f".{self.name}"
        try:
            agent_dir.make()  # see AgentDir.remove_if_unused
            draft.mkdir(mode=0o700)
            self._first = self._latest = _File(draft / runtime.JOURNAL, _ROTATE_SIZE)
            self._locked = [self._first]
            runtime.take_lock(self._first.fileno())
            self._first.append(self._hello)
            draft.rename(self.directory)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise runtime.unwritable(f"{agent_dir.path} ({error.strerror})") from None

    def write(self, event: str, **fields: object) -> None:
        line = _line(event, fields)
        with self._writing:
            self._latest.append(line)
            self._summary.note(event, fields, line)
            if event == "destroyed" and self._latest.size > self._latest.room:
                self._rotate()

    def write_settings(self, options: Options) -> None:
        self.write("settings", **options.of_job())

    def close(self) -> None:
        """Release the lock. The agent then forgets a live process, and does not call it dead."""
        for file in (*self._locked, self._latest):
            file.close()

    @property
    def is_open(self) -> bool:
        try:
            return self._latest.fileno() >= 0
        except OSError:
            return False

    def restore(self) -> bool:
        """Write the files again if a cleaner has removed one. Returns whether it had.

        The agent follows into the next file, as after a rotation, and goes on asking about the
        old lock. An agent that starts later finds the new one.
        """
        path, next_path = self._paths
        with self._writing:
            has_first = self._first.is_at(path)
            has_latest = self._latest is self._first or self._latest.is_at(next_path)
            if (has_first and has_latest) or not self.is_open:
                return False
            self._agent_dir.make()
            self.directory.mkdir(mode=0o700, exist_ok=True)
            self._rotate()
            if not has_first:
                first = _File(draft := self.directory / f".{runtime.JOURNAL}", 0)
                self._locked.append(first)
                runtime.take_lock(first.fileno())
                first.append(self._hello + self._summary.text() + _line("continued", {}))
                draft.rename(path)
                self._first = first
            return True

    def tidy(self) -> None:
        """Removing the directory is the agent's job, unless there is no agent."""
        if not self._agent_dir.agent().alive:
            shutil.rmtree(self.directory, ignore_errors=True)
            self._agent_dir.remove_if_unused()

    def _rotate(self) -> None:
        """Continue in a new file. The first file stays, since it holds the lock."""
        text, draft, file = self._summary.text(), self.directory / f".{runtime.NEXT_JOURNAL}", None
        try:
            file = _File(draft, len(text) + max(len(text), _ROTATE_SIZE))
            file.append(text)
            draft.rename(self.directory / runtime.NEXT_JOURNAL)
        except OSError:  # the disk is full: use the reserved space, and try again later
            self._latest.room += _RESERVE // 4
            if file:
                file.close()
            return
        ended, self._latest = self._latest, file
        ended.append(_line("continued", {}))
        if ended not in self._locked:
            ended.close()


def tell_launcher(directory: Path, event: str, **fields: object) -> None:
    """Add a line to the journal of the ``rankwatch run`` above this process."""
    name = runtime.NEXT_JOURNAL if (directory / runtime.NEXT_JOURNAL).exists() else runtime.JOURNAL
    with contextlib.suppress(OSError), open(directory / name, "ab") as file:
        file.write(_line(event, fields))


def _line(event: str, fields: dict[str, object]) -> bytes:
    text = json.dumps({"event": event, **fields}, ensure_ascii=False) + "\n"
    return text.encode(errors="replace")


def of_ancestors(agent_dir: runtime.AgentDir) -> dict[str, dict[str, Any]]:
    """The journals of this process's ancestors, by name and nearest first."""
    found = {}
    for pid in proc.ancestors(os.getpid()):
        for directory in agent_dir.path.glob(f"*-{pid}-*"):
            if runtime.journal_holder(directory) == pid:
                found[directory.name] = latest_events(directory)
    return found


def latest_events(directory: Path) -> dict[str, Any]:
    """The latest event of each kind in another process's journal."""
    latest: dict[str, Any] = {}
    for name in (runtime.JOURNAL, runtime.NEXT_JOURNAL):
        with contextlib.suppress(OSError, ValueError):
            for line in (directory / name).read_bytes().splitlines():
                event = json.loads(line)
                latest[event["event"]] = event
    return latest
