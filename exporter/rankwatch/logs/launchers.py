"""Parsing what torchrun, srun, mpirun, DeepSpeed and mp.spawn say about how workers ended."""

import contextlib
import re
import signal
from collections.abc import Hashable
from dataclasses import dataclass

from rankwatch import ranks
from rankwatch.logs.events import Event, Exit, Restart, Stopped, TasksExit
from rankwatch.logs.lines import Line

NEEDLES = (
    "failed (exitcode",
    "closing signal",
    "will restart worker group",
    "Root Cause (first",
    "host      :",
    "rank      :",
    "exitcode  :",
    "srun: error: ",
    "noticed that process rank",
    "exits with return code",
    "terminated with signal",
)
_ANY = re.compile("|".join(map(re.escape, NEEDLES)))
_MAX_TABLES, _MAX_TASKS = 4096, 1024

_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,3}) \(pid: (\d{1,9})\)")
_LAUNCHER_PID = re.compile(r"\d:\d\d:[\d.]+ (\d{1,18}) ")
_STOPPED = re.compile(r"Sending process (\d{1,9}) closing signal")
_HOST = re.compile(r"host      : ([\w.-]{1,255})$")
_RANK = re.compile(r"rank      : (\d{1,6}) \(local_rank: (\d{1,3})\)")
_STATUS = re.compile(r"exitcode  : (-?\d{1,3}) \(pid: (\d{1,9})\)")
_SRUN = re.compile(r"srun: error: ([\w.-]{1,255}): tasks? ([\d,-]{1,200}): (.+)")
_SRUN_STATUS = re.compile(r"Exited with exit code (\d{1,3})")
_SRUN_SIGNALS = {
    "Out Of Memory": signal.SIGKILL,
    "Killed": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
    "Aborted": signal.SIGABRT,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
}
_MPIRUN = re.compile(
    r"noticed that process rank (\d{1,6}) with PID \d+ on node ([\w.-]{1,255}) exited on "
    r"signal (\d{1,2})"
)
_DEEPSPEED = re.compile(r"exits with return code = (-?\d{1,3})")
_SPAWN = re.compile(r"process (\d{1,3}) terminated with signal (SIG[A-Z]+)")


@dataclass
class _Entry:
    """What has been read of one entry in torchrun's table."""

    host: str | None = None
    rank: int | None = None
    local_rank: int | None = None
    is_root_cause: bool = False
    is_mixed: bool = False


class Launchers:
    """The parser for one file."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._latest: Exit | None = None

    def owner_of_traceback(self, line: Line) -> int | None:
        """With ``@record``, an entry of torchrun's table ends in its rank's traceback."""
        latest = self._latest
        is_in_table = latest and latest.writer == line.writer and "traceback : " in line.body
        return latest.rank if latest and is_in_table else None

    def parse(self, line: Line) -> Event | None:
        if not _ANY.search(line.body):
            return None
        return self._table(line) or _torchrun(line) or _tasks(line) or _other(line)

    def _table(self, line: Line) -> Exit | None:
        if len(self._entries) > _MAX_TABLES:
            del self._entries[next(iter(self._entries))]
        entry = self._entries.setdefault(line.writer.launcher, _Entry())
        if "Root Cause (first" in line.body:
            entry.is_root_cause = True
        elif found := _HOST.search(line.body):
            # Two hosts' tables have mixed if a field comes twice, and the rank is then in doubt.
            entry.is_mixed |= entry.host is not None
            entry.host = found[1]
        elif found := _RANK.search(line.body):
            entry.is_mixed |= entry.rank is not None
            entry.rank, entry.local_rank = int(found[1]), int(found[2])
        elif (found := _STATUS.search(line.body)) and entry.rank is not None:
            del self._entries[line.writer.launcher]
            if entry.is_mixed:
                self._latest = None
                return Exit(line.place, line.writer, int(found[1]), pid=int(found[2]))
            who = entry.rank, entry.local_rank, int(found[2]), entry.host
            self._latest = Exit(line.place, line.writer, int(found[1]), *who, entry.is_root_cause)
            return self._latest
        return None


def _torchrun(line: Line) -> Event | None:
    if found := _FAILED.search(line.body):
        own = _LAUNCHER_PID.search(line.body)
        status, local_rank, pid = map(int, found.groups())
        launcher_pid = int(own[1]) if own else None
        return Exit(
            line.place, line.writer, status, None, local_rank, pid, None, False, launcher_pid
        )
    if found := _STOPPED.search(line.body):
        return Stopped(line.place, line.writer, int(found[1]))
    if "will restart worker group" in line.body:
        return Restart(line.place, line.writer)
    return None


def _tasks(line: Line) -> TasksExit | None:
    if found := _MPIRUN.search(line.body):
        return TasksExit(line.place, line.writer, found[2], (int(found[1]),), -int(found[3]))
    if not (found := _SRUN.search(line.body)):
        return None
    exited = _SRUN_STATUS.match(found[3])
    signals = (-number for name, number in _SRUN_SIGNALS.items() if found[3].startswith(name))
    status = int(exited[1]) if exited else next(signals, None)
    with contextlib.suppress(ValueError):
        numbers = list(map(int, re.findall(r"\d+", found[2])))
        if status and max(numbers) - min(numbers) < _MAX_TASKS:
            tasks = tuple(sorted(ranks.from_ranges(found[2])))
            return TasksExit(line.place, line.writer, found[1], tasks, status)
    return None


def _other(line: Line) -> Exit | None:
    if found := _DEEPSPEED.search(line.body):
        return Exit(line.place, line.writer, int(found[1]))
    if (found := _SPAWN.search(line.body)) and found[2] in signal.Signals.__members__:
        return Exit(line.place, line.writer, -signal.Signals[found[2]], local_rank=int(found[1]))
    return None
