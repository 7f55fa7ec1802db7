"""The host has eight GPUs. As in CUDA, each thread has a current one."""

import contextlib
import threading
from types import SimpleNamespace

from torch import _hub

_CYCLES_PER_SECOND = 1.5e9
contexts, _of_thread = set(), threading.local()


def is_available():
    return True


def is_initialized():
    return bool(contexts)


def is_current_stream_capturing():
    return CUDAGraph.is_capturing


def device_count():
    return 8


def current_device():
    return getattr(_of_thread, "index", 0)


def set_device(device):
    _of_thread.index = getattr(device, "index", device)
    make_context(None)


def make_context(index):
    contexts.add(current_device() if index is None else index)


def get_device_properties(index):
    return SimpleNamespace(name="stand-in", uuid=f"0000000{index}")


def synchronize():
    _hub.blocked("synchronize", all_streams=True, spins=True)()


def _sleep(cycles):
    _hub.call("compute", cycles / _CYCLES_PER_SECOND)


Stream, stream = object, contextlib.nullcontext


class CUDAGraph:
    is_capturing = False

    def capture_begin(self):
        _hub.call("begin_capture")
        CUDAGraph.is_capturing = True

    def capture_end(self):
        CUDAGraph.is_capturing = False
        self.number = _hub.call("end_capture")

    def replay(self):
        _hub.blocked("replay", self.number, spins=True)()


@contextlib.contextmanager
def graph(captured):
    synchronize()
    captured.capture_begin()
    yield
    captured.capture_end()
