"""The jobs of ``make test-gpu``, and their right answers."""

import dataclasses
import re

from tests.drill import cases as gloo_cases
from tests.drill import nccl_cases
from tests.drill.case import Case
from tests.drill.nccl_cases import ABSENT, AT_ONCE, QUICK_ABORT, TIMING

TIMED = "nccl_job ddp", "nccl_job fsdp2"
SLOW_GPU = "nccl_job slow_gpu"
_DUMPS = {"TORCH_FR_DUMP_TEMP_FILE": "dump_rank_", **QUICK_ABORT}
_FROM_GLOO = {
    "barrier_in_finally",
    "both_send_first",
    "checkpoint_hangs_on_all",
    "fsdp2_mesh",
    "log_on_rank0",
    "moe_unused_expert",
    "one_batch_more",
    "oom_skip_batch",
    "pipeline_stage",
    "side_thread",
    "validate_on_rank0",
}


def short_drill(stack):
    ranks = max(min(len(stack["gpus"]), 4), 2)
    # The threshold leaves room for a slow start, since here any verdict but "healthy" is wrong.
    healthy = [Case(name, ranks, threshold=60) for name in ("nccl_job slow_capture", *TIMED)]
    timed = [
        Case(name, ranks, threshold=60, options=("--gpu-timing",))
        for name in (SLOW_GPU, "nccl_job frequent_captures", TIMED[0])
    ]
    return [*nccl_cases.faults_for_any_gpu(_is_older(stack)), *healthy, *timed]


def whole_drill(stack):
    yield from short_drill(stack)
    yield from nccl_cases.more_for_any_gpu(_is_older(stack))
    yield from _beyond_the_model()
    for case in gloo_cases.CASES:
        if case.command.split()[0] in _FROM_GLOO:
            yield dataclasses.replace(case, threshold=12)


def _beyond_the_model():
    case = nccl_cases.Case
    yield from [
        case("nccl_job ddp_hang", 3, **ABSENT),
        case("nccl_job compiled_hang", 2, **ABSENT),
        case("nccl_job direct_hang", 2, **ABSENT),
        case("nccl_job out_of_memory", 3, {1: "dead"}, ("OutOfMemoryError",), **AT_ONCE),
        case("nccl_job hung_kernel_ahead", 3, {1: "device"}, env=TIMING),
        case("nccl_job mismatch --timeout=20", 3, {1: "mismatch"}, env=_DUMPS, times_out=True),
        case("nccl_job mesh --bind --timeout=25", 4, env=_DUMPS, times_out=True, **ABSENT),
        case("nccl_job long_kernels", 2),
        case("nccl_job capture_while_pending", 2),
        case("nccl_job many_groups", 2),
    ]


def _is_older(stack):
    return tuple(map(int, re.findall(r"\d+", stack["torch"])[:2])) < (2, 15)
