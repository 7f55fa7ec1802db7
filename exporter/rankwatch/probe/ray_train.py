"""Noticing how a Ray Train worker ends, which its exit status does not show.

Ray catches what the training function raises, and kills even a worker that has finished, with
status 1 and no exit handlers. Two of its functions are patched, because its public callbacks run
in the controller's process and only the script can register them.
"""

import signal
import sys
import threading
from collections.abc import Callable

from rankwatch.probe.patching import call_before

# Ray calls the first function for a worker's exception, and the second before every kill.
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
    """The exit status to report. A shutdown in the middle of training counts as a SIGTERM."""
    is_training = any(thread.name.startswith("TrainingThread") for thread in threading.enumerate())
    return 1 if error is not None else (128 + signal.SIGTERM) * is_training
