"""Noticing the end of a Ray Train worker, whose process tells nothing of it.

Ray catches what the training function raises, and kills even a worker that has finished, with
status 1 and no exit handlers. Two of its functions are patched, because its public callbacks run
in the controller's process and only the script can register them.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable

from rankwatch.probe.patching import call_before

# Modules, and a function of each: called for a worker's exception, and before every kill.
_END_HOOKS = {
    "ray.train.v2._internal.execution.worker_group.thread_runner": (
        "construct_user_exception_with_traceback"
    ),
    "ray.train.torch.config": "_shutdown_torch",
}


def on_end(callback: Callable[[], None]) -> None:
    """Call once the process has a group: by then a Ray Train worker has loaded these."""
    for module, name in _END_HOOKS.items():
        if getattr(sys.modules.get(module), name, None):
            call_before(sys.modules[module], name, lambda *_, **__: callback())


def status(error: BaseException | None) -> int:
    """A worker that is shut down in the middle of training has been told to stop."""
    is_training = any(thread.name.startswith("TrainingThread") for thread in threading.enumerate())
    return 1 if error is not None else (128 + signal.SIGTERM) * is_training
