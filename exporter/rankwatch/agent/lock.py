"""Becoming the one agent of a directory and a port. This needs no slow imports."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import time
from pathlib import Path

from rankwatch import runtime
from rankwatch.options import Address

_KEPT_FOR = 3600.0


class AlreadyRunning(runtime.SetupError):
    pass


class AgentLock:
    def __init__(
        self, agent_dir: runtime.AgentDir, *, standalone: bool, tls: bool, may_move: bool = False
    ) -> None:
        """With ``may_move``, it takes any free port if its own is in use."""
        wanted, last = agent_dir.listen, agent_dir.agent()
        ports = [wanted.port]
        if may_move or not wanted.port:
            # Peers, Prometheus and the links in a page all know the port of the agent before.
            ports = [last.port] * bool(last.port and not last.finished) + [wanted.port, 0]
        self.agent_dir = runtime.AgentDir(agent_dir.path, Address(wanted.host, ports[0]))
        """Its address has the port that was taken."""
        self.standalone = standalone
        self._tls = tls
        self._take()
        self.socket = _listen(wanted.host, ports)
        taken = Address(wanted.host, self.socket.getsockname()[1])
        self.agent_dir = runtime.AgentDir(agent_dir.path, taken)
        self._write_state(finished=False)
        _remove_those_of_past_jobs(agent_dir.path)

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
        state |= {"tls": self._tls, "port": self.agent_dir.listen.port}
        with contextlib.suppress(OSError):  # a full disk; the lock is what matters
            os.pwrite(self._fd, json.dumps(state).ljust(128).encode(), 0)


def _listen(host: str, ports: list[int]) -> socket.socket:
    """On the first of the ports that is free."""
    for port in ports[:-1]:
        with contextlib.suppress(runtime.PortInUse):
            return _listen(host, [port])
    listener = runtime.bind(Address(host, ports[-1]))
    try:
        listener.listen(128)
    except OSError:  # two sockets can be bound to a port, but only the first can listen
        listener.close()
        raise runtime.PortInUse(runtime.cannot_listen(Address(host, ports[-1]))) from None
    return listener


def _remove_those_of_past_jobs(own: Path) -> None:
    """A Slurm job's own directory stays for a while, since it holds the agent's log."""
    for other in runtime.agent_dirs(own.parent):
        with contextlib.suppress(OSError):
            is_old = time.time() - other.path.stat().st_mtime > _KEPT_FOR
            if other.slurm_job and is_old and other.path != own:  # a look would drop our lock
                holders = map(runtime.journal_holder, other.path.iterdir())
                if not other.agent().alive and all(pid is None for pid in holders):
                    shutil.rmtree(other.path)
