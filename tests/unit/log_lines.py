"""Made-up lines of failed jobs' logs, and running ``rankwatch diagnose`` on them."""

import json

from tests.harness import commands

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB."
TYPO = "KeyError: 'label'"
LOST = "RuntimeError: [/build/gloo/pair.cc:553] Connection closed by peer [10.1.0.4]:4100."
LATE = "RuntimeError: [/build/gloo/buffer.cc:78] Timed out waiting 5000ms for recv operation"
DEFAULT = "PG ID 0 PG GUID 0(default_pg)"


def run(*arguments, **options):
    return commands.invoke("diagnose", *arguments, **options)


def verdict(*paths, **options):
    return json.loads(run("--json", *paths, **options).stdout)


def named(found):
    """The culprits with their causes, the origin, and the hosts to take out of service."""
    return {c["rank"]: c["cause"] for c in found["culprits"]}, found["origin"], found["hosts"]


def steps(count=5):
    return "".join(f"step {n} | loss 2.{n}\n" for n in range(count))


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def caught(error):
    return (
        "Traceback (most recent call last):\n"
        '  File "/job/train.py", line 40, in train\n'
        "    loss = model(batch)\n"
        f"{error}\n"
    )


def uncaught(error):
    top = '):\n  File "/job/train.py", line 90, in <module>\n    train()\n'
    return caught(error).replace("):\n", top, 1)


def raised(rank, error):
    return prefixed(f"[rank{rank}]: ", uncaught(error))


def nccl(rank, text):
    return f"[rank{rank}]:[E502 03:04:05.120563118 ProcessGroupNCCL.cpp:607] {text}\n"


def work(member, seq=812, op="ALLREDUCE", size=64):
    return (
        f"[Rank {member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600012 "
        "milliseconds before timing out."
    )


def timed_out(rank, seq=812, op="ALLREDUCE", size=64, group=DEFAULT, member=None):
    member = rank if member is None else member
    tag, line = f"[{group} Rank {member}]", work(member, seq, op, size)
    counts = f"last enqueued work: {seq}, last completed work: {seq - 1 or -1}"
    end = f"{tag} Process group watchdog thread terminated with exception: {line}"
    return (
        nccl(rank, line)
        + nccl(rank, f"{tag}  failure detected by watchdog at work sequence id: {seq} {counts}")
        + nccl(rank, end)
        + f"terminate called after throwing an instance of 'c10::Error'\n  what():  {end}\n"
    )


def signalled(rank, enqueued=811, completed=811):
    return nccl(
        rank,
        f"[{DEFAULT} Rank {rank}] Received a dump signal due to a collective timeout from  rank 0 "
        f"and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by something.",
    )


def failed(rank, status, pids=9000):
    return (
        f"E0502 03:04:09.100000 811 api.py:1002] failed (exitcode: {status}) local_rank: "
        f"{rank % 4} (pid: {pids + rank}) of binary: /env/bin/python\n"
    )


def torchrun(statuses, host="gpu-a", pids=9000):
    """What torchrun prints when it gives up. The first rank is its "Root Cause"."""

    def entry(rank):
        return (
            f"[0]:\n  time      : 2026-05-02_03:04:09\n  host      : {host}\n"
            f"  rank      : {rank} (local_rank: {rank % 4})\n"
            f"  exitcode  : {statuses[rank]} (pid: {pids + rank})\n  error_file: <N/A>\n"
        )

    root, *others = statuses
    stops = (f"Sending process {pids + r} closing signal SIGTERM\n" for r in others)
    return (
        "".join(line for r, line in zip(others, stops, strict=True) if statuses[r] == -15)
        + failed(root, statuses[root], pids)
        + uncaught("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "Failures:\n"
        + "".join(map(entry, others))
        + "Root Cause (first observed failure):\n"
        + entry(root)
    )


def slurm(reason=""):
    return f"slurmstepd: error: *** JOB 81 ON gpu-a CANCELLED AT 2026-05-02T03:04:05{reason} ***\n"


def each(line, ranks, *arguments, **options):
    return "".join(line(rank, *arguments, **options) for rank in ranks)
