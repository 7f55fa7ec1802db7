"""``run.py SCRIPT [ARGUMENTS]`` runs one rank of a script on a stand-in for torch with NCCL.

The stand-in is the folder ``torch`` beside this file. Its tensors have shapes and no values, and
every backend is NCCL. Whatever torch does outside Python is done by the model, in the job's hub.
STANDIN_TORCH is the version that it stands for, and STANDIN_SPIN=1 makes it spin while it waits
for the GPU, as CUDA does. That is off by default, to leave the cores to the other tests.
"""

import runpy
import sys

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
