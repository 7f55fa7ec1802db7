"""Starting programs on loopback, waiting for them, and ending them again."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from rankwatch.proc import descendants

_T = TypeVar("_T")

_PORTS = range(10_000, 29_000)
_MAX_CLAIMS = 64
_claims: list[contextlib.ExitStack] = []

# Requests to loopback must bypass any proxy that the environment names.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class DemoError(Exception):
    pass


def free_port(preferred: int = 0) -> int:
    """A port that stays free until a slow program has started and bound it.

    It is below the range from which the kernel picks, so that no connection takes it. An abstract
    socket named after it keeps other callers off it, in this process and in others.
    """
    for port in filter(None, [preferred, *random.sample(_PORTS, 1000)]):
        with contextlib.ExitStack() as unless_free, contextlib.suppress(OSError):
            claim = unless_free.enter_context(socket.socket(socket.AF_UNIX))
            claim.bind(f"\0rankwatch-port-{port}")
            with socket.socket() as sock:
                sock.bind(("127.0.0.1", port))
            _claims.append(unless_free.pop_all())
            if len(_claims) > _MAX_CLAIMS:
                _claims.pop(0).close()
            return port
    raise DemoError("found no free port on 127.0.0.1")


def fetch(url: str) -> str | None:
    """The body of a successful reply."""
    try:
        with _direct.open(url, timeout=15) as reply:
            return str(reply.read().decode())
    except OSError:
        return None


class Program:
    """Its output goes to a log, which an error quotes."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        self.log = log

    def wait_for(self, what: str, check: Callable[[], _T | None], timeout: float) -> _T:
        """Poll until ``check`` returns something. It is an error if the program ends first."""
        deadline = time.monotonic() + timeout
        while True:
            status = self.process.poll()
            if found := check():
                return found
            if status is not None or time.monotonic() > deadline:
                why = f"not within {timeout:g} s" if status is None else f"exit status {status}"
                tail = self.log.read_text(errors="replace")[-1500:]
                raise DemoError(f"waited for {what}: {why}. The end of {self.log.name}: {tail}")
            time.sleep(0.1)


@contextlib.contextmanager
def running(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[Program]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
        )
    try:
        yield Program(process, log)
    finally:
        kill_tree(process)


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill each process: torchrun's workers have own sessions, and stopped ones ignore SIGTERM."""
    if process.poll() is None:
        process.send_signal(signal.SIGSTOP)
        for pid in [*descendants(process.pid), process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    process.wait()
