"""``nccl_job.py SCENARIO`` is a NCCL job in which rank 1 goes wrong, on GPUs or on the stand-in.

Without a GPU, ``ddp`` and ``fsdp2`` run on Gloo.
"""

import argparse
import functools
import itertools
import os
import socket
import statistics
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_CULPRIT = RANK == 1
AN_HOUR_OF_CYCLES = 6 * 10**12
WIDTH = 2048
CYCLES_PER_SECOND = 1.5e9  # the stand-in's; a real GPU is within a third of that
LOSS = 0.2


def say(line):
    os.write(1, f"{line}\n".encode())


def ones(length=1024):
    return torch.ones(length, device=device)


def train(steps=10**6, group=None):
    for _ in range(steps):
        loss = ones()
        dist.all_reduce(loss, group=group)
        loss.sum().item()
        time.sleep(0.05)


def load_batch():
    if IS_CULPRIT:
        say("FAULT")
        time.sleep(9999)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


# Faults


def loader_hang():
    train(30)
    load_batch()
    train()


def first_collective():
    load_batch()
    train()


def late_to_a_group():
    train(30)
    load_batch()
    train(group=dist.new_group(list(range(SIZE))))


def hung_kernel():
    train(30)
    if IS_CULPRIT:
        say("FAULT")
        torch.cuda._sleep(AN_HOUR_OF_CYCLES)
    train()


def hung_kernel_ahead():
    """Nothing waits for the GPU, so each CPU runs on until its launch queue is full."""
    train(30)
    if IS_CULPRIT:
        say("FAULT")
        torch.cuda._sleep(AN_HOUR_OF_CYCLES)
    while True:
        dist.all_reduce(ones())


def out_of_memory():
    train(30)
    if IS_CULPRIT:
        say("FAULT")
        ones(1 << 40)
    train()


def ddp_hang():
    from torch.nn.parallel import DistributedDataParallel

    model = DistributedDataParallel(_layers(64))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in itertools.count():
        if step == 20:
            load_batch()
        model(torch.randn(8, 64, device=device)).square().mean().backward()
        optimizer.step()


def compiled_hang():
    """The waiting rank's launch queue fills up with inductor's kernels."""
    work = torch.compile(lambda x: (x.sin() + 1).cos())
    for step in itertools.count():
        if step == 20:
            load_batch()
        loss = ones()
        dist.all_reduce(loss)
        for _ in range(200):
            loss = work(loss)


def direct_hang():
    """It needs CuPy."""
    import cupy
    import cupyx.distributed

    train(5)
    direct = cupyx.distributed.init_process_group(SIZE, RANK, port=_shared_port())
    for step in itertools.count():
        if step == 30:
            load_batch()
        direct.all_reduce(cupy.ones(8), total := cupy.empty(8))
        total.sum().item()
        time.sleep(0.05)


def _shared_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ports = [server.getsockname()[1]]
    dist.broadcast_object_list(ports)
    return ports[0]


def _fail_on_the_gpu():
    """The first kernel lets the CPU run ahead, as it does in a real job."""
    train(30)
    if IS_CULPRIT:
        say("FAULT")
        false = torch.zeros(1, device=device)
        torch.cuda._sleep(10**9)
        torch._assert_async(false)


def device_assert():
    _fail_on_the_gpu()
    train()


def device_assert_while_loading():
    """The script makes no CUDA call that could raise, so the watchdog is first to see it."""
    _fail_on_the_gpu()
    dist.all_reduce(ones())
    time.sleep(3600)


def mismatch():
    dist.broadcast(ones(), src=0)  # NCCL connects for each algorithm when that is first used
    train(30)
    if IS_CULPRIT:
        say("FAULT")
        dist.broadcast(ones(), src=0)
    train()


def uneven_gather_mismatch():
    train(30)
    lengths = [8 + rank + IS_CULPRIT for rank in range(SIZE)]
    if IS_CULPRIT:
        say("FAULT")
    dist.all_gather([ones(length) for length in lengths], ones(lengths[RANK]))
    train()


def mesh():
    """As DeviceMesh does when a device is bound."""
    ranks = list(range(SIZE))
    rows = dist.split_group(split_ranks=[ranks[i : i + 2] for i in ranks[::2]], group_desc="tp")
    columns = dist.split_group(split_ranks=[ranks[0::2], ranks[1::2]], group_desc="dp")
    for step in range(10**6):
        if step == 20:
            load_batch()
        train(1, rows)
        train(1, columns)


def overtaken_receive():
    """Rank 2's receive from rank 1 is pending, while its later send to rank 0 is done."""
    for step in range(10**6):
        if step == 20:
            load_batch()
        if RANK == 2:
            received = dist.irecv(ones(), src=1)
            dist.isend(ones(), dst=0).wait()
            received.wait()
        elif RANK == 1:
            dist.send(ones(), dst=2)
        else:
            dist.recv(ones(), src=2)
        ones().sum().item()
        time.sleep(0.05)


def graph_hang():
    _replay(stall_at=30)


# Slow jobs, in which rank 1 costs a fifth of each step


def slow_loader():
    _train_slowly(lambda: time.sleep(_delay()), lambda: 0)


def slow_loader_ahead():
    """Only what the loader takes beyond the GPU's time for a step is lost."""
    _train_slowly(lambda: time.sleep(_delay() / LOSS), lambda: 0, waits_every=10)


def hidden_loader():
    """It costs next to nothing, since the GPU has work queued meanwhile."""
    _train_slowly(lambda: time.sleep(_delay()), lambda: 0, waits_every=10)


