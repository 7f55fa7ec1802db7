"""Makes the tests' processes import torch sooner, which is most of what the live tests cost.

A third of that import is garbage collection that finds nothing. So a process collects less often
from then on. Processes without torch, such as the agent, are left as they are.

Another quarter registers kernels for meta tensors. torchrun, which makes no tensor, does without
those. Its workers get the whole of torch.
"""

import atexit
import gc
import sys
import types

_IS_TORCHRUN = sys.orig_argv[1:3] == ["-m", "torch.distributed.run"]
_META_KERNELS = "torch._meta_registrations"


class _WhenTorchIsImported:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch":
            gc.set_threshold(1_000_000)
            if _IS_TORCHRUN:
                atexit.register(gc.freeze)  # or its exit would go through all of torch's objects
        elif name == "torch._C" and _IS_TORCHRUN and _is_known_release():
            sys.modules[_META_KERNELS] = types.ModuleType(_META_KERNELS)


def _is_known_release():
    """Another may rely on what the module of meta kernels imports."""
    return sys.modules["torch"].__version__.startswith("2.13.")


sys.meta_path.insert(0, _WhenTorchIsImported)
