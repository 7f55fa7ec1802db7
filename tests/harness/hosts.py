"""Faults of a host: stand-ins for its drivers, and a real cgroup, small disk and hung mount.

The real ones skip the test where they are not permitted, and leave nothing behind.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from rankwatch import proc
from tests.harness.site import ROOT
from tests.harness.waiting import until

_COUNTERS = ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors")


class Drivers:
    """Stand-ins for the kernel's log, NVML and InfiniBand, as files below ``root``.

    After ``Drivers.of(site)``, every agent that is started on that site reads them. GPU n has the
    UUID that the stand-in for torch gives to device n. Two ports are up, mlx5_0:1 and mlx5_1:1.
    """

    def __init__(self, root, gpus=4):
        self.root = root
        self._write("dev/kmsg", "")
        self._write("nvml-orders", "")
        self.gpus = [{"uuid": f"GPU-{n:08}", "pci": f"0000:{0x3B + n:x}:00"} for n in range(gpus)]
        self._write("gpus.json", json.dumps(self.gpus))
        for gpu in self.gpus:
            text = f"Model: \t\t stand-in\nGPU UUID: \t {gpu['uuid']}\n"
            self._write(f"proc/driver/nvidia/gpus/{gpu['pci']}.0/information", text)
        for adapter in ("mlx5_0", "mlx5_1"):
            self.set_port("4: ACTIVE", adapter)
            for counter in _COUNTERS:
                self._write(f"sys/class/infiniband/{adapter}/ports/1/counters/{counter}", "7")

    @classmethod
    def of(cls, site, **options):
        drivers = cls(site.directory / "drivers", **options)
        site.env |= drivers.variables()
        return drivers

    def variables(self):
        paths = str(ROOT / "tests/standin/drivers"), os.environ.get("PYTHONPATH")
        return {"STANDIN_HOST": str(self.root), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def log(self, text, priority=4):
        self._append("dev/kmsg", f"{priority},1,{int(time.monotonic() * 1e6)},-;{text}")

    def log_xid(self, code, gpu, pid="'<unknown>'", text="GPU has an error."):
        self.log(f"NVRM: Xid (PCI:{self.gpus[gpu]['pci']}): {code}, pid={pid}, name=python, {text}")

    def nvml(self, what, gpu, code=0):
        """``what`` is "xid" with its ``code``, "ecc" or "lose"."""
        self._append("nvml-orders", json.dumps([what, gpu, code]))

    def hang_nvml(self):
        self._write("nvml-hangs", "")

    def set_port(self, state, adapter="mlx5_0"):
        """``state`` is as in sysfs, such as "1: DOWN"."""
        self._write(f"sys/class/infiniband/{adapter}/ports/1/state", state)

    def count(self, counter, more, adapter="mlx5_0"):
        name = f"sys/class/infiniband/{adapter}/ports/1/counters/{counter}"
        self._write(name, str(int((self.root / name).read_text()) + more))

    def _write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)

    def _append(self, name, line):
        with (self.root / name).open("a") as file:
            print(line, file=file)


@contextlib.contextmanager
def memory_cgroup(megabytes):
    """A child of this process's cgroup. Gives the words to put before a command that runs in it."""
    version, own = next(iter(proc.cgroups(os.getpid(), "memory")), (2, "/"))
    top = Path("/sys/fs/cgroup/memory" if version == 1 else "/sys/fs/cgroup")
    directory = top / own.lstrip("/") / f"rankwatch-test-{uuid.uuid4().hex[:8]}"
    limit = directory / ("memory.limit_in_bytes" if version == 1 else "memory.max")
    swap = directory / ("memory.swappiness" if version == 1 else "memory.swap.max")
    members = directory / "cgroup.procs"

    def remove():
        for pid in members.read_text().split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        with contextlib.suppress(OSError):
            directory.rmdir()
        return not directory.exists()

    with contextlib.ExitStack() as cleanup:
        try:
            if not (directory.parent / members.name).exists():
                raise FileNotFoundError(directory.parent)
            directory.mkdir()
            cleanup.callback(until, remove)
            limit.write_text(str(megabytes << 20))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        if swap.exists():
            swap.write_text("0")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(members)]


def small_disk(point, megabytes=1):
    """A tmpfs at ``point``. Gives the words to put before a command that is to see it.

    Put them before ``rankwatch run``, so that the disk can still be measured after a rank's death.
    """
    return _mounted(point, f'mount -t tmpfs -o size={megabytes}m small "$0"')


def hung_mount(point):
    """The same for a FUSE mount whose server never answers, like one whose network is gone."""
    options = "fd=3,rootmode=40000,user_id=0,group_id=0"
    return _mounted(point, f'exec 3<>/dev/fuse && mount -i -c -t fuse -o {options} server "$0"')


@contextlib.contextmanager
def _mounted(point, script):
    """In a mount namespace of its own, which ends with the last process in it."""
    point.mkdir(parents=True, exist_ok=True)
    command = ["sh", "-c", 'exec unshare --mount sh -c "$0 && echo && read _" "$1"', script, point]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"cannot mount: {holder.stderr.read().decode().strip()}")
        # nsenter leaves the working directory, so the shell passes it on.
        enter = f'exec nsenter --mount --target {holder.pid} env --chdir "$PWD" "$@"'
        yield ["sh", "-c", enter, "sh"]
