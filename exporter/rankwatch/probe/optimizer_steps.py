"""Counting steps through torch's global optimizer hooks. These run on the training thread.

Import this only once the script has loaded torch.distributed.
"""

import _thread
import contextlib
import os
import sys
import time

import torch

from rankwatch.probe import imports

_OPTIMIZER, _COMPILER = "torch.optim.optimizer", "torch.compiler"
_MAX_OPTIMIZERS = 1 << 14

steps = 0
stepped_at = 0.0
thread: int | None = None
is_hidden = False
"""Set once a step is compiled or captured in a CUDA graph, since it then runs without the hooks."""
_stepped: set[int] = set()
_has_begun = False


def watch() -> None:
    os.register_at_fork(after_in_child=_forget)
    imports.after(_OPTIMIZER, lambda: imports.after(_COMPILER, _register))


def _forget() -> None:
    global steps, thread
    steps, thread = 0, None
    _stepped.clear()


def _register() -> None:
    module = sys.modules[_OPTIMIZER]
    with contextlib.suppress(AttributeError):  # this torch lacks the hooks, or what they call
        _ = sys.modules[_COMPILER].is_dynamo_compiling, torch.cuda.is_current_stream_capturing
        module.register_optimizer_step_pre_hook(_before)
        module.register_optimizer_step_post_hook(_after)


def _before(optimizer: object, args: object, kwargs: object) -> None:
    global _has_begun
    if not torch.compiler.is_dynamo_compiling():
        _has_begun = True


def _after(optimizer: object, args: object, kwargs: object) -> None:
    """A new step begins when an optimizer comes round again, so several in turn count once."""
    global steps, stepped_at, thread, _has_begun
    if torch.compiler.is_dynamo_compiling():
        _hide()
        return
    if not _has_begun:
        return  # this optimizer wraps one that has just been counted
    _has_begun = False
    if not _stepped or id(optimizer) in _stepped or len(_stepped) > _MAX_OPTIMIZERS:
        _stepped.clear()
        steps, stepped_at, thread = steps + 1, time.monotonic(), _thread.get_ident()
        with contextlib.suppress(RuntimeError):  # the script's next call reports a CUDA error
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                _hide()
    _stepped.add(id(optimizer))


def _hide() -> None:
    global is_hidden
    is_hidden = True


# Dynamo now calls it while tracing, and keeps no trace of it. torch.compiler.assume_constant_result
# does the same, but imports Dynamo.
_hide._dynamo_marked_constant = True  # type: ignore[attr-defined]
