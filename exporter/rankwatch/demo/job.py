"""A small DDP job that goes wrong on request.

    torchrun --nproc-per-node 4 -m rankwatch.demo.job --fault sleep --rank 2 --at-step 5

Besides the default group, each rank is in one "tp" group ({0,1}, {2,3}) and
one "dp" group ({0,2}, {1,3}). The chosen rank prints
``FAULT <name> rank=<r> t=<unix time>`` once, just before it misbehaves.
"""

import argparse
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FOREVER_S = 3600
WIDTH = 16


@dataclass(frozen=True)
class FaultContext:
    """What a fault may use. Faults run on every rank; one rank is the culprit."""

    is_culprit: bool
    tp: dist.ProcessGroup
    dp: dist.ProcessGroup
    args: argparse.Namespace


def none(context: FaultContext) -> None:
    """Healthy."""


def load_batch() -> None:
    """A read from a file system that has stopped answering."""
    time.sleep(FOREVER_S)


def sleep(context: FaultContext) -> None:
    """The culprit stalls before a collective on the default group."""
    if context.is_culprit:
        load_batch()
    dist.all_reduce(torch.ones(WIDTH))


def gil(context: FaultContext) -> None:
    """The culprit stalls in C with the GIL held, so none of its Python threads run."""
    while context.is_culprit:
        ctypes.PyDLL(None).sleep(FOREVER_S)
    dist.all_reduce(torch.ones(WIDTH))


def sigstop(context: FaultContext) -> None:
    """The culprit's whole process freezes, with its sockets left open."""
    if context.is_culprit:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(torch.ones(WIDTH))


def crash(context: FaultContext) -> None:
    """The culprit dies with no cleanup, as under the OOM killer."""
    if context.is_culprit:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(WIDTH))


def early_exit(context: FaultContext) -> None:
    """The culprit runs out of input and exits with status 0."""
    if context.is_culprit:
        sys.exit(0)
    dist.all_reduce(torch.ones(WIDTH))


def op_mismatch(context: FaultContext) -> None:
    """The culprit broadcasts while the others all-reduce."""
    if context.is_culprit:
        dist.broadcast(torch.ones(WIDTH), src=0)
    else:
        dist.all_reduce(torch.ones(WIDTH))


def size_mismatch(context: FaultContext) -> None:
    """The culprit all-reduces a tensor twice as long as the others'."""
    dist.all_reduce(torch.ones(2 * WIDTH if context.is_culprit else WIDTH))


def dtype_mismatch(context: FaultContext) -> None:
    """The culprit all-reduces int32 against float32: same byte count, wrong sum."""
    total = torch.ones(WIDTH, dtype=torch.int32 if context.is_culprit else torch.float32)
    dist.all_reduce(total)
    say(f"rank={dist.get_rank()} sum={total[0].item()} expected={dist.get_world_size()}")


def subgroup_cascade(context: FaultContext) -> None:
    """The culprit holds up its tp peer, who then looks absent from a dp group."""
    if context.is_culprit:
        load_batch()
    dist.all_reduce(torch.ones(WIDTH), group=context.tp)
    dist.all_reduce(torch.ones(WIDTH), group=context.dp)


def order_deadlock(context: FaultContext) -> None:
    """The culprit and its tp peer enter two shared groups in opposite order."""
    groups = [context.tp, dist.group.WORLD]
    for group in reversed(groups) if context.is_culprit else groups:
        dist.all_reduce(torch.ones(WIDTH), group=group)


def p2p_recv(context: FaultContext) -> None:
    """The culprit waits for a message that the next rank never sends."""
    if context.is_culprit:
        dist.recv(torch.empty(WIDTH), src=(dist.get_rank() + 1) % dist.get_world_size())
    dist.all_reduce(torch.ones(WIDTH))


def straggler(context: FaultContext) -> None:
    """The culprit is slow on this step and on every later one."""
    if context.is_culprit:
        time.sleep(context.args.slow_by)


def checkpoint_pause(context: FaultContext) -> None:
    """Healthy: one rank is busy for a while, the others wait, then all go on."""
    if context.is_culprit:
        time.sleep(context.args.pause)
    dist.barrier()


