"""Becoming the one agent of a directory and a port. This needs no slow imports."""

import contextlib
import fcntl
import json
import os

from rankwatch import runtime


class AlreadyRunning(runtime.SetupError):
    pass


class AgentLock:
    def __init__(self, agent_dir: runtime.AgentDir, *, standalone: bool, tls: bool) -> None:
        self.agent_dir = agent_dir
        self.standalone = standalone
        self._tls = tls
        self._take()
        self.socket = runtime.bind(agent_dir.listen)
        self.socket.listen(128)

    def restore(self) -> None:
        """Without the file, which a cleaner may have removed, jobs take the agent for gone."""
        if not (self.agent_dir.path / runtime.AGENT_FILE).exists():
            old = self._fd, self._directory
            self.agent_dir.make()
            self._take()
            for fd in old:
                os.close(fd)

    def _take(self) -> None:
        agent_dir = self.agent_dir
        try:
            self._fd = os.open(agent_dir.path / runtime.AGENT_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise runtime.unwritable(f"{agent_dir.path} ({error.strerror})") from None
        if not runtime.take_lock(self._fd):
            raise AlreadyRunning(
                f"cannot listen on {agent_dir.listen}: an agent is already running there (pid "
                f"{runtime.lock_holder(self._fd)}); use it, or choose another address with --listen"
            )
        self._write_state(finished=False)
        # systemd-tmpfiles leaves a locked directory alone, however long the job runs.
        self._directory = os.open(agent_dir.path, os.O_RDONLY)
        fcntl.flock(self._directory, fcntl.LOCK_SH)

    def finish(self) -> None:
        """The agent is leaving for lack of work. A job that just arrived need not warn of it."""
        self._write_state(finished=True)

    def _write_state(self, *, finished: bool) -> None:
        state = {"pid": os.getpid(), "standalone": self.standalone, "finished": finished}
        state["tls"] = self._tls
        with contextlib.suppress(OSError):  # a full disk; the lock is what matters
            os.pwrite(self._fd, json.dumps(state).ljust(128).encode(), 0)
