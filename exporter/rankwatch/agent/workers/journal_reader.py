"""A process that has a journal in the agent's directory: a worker or a launcher."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

from rankwatch import log, runtime
from rankwatch.proc import Process, Sighting
from rankwatch.records import RecordError, journal


class JournalReader:
    """Follows the journal, and notices how the process ends."""

    def __init__(self, directory: Path) -> None:
        self.name = directory.name
        self.directory = directory
        self.process: Process | None = None
        self.sighting: Sighting | None = None
        self.gone_at: float | None = None
        self.status: int | None = None
        self.let_go = False
        """It closed its journal and lives on, as after an exec. That is no ending."""
        self._file = open(directory / runtime.JOURNAL, "rb", buffering=0)  # noqa: SIM115
        self._unread, self._partial = journal.read_events(self._file.read())
        if not self._unread or not isinstance(self._unread[0], journal.Hello):
            self._file.close()
            raise RecordError("its journal does not start with a greeting")
        self.hello = self._unread[0]
        if self.hello.format > journal.FORMAT:
            self._file.close()
            raise RecordError(
                f"its probe, of rankwatch {self.hello.rankwatch or 'unknown'}, is too new for "
                "this agent; upgrade the agent, or give the job another port with --listen"
            )
        self._latest = self._file
        self._is_continued = _pop_mark(self._unread)
        if pid := self._holder():
            with contextlib.suppress(OSError):
                self.process = Process(pid)
            if self.process and self._holder() != pid:  # the pid may be another's by now
                self.process.close()
                self.process = None

    def is_alive(self) -> bool:
        return self._holder() is not None

    def poll(self) -> list[journal.Event]:
        """Look at the process, and return what it has written since the last look."""
        if self._file.closed:
            return []
        if self.gone_at is None:
            held = self.is_alive()
            self.sighting = self.process.look() if self.process else None
            if not held:
                self._note_end()
        events, self._unread = self._unread + self._read(), []
        if self._is_continued:
            with contextlib.suppress(OSError):  # tried again at the next look
                sequel = open(self.directory / runtime.SEQUEL, "rb", buffering=0)  # noqa: SIM115
                self._close_sequel()
                self._latest, self._partial, self._is_continued = sequel, b"", False
                events += [journal.Continued(), *self._read()]
        return events

    def _read(self) -> list[journal.Event]:
        events, self._partial = journal.read_events(self._partial + self._latest.read())
        self._is_continued |= _pop_mark(events)
        return events

    def _close_sequel(self) -> None:
        if self._latest is not self._file:
            self._latest.close()

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def close(self) -> None:
        self._close_sequel()
        self._file.close()
        if self.process:
            self.process.close()
            self.process = None

    def _holder(self) -> int | None:
        return runtime.lock_holder(self._file.fileno())

    def _note_end(self) -> None:
        self.gone_at = time.monotonic()
        if self.sighting:
            self.status = self.sighting.status
            self.let_go = self.status is None
        elif self.process:
            self.status = self.process.collected_status()


def _pop_mark(events: list[journal.Event]) -> bool:
    """Whether the file has ended. The mark is passed on only with what the sequel says."""
    if events and isinstance(events[-1], journal.Continued):
        events.pop()
        return True
    return False


class Launcher:
    """``rankwatch run``, or a script that called ``start()`` and is not itself a rank."""

    def __init__(self, member: JournalReader) -> None:
        self.member = member
        self.settings = journal.Settings()
        self.stop_requested_at: float | None = None
        self.signalled_at: float | None = None
        self.gave_up: journal.WorkersFailed | None = None
        self.finished: journal.Finished | None = None

    @property
    def is_running(self) -> bool:
        return self.finished is None and self.member.gone_at is None

    def poll(self) -> None:
        for event in self.member.poll():
            match event:
                case journal.Settings():
                    self.settings = event
                case journal.StopRequested():
                    self.stop_requested_at = event.at
                case journal.Signalled():
                    self.signalled_at = event.at
                case journal.WorkersFailed():
                    self.gave_up = event
                case journal.Finished():
                    self.finished = event

    def notify(self, level: str, message: str, run: str) -> None:
        """The launcher prints it into the job's log."""
        with open(self.member.directory / runtime.NOTICES, "a", errors="replace") as notices:
            print(log.line(level, message, run), file=notices)

    def ask_to_wait(self) -> None:
        """Without this sign, the launcher takes a silent agent for a broken one and leaves."""
        with contextlib.suppress(OSError):
            os.close(os.open(self.member.directory / runtime.LINGERING, os.O_CREAT, 0o600))
