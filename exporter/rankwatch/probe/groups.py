"""This rank's process groups, and the recorders that they write to."""

import contextlib
import itertools
import re
import sys
import time
import traceback
import weakref
from collections.abc import Container
from dataclasses import asdict
from typing import Any

from rankwatch import runtime
from rankwatch.probe import torch_api
from rankwatch.probe.journal import Journal
from rankwatch.probe.status_gate import StatusGate
from rankwatch.probe.supervisor import Warn
from rankwatch.ranks import to_spans

_NOT_THE_CALLER = re.compile(r"/torch/|/rankwatch/probe/|/contextlib\.py$")
_ON_GPU = ("nccl", "xccl")
# Each sequence number releases the GIL, and may take 5 ms to get it back.
_MAX_NUMBERS = 32


class GroupWatch:
    """Holds groups only weakly, so that torch destroys them exactly when it would without us."""

    def __init__(self, journal: Journal, warn: Warn) -> None:
        self._journal = journal
        self._warn = warn
        self._serials = itertools.count()
        self._known: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._kinds: dict[str, str] = {}
        self._scanned_ns = 0
        self._recording: dict[str, str] = {}
        self._on_gpu: dict[int, str] = {}
        self._gpu_backends: set[str] = set()
        self._without_status: set[str] = set()
        self.gate = StatusGate()

    def gated(self) -> set[str]:
        """Read the sequence numbers. Returns the backends whose status is best left alone now."""
        if not self._on_gpu and not self.gate.numbers:
            return set(self._without_status)
        numbers = {}
        with contextlib.suppress(AttributeError, RuntimeError):  # this backend has no such number
            counted = self._on_gpu.items() if len(self._on_gpu) <= _MAX_NUMBERS else ()
            alive = ((name, self._known[key][0]()) for key, name in counted)
            numbers = {name: torch_api.sequence_number(g) for name, g in alive if g is not None}
        self.gate.observe(numbers, time.monotonic())
        is_open = self.gate.is_open(time.monotonic())
        return set(self._without_status) if is_open else set(self._gpu_backends)

    def read_status(self, without: Container[str] = ()) -> dict[str, bytes]:
        found = {
            name: torch_api.dump_status(name, kind)
            for name, kind in self._recording.items()
            if name not in without
        }
        if on_gpu := found.keys() & self._gpu_backends:
            self.gate.note_read(b"".join(found[name] for name in on_gpu))
        return found

    def gloo_counts(self) -> dict[str, int]:
        return torch_api.gloo_counts() if self._recording.get("gloo") == "gloo" else {}

    def save_traces(self) -> None:
        """For a failing worker. The older NCCL backend is skipped, since its device may be hung."""
        with contextlib.suppress(Exception):  # torch may be in any state by now
            for backend, kind in self._recording.items():
                if kind != "device":
                    path = self._journal.directory / f"{runtime.LAST_TRACE}{backend}"
                    path.write_bytes(self.read_entries(backend, frames=True))

    def read_entries(self, backend: str, *, frames: bool) -> bytes:
        return torch_api.dump_entries(backend, self._recording[backend], frames=frames)

    def poll(self) -> None:
        """Notice the changes that have no hook: a destroyed group, or one from ``split_group``."""
        now_ns = time.time_ns()
        if set(map(id, torch_api.live_groups())) != self._known.keys():
            self.scan()
        else:
            self._scanned_ns = now_ns

    def scan(self, *, world_is_new: bool = False, is_by_caller: bool = False) -> None:
        """``is_by_caller`` says that this thread has just made the newest group."""
        now_ns = time.time_ns()
        live = {id(group): (group, name) for group, name in torch_api.live_groups().copy().items()}
        for key, (reference, serial) in list(self._known.items()):
            if key not in live or reference() is not live[key][0]:
                del self._known[key]
                self._on_gpu.pop(key, None)
                self._journal.write("destroyed", serial=serial)
        for key, (group, name) in live.items():
            if key not in self._known and (ranks := torch_api.members(group)) is not None:
                since_ns = now_ns if world_is_new else self._scanned_ns
                self._announce(group, name, ranks, since_ns, _caller() if is_by_caller else None)
        self._scanned_ns = now_ns

    def _announce(
        self, group: Any, name: str, ranks: list[int], since_ns: int, made_in: object
    ) -> None:
        backends = torch_api.backends(group)
        for backend in backends:
            if backend.name not in self._kinds:
                self._announce_recorder(backend.name)
        serial = next(self._serials)
        self._known[id(group)] = (weakref.ref(group), serial)
        if any(backend.name.startswith(_ON_GPU) for backend in backends):
            self._on_gpu[id(group)] = name
        self._journal.write(
            "group",
            serial=serial,
            name=name,
            desc=str(getattr(group, "group_desc", "")),
            is_default=group is torch_api.default_group(),
            spans=to_spans(ranks),
            backends=[asdict(backend) for backend in backends],
            since_ns=since_ns,
            made_in=made_in,
        )

    def _announce_recorder(self, backend: str) -> None:
        kind = self._kinds[backend] = torch_api.recorder_kind(backend)
        size, is_blocking = torch_api.buffer_size(), torch_api.is_blocking_wait(backend)
        self._journal.write(
            "recorder", backend=backend, kind=kind, on=size > 0, is_blocking=is_blocking, size=size
        )
        if is_blocking:
            self._without_status.add(backend)
        if kind == "none":
            return
        if size:
            self._recording[backend] = kind
            if backend.startswith(_ON_GPU):
                self._gpu_backends.add(backend)
        else:
            self._warn(
                "recorder",
                "torch's Flight Recorder is off, so a stuck collective cannot be seen; "
                + torch_api.recorder_fix(),
            )


def _caller() -> tuple[str, str, int] | None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not _NOT_THE_CALLER.search(frame.f_code.co_filename):
            return frame.f_code.co_name, frame.f_code.co_filename, line
    return None
