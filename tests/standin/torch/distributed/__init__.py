import threading

from torch.distributed.distributed_c10d import *  # noqa: F403


class TCPStore:
    def __init__(self, host, port):
        pass

    def wait(self, keys, timeout):
        """Nobody ever sets a key."""
        threading.Event().wait(timeout.total_seconds())
