"""Speaking to a probe's socket without an agent."""

import contextlib
import socket

from rankwatch.records import replies
from tests.harness.waiting import TIMEOUT


@contextlib.contextmanager
def connected(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT)
        connection.connect(path)
        with connection.makefile("rb") as stream:
            yield connection, stream


def next_reply(stream):
    header = replies.read_probe_header(stream.readline())
    return header.error, {name: stream.read(size) for name, size in header.parts.items()}
