"""A model of a job on NCCL. It has no threads and no clock of its own, and it moves no data.

Each call of a rank's CPU is a generator, which yields for as long as the real call would block.
Names such as ``ProcessGroupNCCL::collective`` say which function a behaviour follows, in
``torch/csrc/distributed/c10d``.
"""
