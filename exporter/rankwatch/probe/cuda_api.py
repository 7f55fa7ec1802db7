"""Which GPU a rank uses, and the work on it that no recorder shows. Nothing here makes a context.

Import this only once the script has loaded torch.distributed.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from rankwatch.probe import imports
from rankwatch.probe.patching import call_before

# These call NCCL, or a kernel of their own that needs other ranks, without a process group.
_DIRECT_CALLERS = (
    "vllm.distributed.device_communicators.pynccl",
    "sglang.srt.distributed.device_communicators.pynccl",
    "tensorrt_llm",
    "deep_ep",
    "cupyx.distributed",
    "nccl.core",
)

replays = 0
"""How many CUDA graphs this process has launched."""
_chosen: int | None = None


def watch() -> None:
    """These are patches because torch counts no replays, and because the current device belongs to
    a thread, so the probe's thread cannot ask for the training thread's."""
    imports.after("torch.cuda", _patch)


def _patch() -> None:
    cuda = sys.modules["torch.cuda"]
    with contextlib.suppress(AttributeError):
        choose = cuda.set_device

        @functools.wraps(choose)
        def hooked(*args: object, **kwargs: object) -> None:
            choose(*args, **kwargs)
            note_current_device()

        vars(cuda)["set_device"] = hooked
    with contextlib.suppress(AttributeError):
        replay = cuda.CUDAGraph.replay

        @functools.wraps(replay)
        def counted(*args: object, **kwargs: object) -> object:
            global replays
            replays += 1
            return replay(*args, **kwargs)

        cuda.CUDAGraph.replay = counted


def on_capture(begins: Callable[[object], None], ended: Callable[[object], None]) -> bool:
    """Call back with the graph before and after each capture. Returns whether that is possible.

    This is a patch because only a thread that captures can ask CUDA whether it does.
    """

    def patch(kind: Any) -> None:
        end = kind.capture_end

        @functools.wraps(end)
        def hooked(graph: object, *args: object, **kwargs: object) -> object:
            try:
                return end(graph, *args, **kwargs)
            finally:
                ended(graph)

        call_before(kind, "capture_begin", lambda graph, *_, **__: begins(graph))
        kind.capture_end = hooked

    with contextlib.suppress(AttributeError):  # older torch has only the other class
        patch(torch.accelerator.Graph)
    with contextlib.suppress(AttributeError):
        patch(torch.cuda.CUDAGraph)
        return True
    return False


def is_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


def calls_nccl_directly() -> bool:
    return not sys.modules.keys().isdisjoint(_DIRECT_CALLERS)


def note_current_device(*, unless_default: bool = False) -> None:
    """Call this on a thread of the script. Each thread is on GPU 0 until it chooses."""
    global _chosen
    with contextlib.suppress(AttributeError, RuntimeError):
        if torch.cuda.is_initialized():
            index = torch.cuda.current_device()
            if index or not unless_default or torch.cuda.device_count() == 1:
                _chosen = index


def gpu_uuid(bound: int | None, local_rank: int | None, *, is_moving: bool) -> str | None:
    """``bound`` is the default group's device. None is better than another rank's GPU.

    The driver is asked for its contexts only while collectives run, since it may hang otherwise.
    """
    with contextlib.suppress(AttributeError, RuntimeError):
        if torch.cuda.is_initialized():
            index = _chosen if bound is None else bound
            index = _device_in_use(local_rank) if index is None and is_moving else index
            return None if index is None else _uuid(index)
    return None


@functools.cache
def _uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def _device_in_use(local_rank: int | None) -> int | None:
    """For a script that chooses no device. It has often touched GPU 0 by accident."""
    used = set(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
    if local_rank in used:
        return local_rank
    used = used - {0} or used
    return used.pop() if len(used) == 1 else None
