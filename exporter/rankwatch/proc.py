"""Everything that rankwatch reads from /proc. The probe uses it too, so it needs no library."""

import contextlib
import fcntl
import functools
import ipaddress
import itertools
import os
import re
import resource
import struct
import time
from collections import defaultdict
from typing import NamedTuple

_PF_EXITING, _PF_DUMPCORE = 0x4, 0x200
_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15
_PIDFD_INFO_EXIT = 0x8
_PIDFD_INFO = struct.Struct("Q52xi")
# Positions in /proc/PID/stat, counted from after the command's name.
_STATE, _PARENT, _FLAGS, _START, _EXIT_CODE = 0, 1, 6, 19, 49
_CPU, _CPU_OF_CHILDREN = slice(11, 13), slice(13, 15)
_MOVED = (b"rchar:", b"wchar:", b"read_bytes:")
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_MAX_PATH, _MAX_STAT, _MAX_OPEN_FILES = 4096, 4096, 8192
_ESCAPED = re.compile(rb"\\([0-3][0-7]{2})")
_TCP_ESTABLISHED, _TCP_CONNECTING = "01", "02"


class Process:
    """Watches a process that is not our child. Descriptors guard it against a reused pid."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.state: str | None = None
        """The main thread's letter in ps, at the latest ``refresh``. None once it was collected."""
        self.status: int | None = None
        """Its exit status, if that refresh found it ending. Negative for a signal."""
        self.main_thread_faulted = False
        """Whether that status is a signal such as SIGABRT, and the main thread took it."""
        self.pidfd: int | None = None
        self._directory: int | None = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
        self._stat: int | None = None
        with contextlib.suppress(OSError, AttributeError):  # before Linux 5.3, or under seccomp
            self.pidfd = os.pidfd_open(pid)

    def refresh(self) -> None:
        fields = _stat_fields(self._read_stat())
        self.state = self.status = None
        if len(fields) > _EXIT_CODE:
            self.state = fields[_STATE].decode()
            if self.state in "ZX" or int(fields[_FLAGS]) & _PF_EXITING:
                self.status = _exit_code(int(fields[_EXIT_CODE]))
                self.main_thread_faulted = bool(int(fields[_FLAGS]) & _PF_DUMPCORE)

    def context_switches(self) -> bytes:
        """A value that changes whenever the main thread has run."""
        return self._read("status").partition(b"voluntary_ctxt_switches")[2]

    def collected_status(self) -> int | None:
        """The exit status after the parent has collected it, which only recent kernels keep."""
        if self.pidfd is None:
            return None
        try:
            answer = fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        except OSError:
            return None
        mask, status = _PIDFD_INFO.unpack(answer)
        return _exit_code(status) if mask & _PIDFD_INFO_EXIT else None

    def has_lost_socket(self, number: int, inode: int) -> bool:
        """False also where its descriptors may not be read."""
        try:
            return os.readlink(f"fd/{number}", dir_fd=self._directory) != f"socket:[{inode}]"
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def path_to(self, name: str) -> str:
        """A file as the process sees it, since it may have other mounts or another directory."""
        return f"/proc/{self.pid}/{'root' if os.path.isabs(name) else 'cwd'}/{name}"

    def close(self) -> None:
        for fd in (self._directory, self._stat, self.pidfd):
            if fd is not None:
                os.close(fd)
        self._directory = self._stat = self.pidfd = None

    def _read_stat(self) -> bytes:
        """The file is kept open, since it is read several times a second."""
        try:
            if self._stat is None and self._directory is not None:
                self._stat = os.open("stat", os.O_RDONLY, dir_fd=self._directory)
            return b"" if self._stat is None else os.pread(self._stat, _MAX_STAT, 0)
        except OSError:
            return b""

    def _read(self, name: str) -> bytes:
        return b"" if self._directory is None else _read(name, self._directory)


class Usage(NamedTuple):
    """Totals so far. What cannot be read is 0."""

    cpu: float = 0.0
    cpu_of_ended_children: float = 0.0
    moved: int = 0
    """Bytes read and written, also through pipes, terminals and mapped files."""
    sleeps: int = 0


