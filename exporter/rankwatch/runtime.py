"""The directory through which a user's workers and agent on one host find each other.

::

    /tmp/rankwatch-<uid>/<listen address>[@<Slurm job>]/
        agent.json, agent.log, series.sock, totals_<uid>/
        worker-<pid>-<random>/      journal, sequel, probe.sock, torch.sock, phases, roster,
                                    last-trace-*, expired, covered, stopped, stopping, notices,
                                    profile.json, terminated, gaps
        launcher-<pid>-<random>/    journal, lingering, notices

A process shows that it is alive by holding a POSIX lock on its file. The kernel drops that lock
when the process ends, a forked child does not inherit it, and asking about it gives the holder's
pid as the asker's pid namespace sees it. It is also dropped when the holder closes *any*
descriptor of the file, so a holder never opens its own file twice.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import socket
import stat
import struct
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rankwatch import proc
from rankwatch.options import Address, Options, group_id, parse_address

LAST_SCRAPE_AFTER_STOP = 25.0
"""How long after SIGTERM a job may wait for one. Slurm and Kubernetes kill it after 30 s."""

AGENT_FILE = "agent.json"
AGENT_LOG = "agent.log"
SERIES_SOCKET = "series.sock"
JOURNAL = "journal"
NEXT_JOURNAL = "sequel"
PROBE_SOCKET = "probe.sock"
TORCH_SOCKET = "torch.sock"
PHASES = "phases"
ROSTER = "roster"
PAGE = "page"
GAPS = "gaps"
LAST_TRACE = "last-trace-"
EXPIRED = "expired"
HAS_INCIDENT = "covered"
STOPPED = "stopped"
STOPPING = "stopping"
"""A pod's preStop hook creates it, where no launcher of ours would note the signal."""
TERMINATED = "terminated"
MAY_READ_DURATIONS = "may-read-durations"
PROFILE = "profile.json"
NOTICES = "notices"
LINGERING = "lingering"
FAILED = b"failed"
"""What ``LINGERING`` holds if one of the launcher's workers has failed."""
STACK_SAMPLES = "stack samples"
"""A part of the probe's heartbeat. The space tells it from a backend's status."""
IS_ENDING = "the worker is ending"
"""The probe's reply from the start of Python's shutdown until its journal records the end."""

# TMPDIR and XDG_RUNTIME_DIR are not used: schedulers set them per job, and the agent is per host.
SHARED_PARENTS = ("/tmp", "/dev/shm")
_FLOCK = struct.Struct("hhqqi4x")


class SetupError(Exception):
    """Something on this host prevents exporting. The message names the fix."""


class PortInUse(SetupError):
    pass


@dataclass(frozen=True)
class AgentState:
    """What ``agent.json`` says about the running agent, or about the last one."""

    alive: bool = False
    standalone: bool = False
    finished: bool = False
    pid: int | None = None
    """It comes from the lock, so it is never a reused pid. It is 0 in another pid namespace."""
    tls: bool = False
    port: int = 0
    """The port that it has, which differs from its directory's if it took any free one."""


@dataclass(frozen=True)
class AgentDir:
    """The directory that belongs to the agent on one address."""

    path: Path
    listen: Address

    @classmethod
    def at(cls, path: Path) -> "AgentDir":
        """Raises ``ValueError`` for any other directory."""
        return cls(path, parse_address(path.name.partition("@")[0]))

    @property
    def slurm_job(self) -> str:
        """The one job that it serves, or empty if it serves all of the user's."""
        return self.path.name.partition("@")[2]

    def make(self) -> None:
        """Create it again, after a cleaner has removed it."""
        _make_directory(self.path.parent, private=self.path.parent in _default_roots())
        _make_directory(self.path, private=True)

    def remove_if_unused(self) -> None:
        """Only an empty directory goes, which no agent has ever had."""
        with contextlib.suppress(OSError):
            self.path.rmdir()
            if self.path.parent in _default_roots():
                self.path.parent.rmdir()

    def agent(self) -> AgentState:
        try:
            with open(self.path / AGENT_FILE, "rb") as file:
                pid = lock_holder(file.fileno())
                text = file.read()
        except OSError:
            return AgentState()
        try:
            said = json.loads(text)
        except ValueError:  # caught in the middle of a write, or the disk is full
            said = {}
        standalone, finished = bool(said.get("standalone")), bool(said.get("finished"))
        tls, port = bool(said.get("tls")), said.get("port", self.listen.port)
        return AgentState(pid is not None, standalone, finished, pid, tls, port)


