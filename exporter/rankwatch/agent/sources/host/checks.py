"""What ``rankwatch doctor`` says about the host's evidence. A job runs well without any of it."""

import contextlib
import os
import time
from collections.abc import Iterator

from rankwatch import proc
from rankwatch.agent.sources.host import cgroup, infiniband, kernel_log, nvml, reading
from rankwatch.agent.transport.channels import Unavailable
from rankwatch.records.checks import Check
from rankwatch.records.incident import HostState

_NVML_TIMEOUT = 5.0
_LOG_FIX = (
    "set the sysctl kernel.dmesg_restrict to 0 or add the capability SYSLOG; "
    "a container also needs the device /dev/kmsg"
)
_NVML_FIX = (
    "check that nvidia-smi answers where the agent runs; "
    "a container needs the GPUs, and 'utility' in NVIDIA_DRIVER_CAPABILITIES"
)


def without_agent() -> list[Check]:
    """Reads everything once, as an agent that was started from here would."""
    unreadable, library = {}, nvml.Nvml()
    try:
        os.close(kernel_log.open_log())
    except OSError as error:
        unreadable["kernel-log"] = error.strerror or str(error)
    has_gpus = proc.has_nvidia_driver(reading.ROOT)
    if has_gpus and (problem := _try_nvml(library)):
        unreadable["nvml"] = problem
    state = HostState((), library.gpus, infiniband.read_ports(), proc.pressure(), unreadable)
    return [*of_host(state, has_gpus=has_gpus), of_cgroup(_counts_own_kills())]


def of_host(state: HostState, *, has_gpus: bool) -> Iterator[Check]:
    unreadable = state.unreadable
    if why := unreadable.get("kernel-log"):
        yield Check("kernel-log", "note", f"/dev/kmsg cannot be read: {why}", _LOG_FIX)
    else:
        yield Check("kernel-log", "ok", "Xids and other messages are read from /dev/kmsg")
    if not has_gpus:
        yield Check("nvml", "ok", "not needed, since no NVIDIA GPU is in use")
    elif why := unreadable.get("nvml") or (None if state.gpus else "it shows no GPU"):
        fix = "pip install 'rankwatch[nvml]'" if why == nvml.NOT_INSTALLED else _NVML_FIX
        lost = "no Xid or ECC error is seen" if "kernel-log" in unreadable else "no ECC counts"
        yield Check("nvml", "note", f"{lost}, since NVML cannot be read: {why}", fix)
    else:
        yield Check("nvml", "ok", f"Xids and ECC errors are read for {len(state.gpus)} GPUs")
    yield _of_ports(state)
    if state.pressure:
        yield Check("pressure", "ok", "read from /proc/pressure")
    else:
        fix = "boot Linux 4.20 or later with psi=1"
        yield Check("pressure", "note", "/proc/pressure cannot be read", fix)


def of_cgroup(is_readable: bool) -> Check:
    if is_readable:
        return Check("cgroup", "ok", "out-of-memory kills are counted by cgroup")
    detail = "out-of-memory kills are counted for the whole host, other jobs' included"
    fix = "mount /sys/fs/cgroup with its memory controller, and let the agent see the processes"
    return Check("cgroup", "note", detail, fix)


def of_files(pid: int | None) -> Check:
    if pid and proc.shows_system_calls(pid):
        return Check("files", "ok", "its disks, and a file that blocks it, can be told")
    fix = "add the capability SYS_PTRACE, and in a sidecar share the pod's process namespace"
    return Check("files", "note", "its disks, and a file that blocks it, cannot be told", fix)


def _of_ports(state: HostState) -> Check:
    if why := state.unreadable.get("infiniband"):
        fix = "check the adapters with ibstat"
        return Check("infiniband", "note", f"the ports cannot be read: {why}", fix)
    if not state.infiniband:
        fix = "if the host has any, let the agent see /sys/class/infiniband"
        return Check("infiniband", "note", "no port is to be seen", fix)
    up = [name for name, port in state.infiniband.items() if infiniband.is_up(port)]
    detail = f"{len(up)} of {len(state.infiniband)} ports are up"
    if blind := [name for name in up if not state.infiniband[name].counters]:
        fix = "a virtual function may have none, so use node_exporter on its host"
        return Check("infiniband", "note", f"{detail}; no counters for {', '.join(blind)}", fix)
    return Check("infiniband", "ok", detail)


def _counts_own_kills() -> bool:
    if (own := cgroup.find(os.getpid())) is None:
        return False
    with contextlib.closing(own):
        return own.kills() is not None


def _try_nvml(library: nvml.Nvml) -> str | None:
    give_up_at = time.monotonic() + _NVML_TIMEOUT
    try:
        library.read()
        while library.problem == nvml.NO_ANSWER and time.monotonic() < give_up_at:
            time.sleep(0.05)
            library.read()
    except (OSError, Unavailable) as error:
        return str(error)
    finally:
        library.close()
    return library.problem