def all_stall(context: FaultContext) -> None:
    """Every rank stalls outside any collective, as on a hung shared filesystem."""
    load_batch()


def init_hang(context: FaultContext) -> None:
    """Nothing to do here: main() holds the culprit back before init_process_group."""


def store_wait(context: FaultContext) -> None:
    """The culprit waits for a TCPStore key that nobody sets."""
    if context.is_culprit:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.wait(["never-set"], timedelta(seconds=FOREVER_S))
    dist.all_reduce(torch.ones(WIDTH))


FAULTS: dict[str, Callable[[FaultContext], None]] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        none, sleep, gil, sigstop, crash, early_exit, op_mismatch, size_mismatch,
        dtype_mismatch, subgroup_cascade, order_deadlock, p2p_recv, straggler,
        checkpoint_pause, all_stall, init_hang, store_wait,
    )
}  # fmt: skip


def say(line: str) -> None:
    """Print with one write, so that lines from different ranks do not interleave."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def announce(args: argparse.Namespace) -> None:
    say(f"FAULT {args.fault} rank={args.rank} t={time.time():.3f}")


def own_group(desc: str, partition: list[list[int]], timeout: timedelta) -> dist.ProcessGroup:
    """Create every group of the partition, as all ranks must, and return this rank's."""
    groups = [dist.new_group(ranks, timeout=timeout, group_desc=desc) for ranks in partition]
    return next(groups[i] for i, ranks in enumerate(partition) if dist.get_rank() in ranks)


def train(context: FaultContext) -> None:
    args = context.args
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    fault = FAULTS[args.fault]

    for step in range(args.steps):
        if step == args.at_step and context.is_culprit and fault is not none:
            announce(args)
        if step == args.at_step or (step > args.at_step and fault is straggler):
            fault(context)

        inputs = torch.randn(8, WIDTH)
        dist.all_reduce(inputs, group=context.tp)
        loss = nn.functional.mse_loss(model(inputs), inputs.mean(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum = loss.detach().clone()
        dist.all_reduce(loss_sum, group=context.dp)

        if dist.get_rank() == 0 and step % 10 == 0:
            say(f"step={step} loss={loss_sum.item() / context.dp.size():.4f}")
        if args.count_steps:
            import rankwatch  # the job also runs where rankwatch is not installed

            rankwatch.step()
        time.sleep(args.step_time)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="A small DDP job that goes wrong on request.")
    parser.add_argument("--fault", choices=FAULTS, default="none")
    parser.add_argument("--rank", type=int, default=0, help="the rank that misbehaves")
    parser.add_argument("--at-step", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--count-steps", action="store_true", help="call rankwatch.step()")
    parser.add_argument("--step-time", type=float, default=0.1, help="idle seconds per step")
    parser.add_argument("--slow-by", type=float, default=0.5, help="straggler delay, seconds")
    parser.add_argument("--pause", type=float, default=5.0, help="checkpoint length, seconds")
    parser.add_argument("--timeout", type=float, default=600.0, help="group timeout, seconds")
    args = parser.parse_args()
    world_size = int(os.environ.get("WORLD_SIZE", "0"))
    if world_size < 2 or world_size % 2:
        parser.error("start this with torchrun and an even number of ranks")
    if not 0 <= args.rank < world_size:
        parser.error(f"--rank must be between 0 and {world_size - 1}")
    return args


def main() -> None:
    args = parse_args()
    is_culprit = int(os.environ["RANK"]) == args.rank
    if is_culprit and FAULTS[args.fault] is init_hang:
        announce(args)
        time.sleep(FOREVER_S)

    timeout = timedelta(seconds=args.timeout)
    dist.init_process_group("gloo", timeout=timeout)
    ranks = list(range(dist.get_world_size()))
    tp = own_group("tp", [ranks[i : i + 2] for i in ranks[::2]], timeout)
    dp = own_group("dp", [ranks[0::2], ranks[1::2]], timeout)
    train(FaultContext(is_culprit, tp, dp, args))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
