"""Following the journal of a worker or a launcher, and noticing how its process ends."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import msgspec

from rankwatch import runtime
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.proc import Process
from rankwatch.records import JSON_ERRORS, RecordError, journal


class Stop(msgspec.Struct, frozen=True):
    """The hang for which ``--on-stuck stop`` ends a worker, and for how many seconds it lasted."""

    verdict: Verdict
    stalled: float


class JournalReader:
    def __init__(self, directory: Path) -> None:
        self.name = directory.name
        self.directory = directory
        self.process: Process | None = None
        self.gone_at: float | None = None
        self.status: int | None = None
        self.had_no_sigterm = False
        """Known only of a rank without a launcher, whose probe leaves a trace of that signal."""
        self.is_detached = False
        """It closed its journal and lives on, as after an exec. That does not count as an end."""
        self._file = open(directory / runtime.JOURNAL, "rb", buffering=0)  # noqa: SIM115
        self._unread, self._partial = journal.read_events(self._file.read())
        if not self._unread or not isinstance(self._unread[0], journal.Hello):
            self._file.close()
            raise RecordError("its journal does not start with a hello event")
        self.hello = self._unread[0]
        if self.hello.format > journal.FORMAT:
            self._file.close()
            raise RecordError(
                f"its probe, of rankwatch {self.hello.rankwatch or 'unknown'}, is too new for "
                "this agent; upgrade the agent, or give the job another port with --listen"
            )
        self.stop: Stop | None = None
        with contextlib.suppress(OSError, *JSON_ERRORS):
            self.stop = msgspec.json.decode((directory / runtime.STOPPED).read_bytes(), type=Stop)
        self._stop_announced_at: float | None = None
        self._latest = self._file
        self._is_continued = _pop_continued(self._unread)
        if pid := self._holder():
            with contextlib.suppress(OSError):
                self.process = Process(pid)
            if self.process and self._holder() != pid:  # the pid has been reused
                self.process.close()
                self.process = None

    def is_alive(self) -> bool:
        return self._holder() is not None

    def stop_announced_at(self) -> float | None:
        """When its container's preStop hook ran."""
        if self._stop_announced_at is None:
            with contextlib.suppress(OSError):
                age = time.time() - (self.directory / runtime.STOPPING).stat().st_mtime
                self._stop_announced_at = time.monotonic() - max(age, 0)
        return self._stop_announced_at

    def note_stop(self, stop: Stop) -> None:
        """It goes into a file too, or an agent that starts again would blame those we killed."""
        self.stop = stop
        with contextlib.suppress(OSError):
            runtime.write_atomically(self.directory / runtime.STOPPED, msgspec.json.encode(stop))

    def verified_pid(self) -> int | None:
        """Its pid while it still holds the journal's lock, and so never a reused one."""
        process = None if self._file.closed else self.process
        return process.pid if process and self._holder() == process.pid else None

    def send_signal(self, number: int) -> None:
        if not (self.process and self.verified_pid()):
            return
        with contextlib.suppress(ProcessLookupError):
            if self.process.pidfd is None:
                os.kill(self.process.pid, number)
            else:
                signal.pidfd_send_signal(self.process.pidfd, number)

    def has_closed(self, socket: tuple[int, int] | None) -> bool:
        """Whether the process has closed that descriptor. One that has closed its journal too
        shows so even in another pid namespace."""
        if self._file.closed or not self.is_alive():
            return True
        return bool(socket and self.process and self.process.has_lost_socket(*socket))

    def has_news(self) -> bool:
        """Whether it has written something that the next poll will return."""
        if not self._file.closed:
            self._unread += self._read()
        return bool(self._unread) or self._is_continued

    def poll(self) -> list[journal.Event]:
        """Check on the process, and return what it has written since the last poll."""
        if self._file.closed:
            return []
        if self.gone_at is None:
            held = self.is_alive()
            if self.process:
                self.process.refresh()
            if not held:
                self._note_end()
        events, self._unread = self._unread + self._read(), []
        if self._is_continued:
            with contextlib.suppress(OSError):  # tried again at the next poll
                file = open(self.directory / runtime.NEXT_JOURNAL, "rb", buffering=0)  # noqa: SIM115
                self._close_next_file()
                self._latest, self._partial, self._is_continued = file, b"", False
                events += [journal.Continued(), *self._read()]
        return events

    def _read(self) -> list[journal.Event]:
        # Most polls find nothing, and reading to the end takes three system calls to say so.
        if not (first := self._latest.read(1)):
            return []
        events, self._partial = journal.read_events(self._partial + first + self._latest.read())
        self._is_continued |= _pop_continued(events)
        return events

    def _close_next_file(self) -> None:
        if self._latest is not self._file:
            self._latest.close()

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def close(self) -> None:
        self._close_next_file()
        self._file.close()
        if self.process:
            self.process.close()

    def _holder(self) -> int | None:
        return runtime.lock_holder(self._file.fileno())

    def _note_end(self) -> None:
        self.gone_at = time.monotonic()
        if self.process and self.process.state:
            self.status = self.process.status
            self.is_detached = self.status is None
        elif self.process:
            self.status = self.process.collected_status()
        with contextlib.suppress(OSError):
            self.had_no_sigterm = not (self.directory / runtime.TERMINATED).stat().st_size
            if self.status is None and not (self.is_detached or self.had_no_sigterm):
                self.status = -signal.SIGTERM


def _pop_continued(events: list[journal.Event]) -> bool:
    """Take off the event that ends a file. ``poll`` puts it back once the next file is open."""
    if events and isinstance(events[-1], journal.Continued):
        events.pop()
        return True
    return False
