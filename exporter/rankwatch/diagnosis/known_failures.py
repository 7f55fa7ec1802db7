"""The table of known failures. It serves exceptions, the host's own signs and log files alike.

To add one, add a row here and a line to ``EXAMPLES`` in tests/unit/test_known_failures.py.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

from rankwatch.diagnosis.verdict import Origin

# A message can be as long as a tensor's printout, and what tells is at its start.
_MAX_TEXT = 4000


class Role(Enum):
    OWN = auto()
    """The rank that shows it has failed by itself. That says nothing against its host."""
    HOST = auto()
    """It is evidence against the host on which it shows."""
    EFFECT = auto()
    """It follows from a failure elsewhere."""
    SCHEDULER = auto()
    """The scheduler ended the job."""


@dataclass(frozen=True)
class KnownFailure:
    name: str
    needle: str
    """Text that the message has, letter for letter. A large log is searched for this first."""
    origin: Origin
    role: Role
    advice: str
    """One sentence without a full stop. ``{hosts}`` stands for the hosts that it is against."""
    pattern: str = ""
    """A regular expression that the message must match as well."""


def _xid(name: str, codes: str, origin: Origin, role: Role, advice: str) -> KnownFailure:
    return KnownFailure(name, "Xid", origin, role, advice, rf"\bXid(?: \([^)]*\):)? (?:{codes})\b")


_CODE, _MACHINE, _NETWORK = Origin.CODE, Origin.MACHINE, Origin.NETWORK
_STORAGE, _UNKNOWN = Origin.STORAGE, Origin.UNKNOWN
_OWN, _HOST, _EFFECT, _SCHEDULER = Role
_BAD_MEMORY = "Drain {hosts}, whose GPU memory has an uncorrectable error, and restart elsewhere"
_BAD_NVLINK = "Drain {hosts}, where an NVLink has failed, and restart elsewhere"
_LOST_GPU = "Drain {hosts}, which has lost a GPU, and restart elsewhere"
_BAD_PORT = "Drain {hosts}, whose InfiniBand port is failing, and restart elsewhere"
_LESS_GPU_MEMORY = (
    "Have the job use less GPU memory, as with a smaller batch, unless the error lists another "
    "process on that GPU"
)
_LESS_MEMORY = (
    "Give the job more host memory, or have it use less, as with fewer DataLoader workers"
)
_BAD_ACCESS = (
    "Tell the job's author, who can find the kernel with CUDA_LAUNCH_BLOCKING=1; suspect the GPU "
    "only if this keeps to one"
)
_SMALL_SHM = "Give the job a larger /dev/shm, or fewer DataLoader workers"
_FULL = "Free space or raise the quota where the job writes, and then restart it"
_BAD_STORAGE = "Check the file system that the job uses, and restart the job once it answers"
_FOLLOWS = "Look for the rank that failed or stopped first, since this only follows from that"

# The first row that matches counts, so the particular comes before the general.
# fmt: off
TABLE = [
    # The kernel's log and NVML
    _xid("xid-aftermath", "45", _UNKNOWN, _EFFECT, _FOLLOWS),
    _xid("xid-memory", "48|64|94|95|140", _MACHINE, _HOST, _BAD_MEMORY),
    _xid("xid-nvlink", "74|145|149", _MACHINE, _HOST, _BAD_NVLINK),
    _xid("xid-off-the-bus", "79", _MACHINE, _HOST, _LOST_GPU),
    _xid("xid-firmware", "119|120", _MACHINE, _HOST,
         "Drain {hosts}, whose GPU's firmware does not answer, and restart elsewhere"),
    _xid("xid-program", "13|31|43", _CODE, _OWN, _BAD_ACCESS),
    KnownFailure("nvswitch", "SXid", _MACHINE, _HOST, _BAD_NVLINK, r", Fatal\b"),
    KnownFailure("off-the-bus", "fallen off the bus", _MACHINE, _HOST, _LOST_GPU),

    # CUDA and ROCm
    KnownFailure("ecc", "uncorrectable ECC error", _MACHINE, _HOST, _BAD_MEMORY),
    KnownFailure("nvlink", "uncorrectable NVLink error", _MACHINE, _HOST, _BAD_NVLINK),
    KnownFailure("peer-gpu-memory", "Invalid access of peer GPU memory", _UNKNOWN, _EFFECT,
                 "Look for a rank on that host that died first, and else for an Xid in its dmesg"),
    KnownFailure("rocm-hang", "HW Exception by GPU", _MACHINE, _HOST,
                 "Drain {hosts}, whose GPU or its driver has hung, and restart elsewhere"),
    KnownFailure("rocm-access", "Memory access fault by GPU", _CODE, _OWN, _BAD_ACCESS),
    KnownFailure("gpu-memory", "out of memory", _CODE, _OWN, _LESS_GPU_MEMORY,
                 r"(CUDA|HIP|XPU|Cuda failure)( error:| \d+)? '?out of memory"),
    KnownFailure("gpu-pool", "Allocation on device", _CODE, _OWN, _LESS_GPU_MEMORY),
    KnownFailure("device-assert", "device-side assert", _CODE, _OWN,
                 "Tell the job's author: an index or a label is out of range, and "
                 "CUDA_LAUNCH_BLOCKING=1 shows where", r"device-side assert triggered"),
    KnownFailure("illegal-access", "an illegal memory access", _CODE, _OWN, _BAD_ACCESS),
    KnownFailure("gpu-shared", "Duplicate GPU detected", _CODE, _OWN,
                 "Tell the job's author to give each rank its own GPU with set_device"),
    KnownFailure("gpu-number", "invalid device ordinal", _CODE, _OWN,
                 "Start no more ranks on a host than it has GPUs, and check that none is missing"),
    KnownFailure("gpu-kernel-image", "no kernel image is available", _CODE, _OWN,
                 "Install a build of torch, and of its extensions, that supports this GPU"),
    KnownFailure("gpu-allocation", "_STATUS_ALLOC_FAILED", _CODE, _OWN, _LESS_GPU_MEMORY),
    KnownFailure("gpu-error", " error", _UNKNOWN, _OWN,
                 "Look for an Xid in that host's dmesg: drain the host if there is one, and tell "
                 "the job's author if not", r"\b(CUDA|HIP|cuDNN)( driver)? error: |unhandled cuda"),

    # InfiniBand
    KnownFailure("ib-port-event", "NET/IB", _NETWORK, _HOST, _BAD_PORT,
                 r"async fatal event|async event ?: (port error|(device|local) (fatal|catastr))"),
    KnownFailure("ib-port", "InfiniBand port", _NETWORK, _HOST, _BAD_PORT,
                 r"InfiniBand port \S+ (went down|counts errors)"),
    KnownFailure("ib-retries", "Got completion from peer", _UNKNOWN, _EFFECT,
                 "Check that the peer in the message is alive, and if it is, the link to it"),

    # Host memory
    KnownFailure("shared-memory", "shared memory", _CODE, _OWN, _SMALL_SHM,
                 r"(out of|insufficient|unable to allocate|while creating) shared memory"),
    KnownFailure("shm-file", "</torch_", _CODE, _OWN, _SMALL_SHM, r"unable to (write|resize)"),
    KnownFailure("shm-full", "/dev/shm", _CODE, _OWN, _SMALL_SHM, r"No space left|is full"),
    KnownFailure("loader-bus-error", "killed by signal: Bus error", _CODE, _OWN, _SMALL_SHM),
    KnownFailure("loader-killed", "killed by signal: Killed", _CODE, _OWN, _LESS_MEMORY),
    KnownFailure("oom-killer", "out-of-memory killer", _CODE, _OWN, _LESS_MEMORY),
    KnownFailure("kernel-oom", "of memory: Killed process", _CODE, _OWN, _LESS_MEMORY),
    KnownFailure("slurm-oom", "kill event", _CODE, _OWN, _LESS_MEMORY, r"\d+ oom[-_]kill event"),
    KnownFailure("slurm-task-oom", ": Out Of Memory", _CODE, _OWN, _LESS_MEMORY),
    KnownFailure("pod-oom", "OOMKilled", _CODE, _OWN, _LESS_MEMORY),
    KnownFailure("allocation", "allocate memory", _CODE, _OWN, _LESS_MEMORY,
                 r"(can't|Cannot) allocate memory"),
    KnownFailure("bad-alloc", "std::bad_alloc", _CODE, _OWN, _LESS_MEMORY),
    KnownFailure("ray-oom", "node running low on memory", _CODE, _OWN, _LESS_MEMORY),
    KnownFailure("memory-error", "MemoryError", _CODE, _OWN, _LESS_MEMORY),

    # Storage
    KnownFailure("local-disk-full", "local disk", _STORAGE, _HOST,
                 "Free space on the disk of {hosts}, or restart elsewhere",
                 r"local disk .* is full"),
    KnownFailure("disk-full", "No space left on device", _STORAGE, _OWN, _FULL),
    KnownFailure("quota", "Disk quota exceeded", _STORAGE, _OWN, _FULL),
    KnownFailure("save-failed", "PytorchStreamWriter failed writing", _STORAGE, _OWN, _FULL),
    KnownFailure("save-cut-short", "unexpected pos ", _STORAGE, _OWN, _FULL, r"pos \d+ vs \d+"),
    KnownFailure("storage-error", "[Errno ", _STORAGE, _OWN, _BAD_STORAGE,
                 r"Input/output error|Stale file handle|Transport endpoint is not connected: "),
    KnownFailure("read-only", "Read-only file system", _UNKNOWN, _OWN,
                 "Check the path that the job writes to, and if it is right, that host's dmesg for "
                 "disk errors"),
    KnownFailure("blocked-on-file", "is blocked on the file", _STORAGE, _OWN, _BAD_STORAGE),

    # DataLoader
    KnownFailure("loader-stopped", "killed by signal: Terminated", _UNKNOWN, _EFFECT, _FOLLOWS),
    KnownFailure("loader-crash", "DataLoader worker (pid", _CODE, _OWN,
                 "Tell the job's author that a DataLoader worker died; num_workers=0 shows why"),
    KnownFailure("loader-timeout", "DataLoader timed out", _UNKNOWN, _OWN,
                 "Check the storage that the data is on, and then the data set's code"),

    # Rendezvous
    KnownFailure("port-in-use", "ddress already in use", _CODE, _OWN,
                 "Give the job another port, or end the process that still holds this one",
                 r"server socket has failed to listen"),

    # The scheduler
    KnownFailure("node-lost", "Node failure on ", _MACHINE, _HOST,
                 "Keep {hosts} out of service, since Slurm has lost it, and restart elsewhere",
                 r"srun: error: Node failure on "),
    KnownFailure("stopped-by-rankwatch", "as --on-stuck stop asks", _UNKNOWN, _SCHEDULER,
                 "Go by the verdict that rankwatch gave when it stopped the hung job"),
    KnownFailure("node-failure", "DUE TO NODE FAILURE", _MACHINE, _SCHEDULER,
                 "Restart the job; slurmctld's log names the node that failed"),
    KnownFailure("time-limit", "DUE TO TIME LIMIT", _UNKNOWN, _SCHEDULER,
                 "Restart the job from its checkpoint, with a longer time limit if it needs one"),
    KnownFailure("preempted", "DUE TO PREEMPTION", _UNKNOWN, _SCHEDULER,
                 "Restart the job from its checkpoint, since it was only preempted"),
    KnownFailure("requeued", "DUE TO JOB REQUEUE", _UNKNOWN, _SCHEDULER,
                 "Nothing needs doing, since the job was requeued"),
    KnownFailure("cancelled", " CANCELLED AT ", _UNKNOWN, _SCHEDULER,
                 "Ask whoever cancelled the job, and restart it if that was not meant"),
    KnownFailure("signalled", " signal", _UNKNOWN, _SCHEDULER,
                 "Ask the scheduler, or whoever signalled the launcher, why the job was ended",
                 r"Received \S+ death signal|SignalException: Process \d+ got signal"),

    # What the other ranks then see
    KnownFailure("nccl-timeout", "operation time", _UNKNOWN, _EFFECT, _FOLLOWS,
                 r"(collective|NCCL|detected) operation (timeout|timed out)"),
    KnownFailure("watchdog-stuck", "watchdog got stuck", _UNKNOWN, _EFFECT,
                 "Look for an Xid in that host's dmesg, as a CUDA call or the GIL blocks a rank"),
    KnownFailure("nccl-lost-peer", "remote process", _UNKNOWN, _EFFECT, _FOLLOWS,
                 r"remote process exit"),
    KnownFailure("nccl-aborted", "NCCL communicator was aborted", _UNKNOWN, _EFFECT, _FOLLOWS),
    KnownFailure("gloo-timeout", "Timed out waiting", _UNKNOWN, _EFFECT, _FOLLOWS,
                 r"for (send|recv) operation"),
    KnownFailure("lost-peer", "Connection closed by", _UNKNOWN, _EFFECT, _FOLLOWS,
                 r"by (remote )?peer"),
    KnownFailure("reset-by-peer", "Connection reset by peer", _UNKNOWN, _EFFECT, _FOLLOWS,
                 r"gloo|pair\.cc|c10d|NCCL|Dist\w+Error"),
    KnownFailure("barrier-timeout", "failed to pass monitoredBarrier", _UNKNOWN, _EFFECT, _FOLLOWS),
    KnownFailure("store-timeout", "waitForInput", _UNKNOWN, _EFFECT, _FOLLOWS, r"timed out"),
    KnownFailure("store-error", "DistStoreError", _UNKNOWN, _EFFECT, _FOLLOWS),
    KnownFailure("store-lost", "DistNetworkError", _UNKNOWN, _EFFECT, _FOLLOWS),
]
# fmt: on

KILLS = ("oom-killer", "kernel-oom", "slurm-oom", "slurm-task-oom", "pod-oom")
"""The rows that report a kill for memory, and so explain a SIGKILL."""


def match(text: str) -> KnownFailure | None:
    text = text[:_MAX_TEXT]
    return next((row for row in TABLE if row.needle in text and re.search(row.pattern, text)), None)
