"""A stand-in for a CUDA build of torch, since NCCL cannot run without a GPU.

It has only what the probe touches, and its recorder replays a dump of a hung NCCL job. The probe
and the agent are the real ones. STANDIN_BACKEND picks the generation: ``nccl`` is the older
backend with a recorder of its own, and ``nccl2`` the newer one behind the shared hook.
"""

import sys
from types import SimpleNamespace

from torch import recorder

version = sys.modules["torch.version"] = SimpleNamespace(
    __version__="2.16.0+standin" if recorder.HOOKED else "2.13.0+standin"
)
cuda = SimpleNamespace(is_initialized=lambda: False)
_C = SimpleNamespace(_distributed_c10d=recorder.bindings())
