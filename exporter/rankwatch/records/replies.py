"""The smaller replies of torch's worker server, the probe and py-spy."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from rankwatch.ranks import Spans
from rankwatch.records import JSON_ERRORS, RecordError
from rankwatch.records.bounds import Amount, Count, Instant, Int64, count_members

_T = TypeVar("_T")
MAX_REPLY_BYTES = 256 << 20
Location = tuple[str, str, Int64 | None]
"""A function, its file and a line."""


class WaitCounter(msgspec.Struct, frozen=True):
    """``total_time_us`` leaves out a wait that is still running."""

    active_count: Int64
    total_calls: Int64
    total_time_us: Int64
    max_time_us: Int64


class BackendHealth(msgspec.Struct, frozen=True):
    healthy: bool
    unhealthy_backends: tuple[str, ...] = ()


class ProbeHeader(msgspec.Struct, frozen=True):
    parts: dict[str, Count]
    error: str | None = None
    unchanged_for: Instant = 0.0
    steps: Count | None = None
    stepped_at: Instant = 0.0
    gloo_counts: dict[str, Int64] = {}
    status_sizes: dict[str, Count] = {}
    sources: tuple[str, ...] = ()
    sequence_numbers: dict[str, Count] = {}
    """Of the groups on a GPU, by name. Empty if there are too many to read."""
    skipped: tuple[str, ...] = ()
    """The backends whose status it left unread, because those numbers were moving."""
    replays: Count = 0
    """Of CUDA graphs."""
    calls_nccl_directly: bool = False

    def __post_init__(self) -> None:
        if sum(self.parts.values()) > MAX_REPLY_BYTES:
            raise ValueError(f"it announces more than {MAX_REPLY_BYTES >> 20} MB")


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
    line: Int64 | None = None

    @property
    def function(self) -> str:
        """Without its class, which newer Python and py-spy put into ``name``."""
        return self.name.rpartition(".")[2]

    @property
    def location(self) -> Location:
        return self.name, self.filename, self.line


class Thread(msgspec.Struct, frozen=True):
    """Frames are innermost first. Only py-spy knows ``owns_gil``."""

    thread_id: int
    frames: tuple[Frame, ...]
    thread_name: str | None = None
    owns_gil: bool | None = None
    pid: Int64 | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.thread_id < 2**64:
            raise ValueError("a thread's id is out of range")


class ExceptionReport(msgspec.Struct, frozen=True):
    """``error`` is the exception's class. Secrets are hidden in all of its texts."""

    error: str | None = None
    lost_peer: bool = False
    traceback: str | None = None
    frames: tuple[Location, ...] = ()
    """Where it was raised, innermost first."""
    message: str = ""

    @property
    def first_line(self) -> str | None:
        return f"{self.error}: {self.message}" if self.error and self.message else self.error


class Introspection(msgspec.Struct, frozen=True):
    """What the probe can tell of a thread that stands still."""

    gloo_counts: dict[str, Int64] = {}
    new_group: str | None = None
    """The name of the group that it is making."""
    members: Spans = ()
    """Of that group."""
    awaited: Spans = ()
    """The ranks that its call needs, where its arguments tell."""
    timeout: Amount | None = None
    """Of that call."""
    raised: ExceptionReport | None = None
    handled_in: Location | None = None
    """The line at which it is dealing with that exception. None if nothing caught it."""
    tasks: tuple[tuple[Location, ...], ...] = ()
    """The suspended tasks of its event loop, oldest first."""

    def __post_init__(self) -> None:
        count_members(self.awaited)
        count_members(self.members)


class Stacks(msgspec.Struct, frozen=True):
    """The main thread comes first."""

    source: str
    threads: tuple[Thread, ...]
    note: str | None = None
    """If these are not the stacks that were asked for, the reason and the fix."""


def _reader(shape: type[_T], what: str) -> Callable[[bytes], _T]:
    def read(data: bytes) -> _T:
        try:
            return msgspec.json.decode(data, type=shape)
        except JSON_ERRORS as error:
            raise RecordError(f"not {what}: {str(error)[:200]}") from None

    return read


read_handlers = _reader(frozenset[str], "a list of handlers")
read_wait_counters = _reader(dict[str, WaitCounter], "wait counters")
read_backend_health = _reader(BackendHealth, "a health check")
read_probe_header = _reader(ProbeHeader, "a probe reply")
read_introspection = _reader(Introspection, "a description of a thread")
read_threads = _reader(tuple[Thread, ...], "a list of stacks")


def read_phases(data: bytes) -> DeclaredPhases:
    return _reader(DeclaredPhases, "a list of phases")(data.partition(b"\n")[0])
