"""What a stack shows a thread to be waiting for. Frames are innermost first."""

import itertools
import re
from collections.abc import Sequence

from rankwatch.records.frames import STANDARD_LIBRARY
from rankwatch.records.replies import Frame
from rankwatch.records.snapshot import Cue

STORE, UNNAMED = "a call to the store", "a call of wait()"
PIPELINE, STORE_POLL = "a pipeline's send or receive", "a loop that polls the store"
SETUP, GPU = "NCCL's set-up of a communicator", "a call that waits for the GPU"

_C10D = re.compile(r"(^|/)torch/distributed/(distributed_c10d|c10d_logger)\.py$")
_BLOCKING_FILE = re.compile(r"(^|/)torch/(distributed/distributed_c10d|cuda/\w+|futures/\w+)\.py$")
# A thread in these files may be waiting, but not for another rank.
_OWN_WORK_FILE = re.compile(rf"{STANDARD_LIBRARY}|(^|/)torch/(utils/data/|serialization\.py)")
_MAY_BLOCK_FILE = re.compile(r"(^|/)torch/")
_IN_STANDARD_LIBRARY = re.compile(STANDARD_LIBRARY)
# These calls are C++ and have no frame, so only the text of the line shows them.
_STORE_CALL = re.compile(r"(?i)store\w*(\(\))?\.(get|multi_get|wait|queue_pop|barrier)\(")
_STORE_QUESTION = re.compile(r"(?i)store\w*(\(\))?\.(check\(\[|num_keys\(|add\(.*, 0\))")
_GROUP_CALL = re.compile(r"\.(monitored_barrier)\(")
_WAIT_CALL = re.compile(r"\.wait\((\)|(timeout ?= ?)?(datetime\.)?timedelta|timeout)")
_GPU_CALL = re.compile(r"\.(item|cpu|tolist|numpy)\(\)|synchronize\(|\.replay\(\)")
_GPU_FRAME = re.compile(
    r"(^|/)torch/((cuda|accelerator)/\w+\.py:(synchronize|replay)$|_tensor_str)"
)
_CUES = {
    Cue.DEBUGGER: re.compile(r"/(i?pdb\b|pudb/).*:interaction$|/debugpy/.*:do_wait_suspend$"),
    Cue.LOCK: re.compile(r"/torch/utils/file_baton\.py:wait$|/(filelock|fasteners)/.*:acquire$"),
    Cue.LOADER: re.compile(r"/(dataloader|stateful_dataloader)\.py:_(try_)?get_data$"),
}
_AWAITS_THREAD = re.compile(r"/threading\.py:join$|/futures/_base\.py:(result|wait|as_completed)$")
_AWAITS_HELPERS = re.compile(r"/(threading|queue|subprocess|selectors|multiprocessing/\w+)\.py$")


def is_blocked(frames: Sequence[Frame], source_line: str) -> bool | None:
    """Whether a thread waits for communication. ``source_line`` is that of its innermost frame."""
    if not frames:
        return None
    if _OWN_WORK_FILE.search(frames[0].filename):
        return False
    if _BLOCKING_FILE.search(frames[0].filename) or held_in(frames, source_line):
        return True
    if _MAY_BLOCK_FILE.search(frames[0].filename) or "wait" in source_line:
        return None  # such as a backward pass, which computes and communicates
    return False


def held_in(frames: Sequence[Frame], source_line: str, *, store_waits: bool = False) -> str | None:
    """The call in which a thread waits for other ranks. ``store_waits`` is torch's own word for
    it that some thread is waiting for the store."""
    if not frames or _OWN_WORK_FILE.search(frames[0].filename):
        return None
    if calls := list(itertools.takewhile(lambda frame: _C10D.search(frame.filename), frames)):
        return next(
            (frame.function for frame in reversed(calls) if frame.function != "wrapper"), None
        )
    if _STORE_CALL.search(source_line):
        return STORE
    if store_waits and re.search(r"\.(get|multi_get|wait)\(|^$", source_line):
        return STORE
    if called := _GROUP_CALL.search(source_line):
        return called[1]
    if not _WAIT_CALL.search(source_line) or "/cuda/" in frames[0].filename:
        return None
    is_pipeline = "/distributed/pipelining/" in frames[0].filename
    return PIPELINE if is_pipeline else UNNAMED


def polls_store(loop: str | None) -> str | None:
    """``loop`` is the source of a polling loop in which the thread sleeps."""
    return STORE_POLL if _STORE_QUESTION.search(loop or "") else None


def cue(frames: Sequence[Frame]) -> Cue | None:
    for found, pattern in _CUES.items():
        if any(pattern.search(f"{frame.filename}:{frame.function}") for frame in frames):
            return found
    return Cue.EVENT_LOOP if [f.function for f in frames[:2]] == ["select", "_run_once"] else None


def waits_for_gpu(frames: Sequence[Frame], source_line: str) -> bool:
    """For a job on GPUs. Many other lines wait for the GPU too, such as one that copies to it."""
    if not frames or _OWN_WORK_FILE.search(frames[0].filename):
        return False
    innermost = f"{frames[0].filename}:{frames[0].function}"
    return bool(_GPU_FRAME.search(innermost) or _GPU_CALL.search(source_line))


def awaits_thread(frames: Sequence[Frame]) -> bool:
    """Whether it waits for a thread's result, so that the waits of that thread are its own."""
    inner = itertools.takewhile(lambda frame: _IN_STANDARD_LIBRARY.search(frame.filename), frames)
    return any(_AWAITS_THREAD.search(f"{frame.filename}:{frame.function}") for frame in inner)


def awaits_helpers(frames: Sequence[Frame]) -> bool:
    """Whether it waits in any way for other threads or processes of its own."""
    return bool(frames and _AWAITS_HELPERS.search(frames[0].filename))
