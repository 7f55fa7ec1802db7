"""What one sample of a training thread's stack shows it to be doing."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rankwatch.catalogue import ThreadActivity
from rankwatch.records import pauses, waiting
from rankwatch.records.replies import Frame, Thread

_LOADER_FILE = re.compile(
    r"(^|/)(torch/utils/data/(dataloader\.py|_utils/)|torchdata/|accelerate/data_loader\.py"
    r"|nvidia/dali/|webdataset/|datasets/iterable_dataset\.py|ray/data/)"
)
_CHECKPOINT_PHASE = re.compile(r"(?i)check_?point|ckpt|sav(e|ing)")
# A copy may wait for the GPU or may be the work itself, so it counts as neither a wait nor input.
_COPY = re.compile(r"\.(to|cuda)\(")
_TENSOR_AS_NUMBER = re.compile(r"\b(if|and|or|not)\b.*\.(isnan|isinf|isfinite)\(|\bfloat\(\w*loss")
_OF_PAUSE = {"checkpoint": ThreadActivity.CHECKPOINT, "compile": ThreadActivity.COMPILE}


class Seen(NamedTuple):
    activity: ThreadActivity
    is_pause: bool = False

    @property
    def is_held(self) -> bool:
        """Whether this time is not the rank's own share of a step's work."""
        return self.is_pause or self.activity in (ThreadActivity.WAIT, ThreadActivity.GPU)


def of_stacks(
    stacks: Sequence[tuple[Frame, ...]],
    source_line: str,
    *,
    is_asleep: bool,
    uses_gpu: bool,
    pause_in: Collection[str] = (),
) -> Seen:
    """The thread's own stack is first, and ``source_line`` is that of its innermost frame."""
    own, *others = stacks
    pause = pauses.recognise_pause([Thread(0, stack, "named") for stack in stacks], pause_in)
    if pause in _OF_PAUSE:
        return Seen(_OF_PAUSE[pause], is_pause=True)
    activity = _of_stack(own, source_line, is_asleep=is_asleep, uses_gpu=uses_gpu)
    # While it waits for another thread, that thread's waits are its own.
    if waiting.awaits_thread(own) and any(waiting.held_in(stack, "") for stack in others):
        activity = ThreadActivity.WAIT
    return Seen(activity, pause is not None)


def in_phase(seen: Seen, name: str) -> Seen:
    """``name`` is that of a phase which the script has declared."""
    is_checkpoint = _CHECKPOINT_PHASE.search(name)
    return Seen(ThreadActivity.CHECKPOINT if is_checkpoint else seen.activity, is_pause=True)


def _of_stack(
    frames: Sequence[Frame], source_line: str, *, is_asleep: bool, uses_gpu: bool
) -> ThreadActivity:
    if waiting.held_in(frames, source_line):
        return ThreadActivity.WAIT
    if uses_gpu:
        if waiting.waits_for_gpu(frames, source_line) or _TENSOR_AS_NUMBER.search(source_line):
            return ThreadActivity.GPU
        if _COPY.search(source_line):
            return ThreadActivity.OTHER
    if any(map(_LOADER_FILE.search, {frame.filename for frame in frames})):
        return ThreadActivity.INPUT
    if is_asleep and waiting.is_blocked(frames, source_line) is not False:
        return ThreadActivity.WAIT
    return ThreadActivity.OTHER
