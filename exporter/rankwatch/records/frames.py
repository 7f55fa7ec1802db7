"""What a stack says about a rank: where its own code is, and what it is busy with."""

import functools
import re
from collections.abc import Iterable, Sequence

from rankwatch.records.replies import Frame, Thread
from rankwatch.records.snapshot import Site

_USER, _LIBRARY, _FRAMEWORK = range(3)
_STANDARD_LIBRARY = r"/lib(64)?/python3[.\d]*t?/(?!(site|dist)-packages/)"
_FRAMEWORK_FILE = re.compile(
    r"-packages/torch/|(^|/)torch/(_\w+|amp|autograd|cuda|distributed|nn|optim|utils)/"
    rf"|{_STANDARD_LIBRARY}|(^|/)rankwatch/probe/|^<frozen "
)
_DECORATORS = {"wrapper", "decorate_context", "inner", "_fn", "hooked", "__call__"}

_BLOCKING_FILE = re.compile(r"(^|/)torch/(distributed/distributed_c10d|cuda/\w+|futures/\w+)\.py$")
# A thread in these files may be waiting, but not for another rank.
_OWN_WORK_FILE = re.compile(rf"{_STANDARD_LIBRARY}|(^|/)torch/(utils/data/|serialization\.py)")
_MAY_BLOCK_FILE = re.compile(r"(^|/)torch/")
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


def user_site(frames: Iterable[tuple[str, str, int | None]]) -> Site | None:
    """Frames are function, file and line, innermost first.

    An installed package counts as the user's only when nothing else on the stack does.
    """
    installed = inside = None
    for function, file, line in frames:
        kind = _kind(file)
        if kind == _USER:
            return Site(function, file, line, inside)
        if kind == _LIBRARY and installed is None:
            installed = Site(function, file, line, inside)
        if function not in _DECORATORS:
            inside = function
    return installed


def site_of(frames: Sequence[Frame]) -> Site | None:
    return user_site((frame.name, frame.filename, frame.line) for frame in frames)


def is_blocked(frames: Sequence[Frame], source_line: str) -> bool | None:
    """Whether a thread waits for communication. ``source_line`` is that of its innermost frame."""
    if not frames:
        return None
    if _OWN_WORK_FILE.search(frames[0].filename):
        return False
    if _BLOCKING_FILE.search(frames[0].filename) or re.search(r"\.wait\(\)", source_line):
        return True
    if _MAY_BLOCK_FILE.search(frames[0].filename) or "wait" in source_line:
        return None  # such as a backward pass, which computes and communicates
    return False


def recognise_pause(threads: Sequence[Thread]) -> str | None:
    """``threads`` has the main thread first. A save on another thread is not a pause."""
    for frame in threads[0].frames if threads else ():
        if (
            _CHECKPOINT_FILE.search(frame.filename)
            or _CHECKPOINT_FUNCTION.fullmatch(frame.name[:_MAX_FUNCTION_LENGTH])
            or (frame.name == "save" and frame.filename.endswith("torch/serialization.py"))
        ):
            return "checkpoint"
    for index, thread in enumerate(threads):
        # A backward pass is compiled on one of autograd's threads, which has no Python name.
        if index == 0 or (thread.thread_name or "Dummy").startswith("Dummy"):
            for frame in thread.frames:
                if _COMPILE_FILE.search(frame.filename) or _COMPILE_FUNCTION.fullmatch(frame.name):
                    return "compile"
    return None


@functools.lru_cache(maxsize=4096)
def _kind(file: str) -> int:
    if _FRAMEWORK_FILE.search(file):
        return _FRAMEWORK
    if file.endswith(".py"):
        return _LIBRARY if "-packages/" in file else _USER
    # What is left is a console script, generated code or a C++ frame.
    return _LIBRARY if file in ("<string>", "<stdin>") else _FRAMEWORK