def open_agent_dir(options: Options, *, join: bool = True) -> AgentDir:
    """Create the directory for ``options.listen``.

    With ``join``, a running agent that already has the port is used, however its host is spelled.
    """
    failures = []
    for root in _roots(options):
        try:
            # A directory that the user names may be a volume that someone else owns.
            _make_directory(root, private=not options.runtime_dir)
            agent_dir = AgentDir(root / str(options.listen), options.listen)
            if join:
                agent_dir = _to_join(agent_dir)
            _make_directory(agent_dir.path, private=True)
        except OSError as error:
            failures.append(f"{root} ({error.strerror})")
        else:
            return agent_dir
    raise unwritable(" or ".join(failures))


def running_agents(options: Options) -> list[AgentDir]:
    """All of this user's agents on this host, whatever their ports."""
    return [found for root in _roots(options) for found in agent_dirs(root) if found.agent().alive]


def agent_dirs(root: Path) -> list[AgentDir]:
    found = []
    with contextlib.suppress(OSError):
        for path in sorted(root.iterdir()):
            with contextlib.suppress(ValueError):
                found.append(AgentDir.at(path))
    return found


def unwritable(where: str) -> SetupError:
    return SetupError(
        f"cannot write to {where}; "
        "set --runtime-dir or RANKWATCH_RUNTIME_DIR to a writable local directory"
    )


def was_cleaned(agent_dir: AgentDir) -> str:
    return (
        f"files in {agent_dir.path} were removed while the job ran, and have been written again; "
        "keep cleaners away from that directory, or choose another with --runtime-dir"
    )


def without_tls(listen: Address) -> str:
    return (
        f"the agent on {listen} runs without TLS, so a job that asks for TLS is not exported; "
        "give the TLS options to the command that starts the agent, or choose another --listen"
    )


def incident_dir_problem(options: Options) -> str | None:
    """Why the incident directory that the user named is unusable, if it is."""
    if options.incident_dir is None:
        return None
    try:
        make_incident_dir(options.incident_dir, options.incident_group)
        tempfile.TemporaryFile(dir=options.incident_dir).close()
    except OSError as error:
        return (
            f"cannot write to {options.incident_dir} ({error.strerror}); "
            "set --incident-dir or RANKWATCH_INCIDENT_DIR to a writable directory"
        )
    return None


def make_incident_dir(path: Path, group: str | None) -> None:
    """One that exists is left as it is."""
    if not path.is_dir():
        _make_directory(path, private=False)
        with contextlib.suppress(OSError, ValueError):  # the first incident warns of it
            share_with_group(path, group)


def make_private_directory(path: Path) -> None:
    """Raises ``PermissionError`` if it is there, and others could change what it holds."""
    _make_directory(path, private=True)


def share_with_group(path: Path, group: str | None) -> None:
    """Let the group read a directory. One in a setgid directory may have that group already."""
    if group is None:
        return
    if path.stat().st_gid != (number := group_id(group)):
        os.chown(path, -1, number)
    path.chmod(0o2750)


def targets_dir_problem(directory: Path, *, for_all_users: bool = False) -> str | None:
    """Why no target can be written there, if so. On a shared file system this may hang."""
    try:
        is_new = not directory.exists()
        make_public_directory(directory)
        if for_all_users and is_new:
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                directory.chmod(0o1777)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"[]")
        if for_all_users and not directory.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return f"only its owner's jobs can be listed in {directory}; give it mode 1777"
    except OSError as error:
        return unusable_targets_dir(directory, error.strerror)
    return None