def slow_gpu():
    _train_slowly(lambda: None, _delay)


def slow_gpu_in_mesh():
    """Rank 0 waits for rank 1 in their row, and so is just as late in its column."""
    ranks = list(range(SIZE))
    row = [dist.new_group(ranks[i : i + 2]) for i in ranks[::2]][RANK // 2]
    column = [dist.new_group(ranks[i::2]) for i in (0, 1)][RANK % 2]
    while True:
        torch.cuda._sleep(int(((1 - LOSS) * args.step + _delay()) * CYCLES_PER_SECOND))
        dist.all_reduce(loss := ones(), group=row)
        dist.all_reduce(loss, group=column)
        loss.sum().item()


def _delay():
    if not IS_CULPRIT or time.monotonic() < joined_at + args.healthy_for:
        return 0
    _announce_fault()
    return LOSS * args.step


@functools.cache
def _announce_fault():
    say("FAULT")


def _train_slowly(load, more_gpu_seconds, waits_every=1):
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader

    class Batches:
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            load()
            return torch.randn(8, 64, device=device)

    model = DistributedDataParallel(_layers(64))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step, batch in enumerate(DataLoader(Batches(), batch_size=None), 1):
        loss = model(batch).square().mean()
        torch.cuda._sleep(int(((1 - LOSS) * args.step + more_gpu_seconds()) * CYCLES_PER_SECOND))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % waits_every == 0:
            loss.item()


# Healthy jobs


def plain():
    train(args.steps)


def graphed():
    _replay()


def _replay(stall_at=None):
    train(5)
    loss = ones()
    graph = captured(lambda: dist.all_reduce(loss))
    for step in range(10**6 if stall_at else args.steps):
        if step == stall_at:
            load_batch()
        graph.replay()
        loss.sum().item()
        time.sleep(0.05)


def slow_capture():
    def work():
        dist.all_reduce(loss)
        time.sleep(2)
        say("CAPTURING")
        time.sleep(8)  # longer than the agent waits before it looks into a stall

    train(30)
    loss = ones()
    captured(work).replay()
    train(30)


def long_kernels():
    """The CPU enqueues at once what takes the GPU several thresholds."""
    for _ in range(20):
        torch.cuda._sleep(2 * 10**9)
        dist.all_reduce(ones())
    torch.cuda.synchronize()


def capture_while_pending():
    """Rank 0 captures a graph while its all_reduce waits for rank 1, so its entries are read."""
    train(30)
    loss, graph = ones(), torch.cuda.CUDAGraph()
    loss += 1
    if IS_CULPRIT:
        time.sleep(9)
    pending = dist.all_reduce(ones(), async_op=True)
    if not IS_CULPRIT:
        _capture_slowly(graph, loss, 8)
    pending.wait()
    train(30)


def frequent_captures():
    """Rank 0 nearly always captures with an all_reduce pending, though never in a stall."""
    train(30)
    loss = ones()
    loss += 1
    for _ in range(12):
        graph = torch.cuda.CUDAGraph()
        time.sleep(1.5 * IS_CULPRIT)
        pending = dist.all_reduce(ones(), async_op=True)
        if not IS_CULPRIT:
            _capture_slowly(graph, loss, 1.4)
        pending.wait()
        loss.sum().item()


def _capture_slowly(graph, loss, seconds):
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        loss += 1
        time.sleep(seconds)
        graph.capture_end()
    graph.replay()


def many_groups():
    """Each group's first operation inserts into the maps that a read of the status walks."""
    for _ in range(40):
        train(3, group := dist.new_group())
        dist.destroy_process_group(group)


def ddp():
    from torch.nn.parallel import DistributedDataParallel

    _time_steps(DistributedDataParallel(_layers()))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    _time_steps(fully_shard(_layers()))


def _layers(width=WIDTH):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(2))).to(device)


def _time_steps(model):
    optimizer, times = torch.optim.SGD(model.parameters(), lr=1e-4), []
    for _ in _steps_for(args.seconds):
        began = time.perf_counter()
        loss = model(torch.randn(64, WIDTH, device=device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        times.append(time.perf_counter() - began)
    if RANK == 0:
        say(f"STEP {statistics.median(times)}")


def _steps_for(seconds):
    """All ranks must stop after the same step. Rank 0 names it a little ahead, in a file."""
    ends_at, name = time.monotonic() + seconds, f"last-step-{os.environ['MASTER_PORT']}"
    for step in itertools.count():
        if RANK == 0 and time.monotonic() > ends_at:
            Path(f"{name}-{step + 3}").touch()
        if os.path.exists(f"{name}-{step}"):
            return
        yield step


parser = argparse.ArgumentParser()
parser.add_argument("scenario")
parser.add_argument("--steps", type=int, default=300, help="of a healthy job")
parser.add_argument("--seconds", type=float, default=10, help="of a timed job")
parser.add_argument("--step", type=float, default=0.2, help="seconds, once a slow job is slow")
parser.add_argument("--healthy-for", type=float, default=0, help="seconds before it is")
parser.add_argument("--timeout", type=float, default=600)
parser.add_argument("--bind", action="store_true", help="give init_process_group the device")
args = parser.parse_args()
device, backend = torch.device("cpu"), "gloo"
if gpus := torch.cuda.device_count():
    device, backend = torch.device("cuda", RANK % gpus), "nccl"
    torch.cuda.set_device(device)
timeout = timedelta(seconds=args.timeout)
dist.init_process_group(backend, timeout=timeout, device_id=device if args.bind else None)
joined_at = time.monotonic()
globals()[args.scenario]()
dist.barrier()
dist.destroy_process_group()