def usage(pid: int, *, main_thread_only: bool = False) -> Usage:
    directory = f"/proc/{pid}/task/{pid}" if main_thread_only else f"/proc/{pid}"
    fields, tick = _stat_fields(_read(f"{directory}/stat")), os.sysconf("SC_CLK_TCK")
    cpu, of_children = (sum(map(int, fields[part])) / tick for part in (_CPU, _CPU_OF_CHILDREN))
    if main_thread_only and (exact := _read(f"{directory}/schedstat").split()[:1]) > [b"0"]:
        cpu = int(exact[0]) / 1e9
    sleeps = int(_value(f"{directory}/status", b"voluntary_ctxt_switches:") or 0)
    io = _read(f"{directory}/io").split()
    moved = sum(int(count) for name, count in itertools.pairwise(io) if name in _MOVED)
    return Usage(cpu, of_children, moved, sleeps)


def own_descriptors() -> list[int]:
    return sorted(map(int, os.listdir("/proc/self/fd")))


def path_to_descriptor(descriptor: int) -> str:
    """A short path to a file that we have open. It also works once the file has been removed."""
    return f"/proc/self/fd/{descriptor}"


def seen_by(pid: int, path: str) -> str:
    """An absolute path as that process sees it, since it may have other mounts."""
    return f"/proc/{pid}/root{path}"


def is_stopped(pid: int) -> bool:
    """By a signal, and not by a debugger."""
    return _stat_fields(_read(f"/proc/{pid}/stat"))[:1] == [b"T"]


def is_own_thread_asleep(thread: int) -> bool:
    return _stat_fields(_read(f"/proc/self/task/{thread}/stat"))[:1] == [b"S"]


def ancestors(pid: int) -> list[int]:
    """Nearest first."""
    found: list[int] = []
    while (pid := _parent(pid)) > 0 and pid not in found:
        found.append(pid)
    return found


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc")):
        children[_parent(int(name))].append(int(name))
    found = list(children[ancestor])
    for pid in found:
        found += children[pid]
    return found


def is_pending(pid: int, signal: int) -> bool:
    """Whether the signal has been sent to the process, which blocks it."""
    return _has_signal(pid, b"ShdPnd:", signal)


def ignores(pid: int, signal: int) -> bool:
    return _has_signal(pid, b"SigIgn:", signal)


class Memory(NamedTuple):
    virtual: int
    resident: int


def own_memory() -> Memory:
    """In bytes. Raises ``ValueError`` where there is no /proc."""
    virtual, resident, *_ = (
        int(n) * resource.getpagesize() for n in _read("/proc/self/statm").split()
    )
    return Memory(virtual, resident)


def oom_kills() -> int | None:
    count = _value("/proc/vmstat", b"oom_kill")
    return int(count) if count else None


def cgroups(pid: int, controller: str) -> list[tuple[int, str]]:
    """The version of each hierarchy that may have that controller, and the process's path there."""
    rows = [os.fsdecode(line).split(":", 2) for line in _read(f"/proc/{pid}/cgroup").splitlines()]
    found = [(1, row[2]) for row in rows if controller in row[1].split(",")]
    return found + [(2, row[2]) for row in rows if row[0] == "0"]


def pressure() -> dict[str, float]:
    """The percentage of recent time in which tasks stalled, by names such as "io full avg10"."""
    found: dict[str, float] = {}
    for name in ("cpu", "memory", "io"):
        for kind, *pairs in map(str.split, _read(f"/proc/pressure/{name}").decode().splitlines()):
            averages = (pair.split("=") for pair in pairs if pair.startswith("avg"))
            found |= {f"{name} {kind} {span}": float(share) for span, share in averages}
    return found


class Mount(NamedTuple):
    device: str
    root: str
    """The directory of the file system that shows at ``point``."""
    point: str
    is_writable: bool
    kind: str
    source: str
    options: str


