"""Makes the tests' processes import torch sooner, which is most of what the live tests cost.

A third of that import is garbage collection that finds nothing. So a process collects less often
from then on. Processes without torch, such as the agent, are left as they are.
"""

import gc
import sys


class _WhenTorchIsImported:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch":
            gc.set_threshold(1_000_000)


sys.meta_path.insert(0, _WhenTorchIsImported)
