"""Which file system a path is on, and how much room that has."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence

from rankwatch import proc
from rankwatch.agent.sources.host.reading import printable
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.proc import Mount
from rankwatch.records.incident import Disk

SHARED_MEMORY = "/dev/shm"
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs")
_NETWORK_DEVICES = ("/dev/rbd", "/dev/nbd", "/dev/drbd")
# Any kind that is in neither list is taken to be remote, which never counts against a host.
_NOT_STORAGE = (
    *("autofs", "binfmt_misc", "bpf", "cgroup", "cgroup2", "configfs", "debugfs", "devpts"),
    *("devtmpfs", "efivarfs", "fuse.lxcfs", "fusectl", "hugetlbfs", "mqueue", "nfsd", "nsfs"),
    *("proc", "pstore", "ramfs", "rpc_pipefs", "securityfs", "selinuxfs", "sysfs", "tracefs"),
)
# A write that fails leaves a little unused.
_FULL_BELOW, _FULL_BELOW_SHARE = 16 << 20, 0.02
_MAX_STEPS = 256
_STATVFS = "import os, sys; print(*os.statvfs(sys.argv[1]))"
_GIVE_UP_AFTER = 10.0


def is_storage(mount: Mount) -> bool:
    is_of_kernel = mount.point == "/dev" or mount.point.startswith(("/sys/", "/proc/"))
    return mount.kind not in _NOT_STORAGE and not is_of_kernel


def is_local(mount: Mount) -> bool:
    return mount.kind in _LOCAL and not mount.source.startswith(_NETWORK_DEVICES)


def holding(path: str, mounts: Sequence[Mount]) -> Mount | None:
    """By its name alone. Of several mounts at one point, the last hides the others."""
    above = (m for m in reversed(mounts) if f"{path}/".startswith(f"{m.point.rstrip('/')}/"))
    return max(above, key=lambda mount: len(mount.point), default=None)


def resolve(path: str, pid: int, mounts: Sequence[Mount]) -> str:
    """Follows links as ``pid`` would, but only on local disks, since any other mount may hang."""
    done, left = "/", path.split("/")
    for _ in range(_MAX_STEPS):
        if not left:
            break
        step = os.path.normpath(os.path.join(done, left.pop(0)))
        target, mount = None, holding(step, mounts)
        if mount and is_local(mount):
            with contextlib.suppress(OSError, ValueError):
                target = os.readlink(proc.seen_by(pid, step))
        if target is None:
            done = step
        else:
            done, left = "/" if target.startswith("/") else done, target.split("/") + left
    return done


def unmeasured(mount: Mount, problem: str | None = None) -> Disk:
    names = printable(mount.point), mount.kind, printable(mount.source)
    return Disk(*names, is_local(mount), problem=problem)


def measure(mount: Mount, viewers: Sequence[int]) -> os.statvfs_result:
    """``viewers`` are processes that may have it mounted, since the rank itself may be gone."""
    for pid in viewers:
        table = proc.mounts(pid)
        for same in (other for other in table if other.device == mount.device):
            if holding(same.point, table) is same:
                path = proc.seen_by(pid, same.point)
                return os.statvfs(path) if is_local(mount) else _measure_in_child(path)
    raise Unavailable("the agent has no such mount")


def is_full(space: os.statvfs_result, *, for_root: bool = False) -> bool:
    free, total = (space.f_bfree if for_root else space.f_bavail), space.f_blocks
    is_low = free * space.f_frsize < _FULL_BELOW and free < total * _FULL_BELOW_SHARE
    return is_low or (space.f_files > 0 and space.f_ffree == 0)


def _measure_in_child(path: str) -> os.statvfs_result:
    """Even SIGKILL cannot end some waits for a remote mount, and such a thread would keep the
    agent's port open."""
    command = [sys.executable, "-I", "-S", "-c", _STATVFS, path]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIVE_UP_AFTER, cwd="/"
        )
    except subprocess.TimeoutExpired:
        raise Unavailable("it does not answer") from None
    if done.returncode:
        raise Unavailable(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return os.statvfs_result(tuple(map(int, done.stdout.split())))
