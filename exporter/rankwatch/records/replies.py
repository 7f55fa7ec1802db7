"""The smaller replies of torch's worker server, the probe and py-spy."""

from __future__ import annotations

from typing import TypeVar

import msgspec

from rankwatch.records import RecordError

_T = TypeVar("_T")


class WaitCounter(msgspec.Struct, frozen=True):
    """``total_time_us`` leaves out a wait that is still running."""

    active_count: int
    total_calls: int
    total_time_us: int
    max_time_us: int


class BackendHealth(msgspec.Struct, frozen=True):
    healthy: bool
    unhealthy_backends: tuple[str, ...] = ()


class ProbeHeader(msgspec.Struct, frozen=True):
    parts: dict[str, int]
    error: str | None = None
    unchanged_for: float = 0.0
    steps: int | None = None
    stepped_at: float = 0.0
    held_up: float = 0.0
    gloo_counts: dict[str, int] = {}
    sources: tuple[str, ...] = ()


class DeclaredPhase(msgspec.Struct, frozen=True):
    """``deadline`` is a reading of the host's monotonic clock."""

    name: str
    deadline: float | None = None


class DeclaredPhases(msgspec.Struct, frozen=True):
    active: tuple[DeclaredPhase, ...] = ()
    ended: int = 0


class Frame(msgspec.Struct, frozen=True):
    name: str
    filename: str
    line: int | None = None


class Thread(msgspec.Struct, frozen=True):
    """Frames are innermost first. Only py-spy knows ``owns_gil``."""

    thread_id: int
    frames: tuple[Frame, ...]
    thread_name: str | None = None
    owns_gil: bool | None = None
    pid: int | None = None


class Stacks(msgspec.Struct, frozen=True):
    """The main thread comes first."""

    source: str
    threads: tuple[Thread, ...]
    note: str | None = None
    """Why they are not what was asked for, and the fix."""


def read_handlers(data: bytes) -> frozenset[str]:
    return _read(data, frozenset[str], "a list of handlers")


def read_wait_counters(data: bytes) -> dict[str, WaitCounter]:
    return _read(data, dict[str, WaitCounter], "wait counters")


def read_backend_health(data: bytes) -> BackendHealth:
    return _read(data, BackendHealth, "a health check")


def read_probe_header(data: bytes) -> ProbeHeader:
    return _read(data, ProbeHeader, "a probe reply")


def read_phases(data: bytes) -> DeclaredPhases:
    return _read(data.partition(b"\n")[0], DeclaredPhases, "a list of phases")


def read_threads(data: bytes) -> tuple[Thread, ...]:
    return _read(data, tuple[Thread, ...], "a list of stacks")


def _read(data: bytes, shape: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise RecordError(f"not {what}: {error}") from None
