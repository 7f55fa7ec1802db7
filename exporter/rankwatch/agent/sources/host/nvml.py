"""Xids and ECC errors through NVML. A child process makes the calls, and is never waited for."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from rankwatch.agent.transport.channels import Unavailable
from rankwatch.records.incident import Gpu, HostEvent

NOT_INSTALLED = "nvidia-ml-py is not installed"
NO_ANSWER = "it has not answered yet"
_RESTART_AFTER = 60.0
_PIPE_SIZE = 1 << 16


class _News(msgspec.Struct):
    event: HostEvent | None = None
    gpus: tuple[Gpu, ...] | None = None
    problem: str | None = None


class Nvml:
    def __init__(self) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.problem: str | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._restart_at = 0.0
        self._partial = b""

    def read(self) -> list[HostEvent]:
        """What is new. The first read starts the child, and NVML knows of nothing earlier."""
        child = self._child
        # One that found no driver ends with status 0, and is not started again.
        if child is None or (child.returncode and time.monotonic() > self._restart_at):
            child = self._start()
        assert child.stdout
        has_ended = child.poll() is not None
        events: list[HostEvent] = []
        *lines, self._partial = (self._partial + (child.stdout.read(_PIPE_SIZE) or b"")).split(
            b"\n"
        )
        for line in lines:
            with contextlib.suppress(msgspec.MsgspecError):  # the library may print there too
                news = msgspec.json.decode(line, type=_News)
                self.gpus, self.problem = news.gpus or self.gpus, news.problem
                events += filter(None, [news.event])
        if has_ended and self.problem in (None, NO_ANSWER):
            self.problem = f"its process ended with status {child.returncode}"
        return events

    def close(self) -> None:
        """A GPU cannot be reset while NVML has it open, so this is called once no job needs it."""
        child, self._child = self._child, None
        if child and child.stdin and child.stdout:
            child.kill()
            child.stdin.close()
            child.stdout.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self.close()
        if importlib.util.find_spec("pynvml") is None:
            raise Unavailable(NOT_INSTALLED)
        command = [sys.executable, str(Path(__file__).with_name("nvml_child.py"))]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        child = self._child = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=nowhere)
        assert child.stdout
        os.set_blocking(child.stdout.fileno(), False)
        self._restart_at = time.monotonic() + _RESTART_AFTER
        self._partial, self.problem = b"", NO_ANSWER
        return child
