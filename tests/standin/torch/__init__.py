"""A stand-in for a CUDA build of torch. See ``run.py``."""

import sys
from types import SimpleNamespace

from torch import _hub, cuda

float32, int32, float16 = "Float", "Int", "Half"
__version__ = f"{_hub.VERSION}.0+standin"
version = sys.modules["torch.version"] = SimpleNamespace(__version__=__version__)


class device:
    def __init__(self, kind, index=None):
        self.type, self.index = kind, index


class Tensor:
    def __init__(self, *shape, dtype=float32, device=None, backward=None):
        self.shape, self.dtype, self.backward = shape, dtype, backward
        if device is not None:
            cuda.make_context(device.index)

    def _same(self, *_, **__):
        return self

    detach = clone = mean = sum = square = __getitem__ = __mul__ = __add__ = _same

    @property
    def item(self):
        """It waits for the current stream, and gives 0."""
        return _hub.blocked("synchronize", all_streams=False, spins=True)

    nonzero = item  # it must know the size of its result


ones = zeros = empty = randn = Tensor


def manual_seed(seed):
    pass


def _assert_async(tensor):
    _hub.call("compute", fails=True)


def _read(entries=True, frames=True, only_active=False, backend="nccl2"):
    assert backend == "nccl2"
    return _hub.call("read", entries, frames, only_active, is_json=False, by="probe")


def _read_json(entries=True, only_active=False, backend="nccl2"):
    assert backend == "nccl2"
    return _hub.call("read", entries, False, only_active, is_json=True, by="probe")


_prefix = "_dump_fr_trace" if _hub.RELEASE >= (2, 15) else "_dump_nccl_trace"
_C = SimpleNamespace(
    _cuda_hasPrimaryContext=cuda.contexts.__contains__,
    _distributed_c10d=SimpleNamespace(
        _WorkerServer=_hub.worker_server, **{_prefix: _read, f"{_prefix}_json": _read_json}
    ),
)

from torch import compiler, distributed, nn, optim  # noqa: E402, F401
