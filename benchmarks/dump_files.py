"""``rankwatch diagnose`` beside ``torchfrtrace``, on the dumps of a large job that hangs."""

import contextlib
import functools
import json
import pickle
import re
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.figure import Figure
from tests.harness.site import RANKWATCH

RANKS, MANY_RANKS, ENTRIES = 256, 2560, 2000
TENSOR_PARALLEL, LAYERS = 8, 12
# The ring has wrapped, and ends with a step: its last operation is the world's all_reduce.
STEPS = 500
TORCHFRTRACE = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace"]

TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
DESCS = ["default_pg", "tp", "dp"]
WORLD, TP, DP = range(3)
HIDDEN, SHARD, BUCKET = [4096, 1, 8192], [512, 1, 8192], [26_214_400]
MODULE = [
    ("_call_impl", f"{TORCH}/nn/modules/module.py", 1789),
    ("_wrapped_call_impl", f"{TORCH}/nn/modules/module.py", 1778),
]
MAIN = [("train", "/jobs/llm/train.py", 212), ("<module>", "/jobs/llm/train.py", 260)]


def stack(function, *callers):
    return [
        (function, f"{TORCH}/distributed/distributed_c10d.py", 3000 + len(function)),
        ("wrapper", f"{TORCH}/distributed/c10d_logger.py", 83),
        *callers,
        *MAIN,
    ]


def one_step():
    """Describe one training step: each operation's group, name, input, output, dtype and stack."""
    for _ in range(LAYERS):
        for line in (88, 141):  # attention and MLP
            layer = [("forward", "/jobs/llm/layers.py", line), *MODULE]
            layer += [("forward", "/jobs/llm/model.py", 57), *MODULE]
            frames = stack("all_gather_into_tensor", *layer)
            yield TP, "_all_gather_base", SHARD, HIDDEN, "BFloat16", frames
            frames = stack("reduce_scatter_tensor", *layer)
            yield TP, "_reduce_scatter_base", HIDDEN, SHARD, "BFloat16", frames
    for _ in range(LAYERS):
        frames = stack("all_reduce", ("reduce_gradients", "/jobs/llm/optimizer.py", 74))
        yield DP, "all_reduce", BUCKET, BUCKET, "Float", frames
    frames = stack("all_reduce", ("mean_loss", "/jobs/llm/train.py", 131))
    yield WORLD, "all_reduce", [1], [1], "Float", frames


@functools.cache
def frame(function, file, line):
    """torch writes each distinct frame and string once, and then refers to it."""
    return {"name": function, "filename": sys.intern(file), "line": line}


def ring():
    issued, counts, entries = list(one_step()) * STEPS, [0, 0, 0], []
    for record, (pg_id, name, inputs, outputs, dtype, frames) in enumerate(issued):
        counts[pg_id] += 1
        if record >= len(issued) - ENTRIES - 1:
            entry = {
                "frames": [frame(*location) for location in frames],
                "record_id": record,
                "pg_id": pg_id,
                "process_group": None,
                "thread_name": "python",
                "thread_id": "140137181129600",
                "collective_seq_id": counts[pg_id],
                "p2p_seq_id": 0,
                "op_id": counts[pg_id],
                "profiling_name": sys.intern(f"nccl:{name}"),
                "time_created_ns": None,
                "input_sizes": [list(inputs)],
                "input_dtypes": [dtype],
                "output_sizes": [list(outputs)],
                "output_dtypes": [dtype],
                "state": "completed",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "retired": True,
                "timeout_ms": 600_000,
                "is_p2p": False,
            }
            entries.append(entry)
    entries[-1].update(state="scheduled", retired=False)
    return entries, counts