def mounts(pid: int) -> tuple[Mount, ...]:
    """As that process sees them. This touches none of the file systems."""
    return _parse_mounts(_read(f"/proc/{pid}/mountinfo"))


@functools.lru_cache(maxsize=2)  # the ranks of a host share one table, and a sidecar has another
def _parse_mounts(table: bytes) -> tuple[Mount, ...]:
    found = []
    for line in table.splitlines():
        own, _, shared = line.partition(b" - ")
        _, _, device, root, point, flags, *_ = map(_unescape, own.split(b" "))
        kind, source, options, *_ = map(_unescape, shared.split(b" "))
        is_writable = flags.startswith("rw") and options.startswith("rw")
        found.append(Mount(device, root, point, is_writable, kind, source, options))
    return tuple(found)


def path_of(pid: int, descriptor: int | None) -> str | None:
    """Of an open file, or for None of the working directory. Pipes and sockets have none."""
    with contextlib.suppress(OSError):
        path = os.readlink(f"/proc/{pid}/{'cwd' if descriptor is None else f'fd/{descriptor}'}")
        is_file = path.startswith("/") and not path.startswith("/memfd:")
        return path.removesuffix(" (deleted)") if is_file else None
    return None


def files_open_for_writing(pid: int) -> set[str]:
    """Raises ``OSError`` where its descriptors may not be read."""
    found = set()
    for number in map(int, os.listdir(f"/proc/{pid}/fd")[:_MAX_OPEN_FILES]):
        if (path := path_of(pid, number)) and path not in found:
            flags = int(_value(f"/proc/{pid}/fdinfo/{number}", b"flags:") or b"0", 8)
            if flags & os.O_ACCMODE != os.O_RDONLY:
                found.add(path)
    return found


def arguments(pid: int) -> list[str]:
    return os.fsdecode(_read(f"/proc/{pid}/cmdline")).split("\0")[1:-1]


def threads(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


class Sleep(NamedTuple):
    """Two are equal only if the thread has not run between them."""

    state: str
    function: str
    """Where in the kernel it sleeps."""
    call: tuple[int, ...]
    """The system call's number and arguments. It is empty without the right to ptrace."""
    switches: bytes


def sleep_of(pid: int, thread: int) -> Sleep | None:
    """None for a thread that runs or has ended."""
    directory = f"/proc/{pid}/task/{thread}"
    status = _read(f"{directory}/status")
    state = status.partition(b"\nState:\t")[2][:1].decode()
    if state not in ("D", "S", "I") or (call := _read(f"{directory}/syscall")) == b"running\n":
        return None
    numbers = tuple(int(word, 0) for word in call.split())
    switches = status.partition(b"voluntary_ctxt_switches")[2]
    return Sleep(state, _read(f"{directory}/wchan").decode(), numbers, switches)


def shows_system_calls(pid: int) -> bool:
    return bool(_read(f"/proc/{pid}/syscall"))


def string_at(pid: int, address: int) -> str | None:
    """From the process's memory. This can block while the process waits for a page."""
    with contextlib.suppress(OSError, OverflowError), open(f"/proc/{pid}/mem", "rb", 0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), _MAX_PATH, address).partition(b"\0")[0])
    return None


def has_kernel_pids() -> bool:
    """Whether our pids are those of the kernel's log, which is seldom so in a container."""
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE
    return False


def has_nvidia_driver(root: os.PathLike[str]) -> bool:
    return os.path.exists(os.path.join(root, "proc/driver/nvidia"))


def nvidia_gpus(root: os.PathLike[str]) -> dict[str, str]:
    """The UUID at each PCI address. This can block while the driver hangs."""
    directory = os.path.join(root, "proc/driver/nvidia/gpus")
    with contextlib.suppress(OSError):
        files = {name: f"{directory}/{name}/information" for name in os.listdir(directory)}
        return {name: _value(path, b"GPU UUID:").decode() for name, path in files.items()}
    return {}


def ptrace_scope() -> str:
    return _read("/proc/sys/kernel/yama/ptrace_scope").decode().strip()


