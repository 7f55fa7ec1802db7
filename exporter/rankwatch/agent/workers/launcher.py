"""A launcher: ``rankwatch run``, or a script that called ``start()`` and is not itself a rank."""

import contextlib
import time

from rankwatch import log, runtime
from rankwatch.agent.workers.endings import MAX_LAST_STEPS_TIME
from rankwatch.agent.workers.journal_reader import JournalReader
from rankwatch.records import journal


class Launcher:
    def __init__(self, reader: JournalReader) -> None:
        self.journal = reader
        self.settings = journal.Settings()
        self.stop_requested_at: float | None = None
        self.signalled_at: float | None = None
        self.gave_up: journal.WorkersFailed | None = None
        self.finished: journal.Finished | None = None
        self._told_of_failure: bool | None = None

    @property
    def is_running(self) -> bool:
        return self.finished is None and self.journal.gone_at is None

    @property
    def is_stopping(self) -> bool:
        """A job that goes on for longer has survived the signal."""
        at = self.stop_requested_at
        return at is not None and time.monotonic() - at < MAX_LAST_STEPS_TIME

    def poll(self) -> None:
        for event in self.journal.poll():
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
        path = self.journal.directory / runtime.NOTICES
        with contextlib.suppress(OSError), open(path, "a", errors="replace") as notices:
            print(log.line(level, message, run), file=notices)

    def ask_to_wait(self, *, has_failure: bool) -> None:
        """Without this file, the launcher takes a silent agent for a broken one and leaves."""
        if has_failure != self._told_of_failure:
            with contextlib.suppress(OSError):
                path = self.journal.directory / runtime.LINGERING
                runtime.write_atomically(path, runtime.FAILED * has_failure)
                self._told_of_failure = has_failure
