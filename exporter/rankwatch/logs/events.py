"""What lines of a log report, and a store of bounded size for that."""

import re
import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from enum import IntEnum, auto
from typing import TypeVar

import msgspec

from rankwatch.diagnosis.known_failures import KnownFailure
from rankwatch.logs.lines import Place, Writer
from rankwatch.records.snapshot import Site

_E = TypeVar("_E", bound="Event")
_MAX_BYTES, _MAX_DOUBTFUL_BYTES = 48 << 20, 4 << 20
_BYTES_PER_EVENT = 600
_MAX_TRACEBACKS = 64


class Event(msgspec.Struct, frozen=True, gc=False):
    at: Place
    writer: Writer

    @property
    def key(self) -> Hashable:
        """Of the events of one type and writer that share this, only the last is kept."""
        return self.at.offset


def with_rank(event: _E, rank: int | None) -> _E:
    if rank == event.writer.rank:
        return event
    return msgspec.structs.replace(event, writer=msgspec.structs.replace(event.writer, rank=rank))


class Fatal(IntEnum):
    """Whether an error ended its process, going by its own lines."""

    MAYBE = auto()
    LIKELY = auto()
    SURELY = auto()


class Error(Event, frozen=True, gc=False):
    text: str
    fatal: Fatal
    is_effect: bool
    """Whether it is what a rank sees when another has failed or is late."""
    site: Site | None = None
    is_abort: bool = False
    """Whether it comes from C++, and ends the process with SIGABRT."""

    @property
    def key(self) -> Hashable:
        if self.writer.rank is None:
            return self.at.offset
        return hash(self.kind), self.fatal

    @property
    def kind(self) -> str:
        """The same for errors that differ only in their numbers."""
        return re.sub(r"\d+", "", self.text[:200])

    @property
    def is_timeout(self) -> bool:
        return self.is_effect and bool(re.search(r"(?i)time(d )?out|failed to pass", self.text))


class Sign(Event, frozen=True, gc=False):
    """A known failure that is not an exception."""

    failure: KnownFailure
    host: str | None

    @property
    def key(self) -> Hashable:
        return self.failure.name, self.host


class Tag(msgspec.Struct, frozen=True, gc=False):
    """How NCCL's watchdog names a group."""

    name: str
    desc: str
    is_shared: bool
    """Whether the name is the same on all members. Otherwise each process counts for itself."""


class Timeout(Event, frozen=True, gc=False):
    group_rank: int
    tag: Tag | None
    seq: int | None
    op: str
    elements: tuple[int, int] | None

    @property
    def key(self) -> Hashable:
        return self.group_rank, self.tag, self.seq


class Counts(Event, frozen=True, gc=False):
    group_rank: int
    tag: Tag
    failed_in: int | None
    """None in the answer to another rank's signal."""
    enqueued: int
    completed: int

    @property
    def key(self) -> Hashable:
        return self.group_rank, self.tag, self.failed_in


class Exit(Event, frozen=True, gc=False):
    """A launcher's report of how a worker ended. A negative status is a signal."""

    status: int
    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    host: str | None = None
    is_root_cause: bool = False
    launcher_pid: int | None = None


class TasksExit(Event, frozen=True, gc=False):
    """srun's or mpirun's report of how some of its tasks ended."""

    host: str
    tasks: tuple[int, ...]
    status: int


class Stopped(Event, frozen=True, gc=False):
    """torchrun has signalled a worker, which was therefore still running."""

    pid: int


class Restart(Event, frozen=True, gc=False):
    pass


class EventStore:
    """When it is full, the oldest events go. Doubtful errors cannot push out anything else."""

    def __init__(self) -> None:
        self.tracebacks: OrderedDict[str, str] = OrderedDict()
        """By the error's text, since all ranks often raise the same."""
        self._sure, self._doubtful = _Recent(_MAX_BYTES), _Recent(_MAX_DOUBTFUL_BYTES)

    def __iter__(self) -> Iterator[Event]:
        yield from self._sure.events.values()
        yield from self._doubtful.events.values()

    @property
    def has_overflowed(self) -> bool:
        return self._sure.has_overflowed

    def add(self, event: Event) -> None:
        is_doubtful = isinstance(event, Error) and event.fatal is not Fatal.SURELY
        (self._doubtful if is_doubtful else self._sure).add(event)

    def add_traceback(self, error: str, traceback: str) -> None:
        self.tracebacks[error] = traceback
        self.tracebacks.move_to_end(error)
        if len(self.tracebacks) > _MAX_TRACEBACKS:
            self.tracebacks.popitem(last=False)


class _Recent:
    def __init__(self, size: int) -> None:
        self.events: OrderedDict[Hashable, Event] = OrderedDict()
        self.has_overflowed = False
        self._free = size

    def add(self, event: Event) -> None:
        key = type(event), event.writer, event.key
        if older := self.events.pop(key, None):
            self._free += _size(older)
        self.events[key] = event
        self._free -= _size(event)
        while self._free < 0:
            self._free += _size(self.events.popitem(last=False)[1])
            self.has_overflowed = True


def _size(event: Event) -> int:
    size = _BYTES_PER_EVENT + sys.getsizeof(event.at.text)
    if isinstance(event, TasksExit):
        return size + 40 * len(event.tasks)
    if isinstance(event, Error):  # a verdict holds several copies of a culprit's error
        return size + sys.getsizeof(event.text) * (1 if event.is_effect else 5)
    return size
