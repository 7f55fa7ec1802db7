"""What the launcher's variables say about a process: its rank, its job and its attempt."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from rankwatch.options import is_loopback

# Rank, local rank and world size. The inner launcher comes first: srun often starts torchrun.
_LAUNCHERS = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
)
_OWNER = {
    "user": "SLURM_JOB_USER",
    "account": "SLURM_JOB_ACCOUNT",
    "job_name": "SLURM_JOB_NAME",
    "partition": "SLURM_JOB_PARTITION",
}
_MAX_OWNER_TEXT = 200


@dataclass(frozen=True)
class Position:
    rank: int
    local_rank: int | None = None
    world_size: int | None = None


def launched_as(environ: Mapping[str, str]) -> Position | None:
    """The position that a launcher gave this process or one of its ancestors."""
    for rank, local_rank, world_size in _LAUNCHERS:
        if (number := _number(environ, rank)) is not None:
            return Position(number, _number(environ, local_rank), _number(environ, world_size))
    return None


def is_launched_worker(environ: Mapping[str, str]) -> bool:
    """Whether the variables were set for a worker.

    RANK alone proves nothing, and neither do Slurm's variables: PyTorchJob and srun set them for
    a process that may be torchrun itself, or the parent of ``mp.spawn``.
    """
    return _number(environ, "RANK") is not None and _number(environ, "LOCAL_RANK") is not None


def position(environ: Mapping[str, str], rank: int, world_size: int | None) -> Position:
    """Add the local rank to a rank from torch, unless the variables describe another process."""
    launched = launched_as(environ)
    local_rank = _number(environ, "LOCAL_RANK")
    if launched and launched.rank == rank and launched.world_size in (world_size, None):
        local_rank = launched.local_rank if local_rank is None else local_rank
    return Position(rank, local_rank, world_size)


def fingerprint(environ: Mapping[str, str]) -> str:
    """Equal for a rank and the helpers that inherit its variables; empty without a launcher."""
    names = [name for launcher in _LAUNCHERS for name in launcher[:2]]
    return " ".join(f"{name}={environ[name]}" for name in names if name in environ)


def run_name(environ: Mapping[str, str], rendezvous: str | None = None) -> str | None:
    """The job's default name. ``rendezvous`` is the URL through which its ranks meet."""
    if job_id := environ.get("SLURM_JOB_ID"):
        return job_id
    if environ.get("TORCHELASTIC_RUN_ID", "none") not in ("none", ""):
        return environ["TORCHELASTIC_RUN_ID"]
    if environ.get("MASTER_ADDR") and environ.get("MASTER_PORT"):
        return _endpoint(environ["MASTER_ADDR"], environ["MASTER_PORT"])
    url = urlsplit(rendezvous or "")
    if url.scheme == "tcp" and url.hostname:
        return _endpoint(url.hostname, url.netloc.rpartition(":")[2])
    if url.scheme == "file":
        return url.path
    return None


def for_log(run: str | None, own: Position | None = None) -> tuple[str | None, int | None]:
    """The run and rank of a log line. What is not given comes from the launcher's variables."""
    own = own or launched_as(os.environ)
    return run or run_name(os.environ), own.rank if own else None


def store_address(environ: Mapping[str, str], rendezvous: str | None) -> tuple[str, int] | None:
    """The job's TCPStore. Before the rendezvous it is known only if torchrun hosts it."""
    url = urlsplit(rendezvous or "")
    if url.scheme == "tcp" and url.hostname and url.port:
        return url.hostname, url.port
    is_store = url.scheme == "env" or environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    port = _number(environ, "MASTER_PORT")
    host = environ.get("MASTER_ADDR")
    return (host, port) if is_store and port and host is not None else None


def last_resort_name() -> str:
    """A run name for when the rendezvous is unknown. A host's ranks usually share a parent."""
    return f"{socket.gethostname()}:pid{os.getppid()}"


def attempt(environ: Mapping[str, str]) -> int:
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return sum(_number(environ, name) or 0 for name in counts)


def owner(environ: Mapping[str, str]) -> dict[str, str]:
    """Whose job it is, as far as the scheduler says."""
    return {label: environ.get(name, "")[:_MAX_OWNER_TEXT] for label, name in _OWNER.items()}


def slurm_task(environ: Mapping[str, str]) -> int | None:
    pid = _number(environ, "SLURM_TASK_PID")
    return pid if pid and pid < 2**31 else None


def has_restarts_left(environ: Mapping[str, str]) -> bool:
    used = _number(environ, "TORCHELASTIC_RESTART_COUNT") or 0
    return used < (_number(environ, "TORCHELASTIC_MAX_RESTARTS") or 0)


def _endpoint(host: str, port: str) -> str:
    local = is_loopback(host) or host == "0.0.0.0"
    return f"{socket.gethostname() if local else host}:{port}"


def _number(environ: Mapping[str, str], name: str) -> int | None:
    value = environ.get(name, "").strip()
    return int(value) if value.isdecimal() else None