def network_identity() -> list[str]:
    """Values that differ between machines, and between network namespaces of one machine."""
    boot = _read("/proc/sys/kernel/random/boot_id").decode()
    namespace = network_namespace("self")
    return [boot, namespace] if boot and namespace else []


def network_namespace(pid: int | str) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None


def socket_inodes(pid: int) -> set[int]:
    found = set()
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{number}")).startswith("socket:["):
                    found.add(int(target[len("socket:[") : -1]))
    return found


class TcpConnection(NamedTuple):
    local: ipaddress.IPv4Address | ipaddress.IPv6Address
    remote: ipaddress.IPv4Address | ipaddress.IPv6Address
    unanswered: int
    """How often in a row the peer has not acknowledged what was sent."""


def tcp_connections(pid: int) -> dict[int, TcpConnection]:
    """All in that process's network namespace, by inode. Even with none, this takes some 10 ms."""
    found, address = {}, functools.cache(_tcp_address)
    for table in ("tcp", "tcp6"):
        for line in _read(f"/proc/{pid}/net/{table}").decode().splitlines()[1:]:
            _, local, remote, state, _, _, resent, _, probes, inode, *_ = line.split()
            if state in (_TCP_ESTABLISHED, _TCP_CONNECTING):
                here, there = (address(end.partition(":")[0]) for end in (local, remote))
                # What the host's own firewall drops was never sent, and is counted as probes.
                tries = max(int(resent, 16), int(probes))
                found[int(inode)] = TcpConnection(here, there, tries)
    return found


def age(pid: int) -> float:
    """In seconds, or 0 where that cannot be read."""
    started = _stat_fields(_read(f"/proc/{pid}/stat"))[_START : _START + 1]
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    return now - int(started[0]) / os.sysconf("SC_CLK_TCK") if started else 0.0


def first_process_start() -> str:
    """When process 1 began, in clock ticks. In a container, that differs from one to the next."""
    return b"".join(_stat_fields(_read("/proc/1/stat"))[_START : _START + 1]).decode()


def routed_interfaces() -> list[str]:
    """The default route's interface comes first, and Docker's come last."""
    rows = [line.split() for line in _read("/proc/net/route").decode().splitlines()[1:]]
    rows.sort(key=lambda row: (row[7] != "00000000", row[0].startswith("docker"), int(row[6])))
    return [row[0] for row in rows]


def ipv6_addresses() -> list[str]:
    lines = _read("/proc/net/if_inet6").splitlines()
    return [str(ipaddress.IPv6Address(int(line.split()[0], 16))) for line in lines]


def _tcp_address(digits: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel prints an address as 32-bit words in the machine's own byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address


def _has_signal(pid: int, mask: bytes, signal: int) -> bool:
    return bool(int(_value(f"/proc/{pid}/status", mask) or b"0", 16) & 1 << (signal - 1))


def _parent(pid: int) -> int:
    fields = _stat_fields(_read(f"/proc/{pid}/stat"))
    return int(fields[_PARENT]) if len(fields) > _PARENT else -1


def _unescape(field: bytes) -> str:
    return os.fsdecode(_ESCAPED.sub(lambda code: bytes([int(code[1], 8)]), field))


def _stat_fields(stat: bytes) -> list[bytes]:
    return stat.rpartition(b")")[2].split()


def _value(path: str, key: bytes) -> bytes:
    """The word that follows ``key`` at the start of a line."""
    return b"".join(_read(path).partition(b"\n" + key)[2].split(None, 1)[:1])


def _read(path: str, directory: int | None = None) -> bytes:
    """Empty if it cannot be read, as when its process has gone."""
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=directory)
        try:  # A file object would make three more system calls.
            return b"".join(iter(lambda: os.read(fd, 1 << 14), b""))
        finally:
            os.close(fd)
    except OSError:
        return b""


def _exit_code(wait_status: int) -> int:
    return -(wait_status & 0x7F) or wait_status >> 8 & 0xFF
