"""Calls to the job's hub, which the first rank to need it starts."""

import contextlib
import ctypes
import functools
import itertools
import os
import select
import socket
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path

VERSION = os.environ.get("STANDIN_TORCH", "2.13")
RELEASE = tuple(map(int, VERSION.split(".")))
_ADDRESS = f"\0rankwatch-standin-{os.environ['MASTER_PORT']}"
_PR_SET_NAME = 15
_of_thread = threading.local()


def blocked(name, *args, spins=False, **keywords):
    """Ask now. What this returns waits for the result as C++ would, without a Python frame."""
    connection, poller = _connection(), select.poll()
    connection.send((name, args, keywords))
    poller.register(connection, select.POLLIN)
    timeout = 0 if spins and os.environ.get("STANDIN_SPIN") else None
    ready = filter(None, map(poller.poll, itertools.repeat(timeout)))
    return functools.partial(next, map(lambda _: _result(connection), ready))  # noqa: C417


def call(name, *args, **keywords):
    return blocked(name, *args, **keywords)()


def caller():
    """What the recorder notes of the calling thread."""
    frames = [
        {"name": frame.f_code.co_name, "filename": frame.f_code.co_filename, "line": line}
        for frame, line in traceback.walk_stack(sys._getframe(1))
    ]
    return {"frames": frames, "thread_id": str(threading.get_ident()), "thread_name": "python"}


def worker_server(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    _connection().send(("serve", (), {}))
    reduction.send_handle(_connection(), listener.fileno(), 0)
    return listener


def _result(connection):
    value, error = connection.recv()
    if error:
        raise RuntimeError(error)
    return value


def _connection():
    if not hasattr(_of_thread, "connection"):
        _start_hub()
        client = socket.socket(socket.AF_UNIX)
        while client.connect_ex(_ADDRESS):  # the rank that starts the hub may not be listening yet
            time.sleep(0.01)
        _of_thread.connection = Connection(client.detach())
        hello = os.getpid(), int(os.environ["RANK"]), RELEASE, dict(os.environ)
        _of_thread.connection.send(hello)
    return _of_thread.connection


def _start_hub():
    with socket.socket(socket.AF_UNIX) as listener, contextlib.suppress(OSError):
        listener.bind(_ADDRESS)
        listener.listen(256)
        root, fd = Path(__file__).parents[3], listener.fileno()
        command = [sys.executable, "-E", "-m", "tests.standin.hub", str(fd)]
        subprocess.run(command, cwd=root, pass_fds=[fd], start_new_session=True, check=True)


def _be_the_watchdog():
    """The hub aborts the rank through this thread."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"pt_nccl_watchdg")
    threading.Event().wait()


threading.Thread(target=_be_the_watchdog, daemon=True).start()
