"""``rankwatch run``: the probe in every worker, an agent beside them, and nothing else changed."""

import contextlib
import dataclasses
import errno
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from rankwatch import log, runtime
from rankwatch.cli.child import STOP_SIGNALS, Child, exec_command, exit_like
from rankwatch.options import DEFAULT_LINGER, Options
from rankwatch.probe import directories, environment, identity
from rankwatch.probe.journal import Journal
from rankwatch.probe.supervisor import Supervisor

_CHECK_INTERVAL = 0.5
_AGENT_TIMEOUT = 3.0
_LINGER_NOTICE_DELAY = 5.0
_STOP_GRACE = 60.0
_JUDGED_WITHIN = 1.0
_VERDICT_TIMEOUT = 7.0
_TARGET_REMOVAL_TIMEOUT = 3.0


def run(command: Sequence[str], options: Options) -> NoReturn:
    who = identity.for_log(options.run)
    try:
        if environment.is_disabled():
            exec_command(command)
        try:
            wrapper = _Wrapper(options, who)
        except (runtime.SetupError, OSError) as error:
            log.warn_once("off", f"{error}. Training goes on, but is not exported", *who)
            exec_command(command)
        status = wrapper.run(command)
    except OSError as error:
        log.write("error", f"cannot run {command[0]!r}: {error.strerror}", *who)
        sys.exit(127 if error.errno == errno.ENOENT else 126)
    exit_like(status)


def _is_scheduled() -> bool:
    return "SLURM_JOB_ID" in os.environ or "KUBERNETES_SERVICE_HOST" in os.environ


class _Wrapper:
    def __init__(self, options: Options, who: tuple[str | None, int | None]) -> None:
        self._who = who
        self._agent_dir = runtime.open_agent_dir(options)
        self._options = dataclasses.replace(options, listen=self._agent_dir.listen)
        self._journal = Journal(self._agent_dir, "launcher")
        self._journal.write_settings(options)
        self._supervisor = Supervisor(self._agent_dir, options, warn=self._warn)
        self._stop_requested_at, self._is_terminated = -_STOP_GRACE, False
        self._notices = self._open_notices()

    def run(self, command: Sequence[str]) -> int:
        directories.check_incidents(self._options, self._warn)
        directories.check_targets(self._options, self._warn)
        self._supervisor.check()
        added = environment.for_children(self._options, self._journal.name, os.environ)
        try:
            child = Child(command, {**os.environ, **added})
            while child.status is None:
                self._relay(child, child.wait(_CHECK_INTERVAL))
                self._restore_files()
                # A scheduler that cancels the job signals the agent too. That is no crash.
                if child.status is None and not self._is_stopping():
                    self._supervisor.check()
            self._write("finished", pid=child.pid, status=child.status)
            self._linger(child)
            self._relay(child, None)
        finally:
            self._journal.tidy()
        return child.status

    def _linger(self, child: Child) -> None:
        """Wait until the agent has served the last state, since our exit may end its container."""
        began, directory = time.monotonic(), self._journal.directory
        limit = linger = DEFAULT_LINGER if self._options.linger is None else self._options.linger
        unwanted_limit = min(limit, _AGENT_TIMEOUT)
        if self._options.targets_dir:
            # The agent lingers only after its last verdict, and must then remove its target file.
            limit += _VERDICT_TIMEOUT + _TARGET_REMOVAL_TIMEOUT
            unwanted_limit += _TARGET_REMOVAL_TIMEOUT
        has_said_why = False
        while directory.exists() and (agent := self._agent_dir.agent()).alive:
            waited = time.monotonic() - began
            if self._is_stopping() and self._may_leave(agent, began):
                return
            self._supervisor.wake(agent)
            is_wanted = (directory / runtime.LINGERING).exists()
            if waited >= (limit if is_wanted else unwanted_limit):
                return
            if waited >= _LINGER_NOTICE_DELAY and not has_said_why:
                has_said_why = True
                message = f"waiting up to {linger:g} s for a last scrape; see --linger"
                log.write("info", message, *self._who)
            self._relay(child, child.wait(0.05))

    def _may_leave(self, agent: runtime.AgentState, began: float) -> bool:
        """After a stop signal we stay for a failure, since the job may have survived the signal.

        Where a scheduler kills the agent as we leave, we also use its grace period.
        """
        now = time.monotonic()
        if self._is_terminated and _is_scheduled() and not agent.standalone:
            grace_ends = self._stop_requested_at + runtime.LAST_SCRAPE_AFTER_STOP
            if now < max(grace_ends, began + _JUDGED_WITHIN):
                return False
        if self._stop_requested_at > began:
            return True
        try:
            return (self._journal.directory / runtime.LINGERING).read_bytes() != runtime.FAILED
        except OSError:
            return now - began > _JUDGED_WITHIN

    def _open_notices(self) -> int:
        """Kept open, since the agent may remove the directory right after its last notice."""
        return os.open(self._journal.directory / runtime.NOTICES, os.O_CREAT, 0o600)

    def _restore_files(self) -> None:
        with contextlib.suppress(OSError):
            self._journal.restore()  # the workers warn about it
            if not os.fstat(self._notices).st_nlink:
                old, self._notices = self._notices, self._open_notices()
                os.close(old)

    def _relay(self, child: Child, received: int | None) -> None:
        with contextlib.suppress(OSError):
            if notices := os.read(self._notices, 1 << 16):
                os.write(2, notices)
        if received in STOP_SIGNALS and not child.ignores(received):
            self._stop_requested_at = time.monotonic()
            self._is_terminated = received == signal.SIGTERM
            self._write("stop_requested", at=self._stop_requested_at)

    def _is_stopping(self) -> bool:
        return time.monotonic() - self._stop_requested_at < _STOP_GRACE

    def _write(self, event: str, **fields: object) -> None:
        with contextlib.suppress(OSError):
            self._journal.write(event, **fields)

    def _warn(self, topic: str, message: str) -> None:
        log.warn_once(topic, message, *self._who, self._options.listen.port)
