"""One rank of an NCCL job, replayed from its dump. SIGUSR1 makes its backend report an error."""

import signal

from torch import recorder
from torch.distributed import distributed_c10d

signal.signal(
    signal.SIGUSR1,
    lambda *_: recorder.HEALTH.update(healthy=False, unhealthy_backends=[recorder.BACKEND]),
)
distributed_c10d.init_process_group()
while True:
    signal.pause()
