"""Each row of the table of known failures, with one line that it is for."""

import pytest

from rankwatch.diagnosis import known_failures
from rankwatch.diagnosis.known_failures import TABLE, Role

XID = "NVRM: Xid (PCI:0000:4e:00): {}, pid=7012, name=python3, {}"
LOADER = "RuntimeError: DataLoader worker (pid 7120) is killed by signal: {}."
SLURM = "slurmstepd: error: *** JOB 81 ON gpu-b1 CANCELLED AT 2026-05-02T03:04:05{} ***"
GLOO = "RuntimeError: [/build/gloo/transport/tcp/pair.cc:537] {}"

EXAMPLES = {
    "xid-aftermath": XID.format(45, "Ch 00000008 caused by previous Xid 149"),
    "xid-memory": XID.format(95, "Uncontained: FBHUB. RST: Yes"),
    "xid-nvlink": XID.format(74, "NVLink: fatal error detected on link 3"),
    "xid-off-the-bus": XID.format(79, "GPU has fallen off the bus."),
    "xid-firmware": XID.format(119, "Timeout waiting for RPC from GSP"),
    "xid-program": XID.format(31, "MMU Fault: ENGINE GRAPHICS"),
    "nvswitch": "nvidia-nvswitch2: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 7 LTSSM Fault Up",
    "off-the-bus": "NVRM: GPU 0000:4e:00.0: GPU has fallen off the bus.",
    "ecc": "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered",
    "nvlink": "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
    "peer-gpu-memory": "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink",
    "rocm-hang": "HW Exception by GPU node-3 (Agent handle: 0x5600) reason :GPU Hang",
    "rocm-access": "Memory access fault by GPU node-3 (Agent handle: 0x5600) on address 0x7f00.",
    "gpu-memory": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB.",
    "gpu-pool": "OutOfMemoryError: Allocation on device",
    "device-assert": "RuntimeError: CUDA error: device-side assert triggered",
    "illegal-access": "RuntimeError: CUDA error: an illegal memory access was encountered",
    "gpu-shared": "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 4e000",
    "gpu-number": "RuntimeError: CUDA error: invalid device ordinal",
    "gpu-kernel-image": "RuntimeError: CUDA error: no kernel image is available for execution",
    "gpu-allocation": "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling it",
    "gpu-error": "RuntimeError: CUDA error: unspecified launch failure",
    "ib-port-event": "NCCL WARN NET/IB : mlx5_1:1 Got non-fatal async event: port error(10)",
    "ib-port": "InfiniBand port mlx5_1:1 went down",
    "ib-retries": "NCCL WARN NET/IB : Got completion from peer 10.1.0.4<4100> with error 12",
    "shared-memory": "ERROR: This might be caused by insufficient shared memory (shm).",
    "shm-file": "RuntimeError: unable to write to file </torch_7120_1_0>: No space left on device",
    "shm-full": "OSError: [Errno 28] No space left on device: '/dev/shm/batch'",
    "loader-bus-error": LOADER.format("Bus error"),
    "loader-killed": LOADER.format("Killed"),
    "oom-killer": "killed by SIGKILL as the out-of-memory killer struck",
    "kernel-oom": "Memory cgroup out of memory: Killed process 7012 (python3)",
    "slurm-oom": "slurmstepd: error: Detected 2 oom_kill events in StepId=81.0.",
    "slurm-task-oom": "srun: error: gpu-b2: task 5: Out Of Memory",
    "pod-oom": "      Reason:       OOMKilled",
    "allocation": "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried 9 bytes.",
    "bad-alloc": "RuntimeError: std::bad_alloc",
    "ray-oom": "Task was killed due to the node running low on memory.",
    "memory-error": "MemoryError",
    "local-disk-full": "the local disk at /scratch is full",
    "disk-full": "OSError: [Errno 28] No space left on device",
    "quota": "OSError: [Errno 122] Disk quota exceeded",
    "save-failed": "RuntimeError: PytorchStreamWriter failed writing file data/3: write failed",
    "save-cut-short": "RuntimeError: [enforce fail at x.cc:672] . unexpected pos 704 vs 598",
    "storage-error": "OSError: [Errno 116] Stale file handle: '/data/shard-7'",
    "read-only": "OSError: [Errno 30] Read-only file system: '/ckpt/step-9'",
    "blocked-on-file": "it is blocked on the file /data/shard-7",
    "loader-stopped": LOADER.format("Terminated"),
    "loader-crash": LOADER.format("Segmentation fault"),
    "loader-timeout": "RuntimeError: DataLoader timed out after 60 seconds",
    "port-in-use": "torch.distributed.DistNetworkError: The server socket has failed to listen on "
    "any local network address. port: 29500, message: address already in use",
    "node-lost": "srun: error: Node failure on gpu-b3",
    "node-failure": SLURM.format(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"),
    "time-limit": SLURM.format(" DUE TO TIME LIMIT"),
    "preempted": SLURM.format(" DUE TO PREEMPTION"),
    "requeued": SLURM.format(" DUE TO JOB REQUEUE"),
    "stopped-by-rankwatch": "error: stopping the job, as --on-stuck stop asks: rank 2 hangs.",
    "cancelled": SLURM.format(""),
    "signalled": "api.py:753] Received 15 death signal, shutting down workers",
    "nccl-timeout": "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)",
    "watchdog-stuck": "ProcessGroupNCCL's watchdog got stuck for 480 seconds",
    "nccl-lost-peer": "NCCL error: remote process exited or there was a network error",
    "nccl-aborted": "RuntimeError: NCCL communicator was aborted on rank 1.",
    "gloo-timeout": GLOO.format("Timed out waiting 5000ms for recv operation to complete"),
    "lost-peer": GLOO.format("Connection closed by peer [10.1.0.4]:4100."),
    "reset-by-peer": GLOO.format("Read error [10.1.0.4]:4100: Connection reset by peer."),
    "barrier-timeout": "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 900 ms",
    "store-timeout": "[c10d] waitForInput: socket SocketImpl(fd=31) timed out after 600000ms",
    "store-error": "torch.distributed.DistStoreError: wait timeout after 600000ms",
    "store-lost": "DistNetworkError: Failed to recv, got 0 bytes",
}


def test_each_row_has_an_example():
    assert sorted(row.name for row in TABLE) == sorted(EXAMPLES)


@pytest.mark.parametrize(("name", "line"), EXAMPLES.items(), ids=EXAMPLES)
def test_an_example_matches_its_own_row(name, line):
    assert known_failures.match(line).name == name


def test_advice_is_one_sentence_that_names_hosts_only_on_evidence_against_them():
    for row in TABLE:
        assert row.advice[0].isupper(), row.name
        assert not row.advice.endswith("."), row.name
        assert ("{hosts}" in row.advice) == (row.role is Role.HOST), row.name


def test_the_kills_are_rows():
    assert set(known_failures.KILLS) <= EXAMPLES.keys()


@pytest.mark.parametrize(
    "line",
    [
        "KeyError: 'label'",
        "step 40: relative error 0.02",
        "NCCL INFO NET/IB : Using [0]mlx5_0:1/IB",
        "NCCL WARN NET/IB : Got async event : client reregistration",
        "nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 12028, Non-fatal, Link 30",
        XID.format(790, "no such number"),
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "OSError: [Errno 98] Address already in use",
        "Sending process 7012 closing signal SIGTERM",
    ],
)
def test_lines_that_only_look_alike(line):
    assert known_failures.match(line) is None