def unusable_targets_dir(directory: Path, why: str | None) -> str:
    return (
        f"cannot write to {directory} ({why}), so Prometheus will not find this host; "
        "set --targets-dir or RANKWATCH_TARGETS_DIR to a writable directory"
    )


def make_public_directory(path: Path) -> None:
    """Prometheus can read new directories, whatever the umask. Existing ones are untouched."""
    for missing in reversed([part for part in (path, *path.parents) if not part.exists()]):
        with contextlib.suppress(FileExistsError):  # all of a job's hosts try at once
            missing.mkdir()
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                missing.chmod(stat.S_IMODE(missing.stat().st_mode) | 0o055)


def write_atomically(path: Path, data: bytes, mode: int = 0o600, *, sync: bool = False) -> None:
    """Readers see the old file or the new one. No pattern such as ``*.json`` matches the draft."""
    fd, draft = tempfile.mkstemp(".draft", f".{path.name}.", path.parent)
    try:
        with open(fd, "wb") as file:
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                os.fchmod(fd, mode)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(fd)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def bind(address: Address) -> socket.socket:
    """A TCP socket on the address, not yet listening."""
    everywhere = not address.host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in address.host else socket.AF_INET
    sock = None
    try:
        sock = socket.socket(family)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if everywhere:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind((address.host, address.port))
    except (OSError, TypeError, UnicodeError) as error:  # the last two: a malformed host name
        if sock:
            sock.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PortInUse(cannot_listen(address)) from None
        raise SetupError(cannot_listen(address, getattr(error, "strerror", error))) from None
    return sock


def cannot_listen(address: Address, why: object = "the port is in use") -> str:
    return (
        f"cannot listen on {address} ({why}); "
        "choose another address with --listen or RANKWATCH_LISTEN"
    )


def find_program(name: str) -> str | None:
    """Look beside this Python as well, because its environment need not be on PATH."""
    scripts = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    search = [*scripts, os.path.dirname(sys.executable), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(search))


def take_lock(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def lock_holder(fd: int) -> int | None:
    """The pid of the other process with the lock: 0 in another pid namespace, None if free."""
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    kind, _, _, _, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else max(pid, 0)


def journal_holder(directory: Path) -> int | None:
    """``lock_holder`` for another process's journal."""
    try:
        with open(directory / JOURNAL, "rb") as file:
            return lock_holder(file.fileno())
    except OSError:
        return None


def socket_path(directory_fd: int, name: str) -> str:
    """A path to a socket that stays under the limit of 107 bytes, however deep the directory."""
    return f"{proc.path_to_descriptor(directory_fd)}/{name}"


def _default_roots() -> list[Path]:
    return [Path(parent, f"rankwatch-{os.getuid()}") for parent in SHARED_PARENTS]


def _roots(options: Options) -> list[Path]:
    return [options.runtime_dir] if options.runtime_dir else _default_roots()


def _to_join(wanted: AgentDir) -> AgentDir:
    """Slurm ends and suspends an agent with the job that started it. So where ports are plenty,
    each Slurm job has its own, unless the user runs one as a service."""
    job = os.environ.get("SLURM_JOB_ID", "")
    has_own = wanted.listen.port == 0 and job.isdecimal()
    if has_own:
        wanted = AgentDir(wanted.path.with_name(f"{wanted.listen}@{job}"), wanted.listen)
        if wanted.path.exists():
            return wanted
    for other in agent_dirs(wanted.path.parent):
        if other.listen.overlaps(wanted.listen) and not other.slurm_job:
            agent = other.agent()
            if agent.alive and (agent.standalone or not has_own):
                return other
    return wanted


def _make_directory(path: Path, *, private: bool) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not private:
        return
    info = path.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o007:
        raise PermissionError(errno.EACCES, f"{path} is not private to this user")
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "not writable")
