"""Points an agent at the stand-ins in STANDIN_HOST, which ``tests/harness/hosts.py`` writes."""

import os
import runpy
import sys
from pathlib import Path

_ROOT = Path(os.environ["STANDIN_HOST"])

# This file hides the one that the tests' processes otherwise get.
runpy.run_path(str(Path(__file__).parents[2] / "harness/quick_import/sitecustomize.py"))

if sys.orig_argv[-1].endswith("nvml_child.py"):
    import pynvml
    from libnvidia_ml import Library

    pynvml.nvmlLib = Library(_ROOT)
elif {"rankwatch.agent", "agent", "doctor"} & set(sys.orig_argv):
    from rankwatch.agent.sources.host import reading

    reading.ROOT = _ROOT