def write_dumps(folder, size):
    """Returns the rank that never enters the last all_reduce, and that operation's number."""
    folder.mkdir()
    culprit, (entries, counts) = size * 2 // 3, ring()
    for rank in range(size):
        host, local = divmod(rank, TENSOR_PARALLEL)
        names = ["0", str(1 + host), str(1 + size // TENSOR_PARALLEL + local)]
        members = [
            range(size),
            range(rank - local, rank - local + TENSOR_PARALLEL),
            range(local, size, TENSOR_PARALLEL),
        ]
        for index, entry in enumerate(entries):
            at = 1_790_000_000 * 10**9 + index * 10**7 + rank * 7919
            entry["process_group"] = names[entry["pg_id"]], DESCS[entry["pg_id"]]
            entry["time_created_ns"] = at
            entry["time_discovered_completed_ns"] = at + 10**6 if entry["retired"] else None
        dump = {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": desc, "ranks": str(list(ranks))}
                for name, desc, ranks in zip(names, DESCS, members, strict=True)
            },
            "pg_status": {
                str(pg_id): {
                    "last_enqueued_collective": count - (pg_id == WORLD and rank == culprit),
                    "last_started_collective": -1,
                    "last_completed_collective": count - (pg_id == WORLD),
                }
                for pg_id, count in enumerate(counts)
            },
            "entries": entries[:-1] if rank == culprit else entries[1:],
        }
        (folder / f"comm_lib_trace_rank_{rank}").write_bytes(pickle.dumps(dump, protocol=2))
    return culprit, counts[WORLD]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(site, command, **popen):
    """Memory is the command's peak resident set, plus the peak proportional set of each child."""
    began, before = time.monotonic(), cpu_of_children()
    started = site.start(command, **popen)
    root, peaks = psutil.Process(started.process.pid), {}
    while started.process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            status = Path(f"/proc/{root.pid}/status").read_text()
            if peak := re.search(r"VmHWM:\s+(\d+) kB", status):
                peaks[root.pid] = int(peak[1]) * 1024
            for child in root.children(recursive=True):
                peaks[child.pid] = max(peaks.get(child.pid, 0), child.memory_full_info().pss)
        with contextlib.suppress(subprocess.TimeoutExpired):
            started.process.wait(0.1)
    seconds = time.monotonic() - began
    return started, Cost(seconds, cpu_of_children() - before, sum(peaks.values()) / 1e6)


def cpu_of_children():
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system


def ours(site, folder, size, culprit, seq):
    command = [*RANKWATCH, "diagnose", "--json", folder]
    started, cost = measure(site, command, stderr=subprocess.DEVNULL)
    verdict = json.loads(started.output)
    named = [(c["rank"], c["cause"], c["seq"], c["site"]) for c in verdict["culprits"]]
    assert named == [(culprit, "absent", seq, "optimizer.py:74")], verdict["summary"]
    assert (len(verdict["victims"]), verdict["warnings"]) == (size - 1, [])
    return cost


def theirs(site, folder, culprit, seq):
    """Time torchfrtrace, which reports the last collective only after matching all earlier ones."""
    started, cost = measure(site, [*TORCHFRTRACE, folder])
    assert started.wait() == 0, started.output[-2000:]
    assert f"joining collective, sequence number: {seq}\n" in started.output, started.output[-2000:]
    assert f"missing ranks: {{{culprit}}}" in started.output, started.output[-2000:]
    return cost


def run(site):
    folder = site.directory / "dumps"
    planted = write_dumps(folder, RANKS)
    base = theirs(site, folder, *planted)
    runs = [ours(site, folder, RANKS, *planted) for _ in range(3)]
    seconds = statistics.median(cost.seconds for cost in runs)
    cpu = statistics.median(cost.cpu_seconds for cost in runs)
    memory = max(cost.megabytes for cost in runs)
    what = f"diagnose, {RANKS} ranks of {ENTRIES} entries"
    yield Figure(what, seconds, "s", base.seconds / 10, ("torchfrtrace", base.seconds))
    yield Figure(f"{what}, CPU time", cpu, "s", None, ("torchfrtrace", base.cpu_seconds))
    yield Figure(
        f"{what}, peak memory", memory, "MB", base.megabytes / 4, ("torchfrtrace", base.megabytes)
    )
    shutil.rmtree(folder)

    many = ours(site, folder, MANY_RANKS, *write_dumps(folder, MANY_RANKS))
    shutil.rmtree(folder)
    what, linear = f"diagnose, {MANY_RANKS} ranks", seconds * MANY_RANKS / RANKS
    # The target is 20% above linear growth, which allows for the noise between two runs.
    yield Figure(what, many.seconds, "s", 1.2 * linear, (f"{RANKS} ranks", seconds))
    yield Figure(f"{what}, CPU time", many.cpu_seconds, "s", None, (f"{RANKS} ranks", cpu))
    yield Figure(f"{what}, peak memory", many.megabytes, "MB", None, (f"{RANKS} ranks", memory))
