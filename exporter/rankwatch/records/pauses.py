"""Recognising from a worker's stacks that it is in a pause."""

import fnmatch
import re
from collections.abc import Collection, Sequence

from rankwatch.records import waiting
from rankwatch.records.replies import Frame, Thread

RANK_0_FIRST = "rank-0-first"

_CHECKPOINT_FILE = re.compile(r"(^|/)(torch/distributed/checkpoint/|safetensors/)")
# The word alone is not enough: torch.utils.checkpoint recomputes activations in every step.
_CHECKPOINT_FUNCTION = re.compile(r"_*(save|write|dump)_?\w*?(checkpoint|ckpt|pretrained)\w*")
_MAX_FUNCTION_LENGTH = 200  # that pattern takes quadratic time
_COMPILE_FILE = re.compile(
    r"(^|/)(torch/_dynamo/(convert_frame|output_graph|symbolic_convert)\.py"
    r"|torch/_inductor/(async_compile|cpp_builder|scheduler|select_algorithm)\.py"
    r"|torch/utils/cpp_extension\.py|triton/compiler/)"
)
_COMPILE_FUNCTION = re.compile(r"_?compile_fx\w*|fx_codegen_and_compile|autotune_to_one_config")
# Such a block is a context manager, so it is on the stacks of those that wait, and not on rank 0's.
_FIRST_FUNCTION = re.compile(
    r"(main|master|rank_?0|zero|leader|goes)(_process|_rank|_node)?_first$|^run_on_main$|^FirstRank"
)


def recognise_pause(threads: Sequence[Thread], pause_in: Collection[str] = ()) -> str | None:
    """``threads`` has the training thread first. ``pause_in`` has patterns of more functions."""
    main = threads[0].frames if threads else ()
    for frame in main:
        if any(fnmatch.fnmatchcase(frame.function, pattern) for pattern in pause_in):
            return frame.function[:_MAX_FUNCTION_LENGTH]
    # A save on another thread is a pause only while the training thread waits for it.
    for thread in threads if waiting.awaits_thread(main) else threads[:1]:
        if any(map(_is_checkpoint, thread.frames)):
            return "checkpoint"
    for index, thread in enumerate(threads):
        # A backward pass is compiled on one of autograd's threads, which has no Python name.
        is_training = index == 0 or (thread.thread_name or "Dummy").startswith("Dummy")
        if is_training and any(map(_is_compile, thread.frames)):
            return "compile"
    return RANK_0_FIRST if any(map(_is_rank_0_first, main)) else None


def _is_checkpoint(frame: Frame) -> bool:
    return bool(
        (_CHECKPOINT_FILE.search(frame.filename) and frame.function != "<module>")
        or _CHECKPOINT_FUNCTION.fullmatch(frame.function[:_MAX_FUNCTION_LENGTH])
        or (frame.function == "save" and frame.filename.endswith("torch/serialization.py"))
    )


def _is_compile(frame: Frame) -> bool:
    is_in_compiler = _COMPILE_FILE.search(frame.filename) and frame.function != "<module>"
    return bool(is_in_compiler or _COMPILE_FUNCTION.fullmatch(frame.function))


def _is_rank_0_first(frame: Frame) -> bool:
    is_lightning = frame.function == "prepare_data" and frame.filename.endswith(
        "/data_connector.py"
    )
    return is_lightning or bool(_FIRST_FUNCTION.search(frame.name))
