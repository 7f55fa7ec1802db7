"""One rank at one moment: all that a diagnosis needs, from a dump file or from a live worker.

Snapshots travel between agents and are stored in incidents, so a field is only ever added.
"""

import functools
import sys
import types
from collections.abc import Callable
from enum import Enum
from typing import TypeVar

import msgspec

from rankwatch.catalogue import Reason, State
from rankwatch.ranks import Spans
from rankwatch.records.dump import Sizes

_T = TypeVar("_T")
_MAX_SHARED_BYTES = 8192


class Site(msgspec.Struct, frozen=True, gc=False):
    """The innermost frame of user code. ``inside`` is the library function that it called."""

    function: str
    file: str
    line: int | None = None
    inside: str | None = None

    @property
    def short(self) -> str:
        name = self.file.rpartition("/")[2]
        return name if self.line is None else f"{name}:{self.line}"

    def __str__(self) -> str:
        return f"{self.function} ({self.short})"


class Call(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What was asked for. ``op`` is torch's name without its backend."""

    op: str
    inputs: Sizes = ()
    outputs: Sizes = ()
    dtypes: tuple[str, ...] = ()
    site: Site | None = None
    on_other_thread: bool = False
    """Whether a thread other than the training thread made the call."""
    output_dtypes: tuple[str, ...] = ()
    """Only where they differ from ``dtypes``."""
    batch: "Batch | None" = None


class Batch(msgspec.Struct, frozen=True, gc=False):
    """The collectives that one coalesced call holds. An uneven all-gather has one for each rank."""

    size: int
    checksum: int
    """Of what all ranks must agree on."""
    members: tuple[Call, ...] = ()
    """Only of a small batch."""


class Pending(msgspec.Struct, frozen=True, gc=False):
    """An unfinished operation. ``seq`` counts the group's collectives, or its sends and receives.

    It is ``overtaken`` when the rank has finished later work, which shows that it did not block.
    """

    seq: int
    call: Call
    order: int
    is_p2p: bool = False
    ends: tuple[int, int] | None = None
    """For a send or receive, this rank and its peer, as the group numbers them."""
    overtaken: bool = False
    started: bool = False
    """Whether the GPU has reached it. It means nothing unless the track ``is_timed``."""
    is_inferred: bool = False
    """Whether only a sequence number shows it."""


class Track(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One group as one rank has seen it."""

    desc: str = ""
    backend: str = ""
    spans: Spans = ()
    """The members, where they are known."""
    entered: int | None = None
    """The number of the last collective that it entered, where entries show that."""
    counted: int | None = None
    """torch's count of enqueued operations, which includes sends and receives."""
    backlog: int = 0
    """How many of those torch counts as unfinished, where that count can be trusted."""
    has_p2p: bool = False
    earlier: int | None = None
    """``entered`` of a destroyed group that had the same name."""
    pending: tuple[Pending, ...] = ()
    finished: tuple[int, ...] = ()
    finished_calls: tuple[int, ...] = ()
    """For each number in ``finished``, an index into ``calls``."""
    calls: tuple[Call, ...] = ()
    made_in: Site | None = None
    """Where the group was made. It is given only until something has finished in it."""
    is_timed: bool = False
    """Whether its GPU reports when it starts an operation."""
    issued: int | None = None
    """How many collectives it has called, where that can be more than it has enqueued."""

    def shortened(self, history: int) -> "Track":
        """With only that many of its finished operations."""
        recent = self.finished_calls[-history:]
        index = {old: new for new, old in enumerate(dict.fromkeys(recent))}
        return msgspec.structs.replace(
            self,
            finished=self.finished[-history:],
            finished_calls=tuple(index[old] for old in recent),
            calls=tuple(self.calls[old] for old in index),
        )


class LastCall(msgspec.Struct, frozen=True, gc=False):
    group: str
    seq: int
    call: Call


class End(msgspec.Struct, frozen=True):
    how: str
    at: float = 0.0
    """When it ended, by its host's wall clock."""
    reason: Reason | None = None
    """None unless it is a failure."""
    stopped: bool = False
    cancelled: bool = False
    """Stopped on a signal to a launcher, rather than by the launcher after a failure."""
    is_abort: bool = False
    is_first: bool = False
    """Whether the failure began with this rank, as far as its own host can tell."""
    has_trace: bool = False
    doing: str | None = None
    """What its last status showed."""
    error: str | None = None
    """The type and the first line of the exception that nothing caught."""
    has_finished: bool = False
    """Whether its script ran to its end, or exited with status 0."""
    is_gloo_abort: bool = False
    """Whether it has only Gloo groups, and was aborted by a thread other than the main one."""

    @property
    def has_left(self) -> bool:
        """Whether it exited or was cancelled, and neither failed nor was stopped for a failure."""
        return self.reason is None and (self.cancelled or not self.stopped)


class Cue(str, Enum):
    """Something other than a rank that a thread can be seen to wait for."""

    LOADER = "loader"
    LOCK = "lock"
    DEBUGGER = "debugger"
    EVENT_LOOP = "event-loop"
    GPU = "gpu"


class Unseen(str, Enum):
    """Why a rank can wait for others on its GPU while its recorder shows nothing in flight."""

    BLOCKING_WAIT = "blocking wait"
    GRAPHS = "CUDA graphs"
    DIRECT_CALLS = "direct NCCL calls"


class Raised(msgspec.Struct, frozen=True):
    error: str
    site: Site | None = None
    is_final: bool = True
    """False in an ``except`` block that may or may not raise it again."""


class Stall(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a live rank's training thread does, going by its stack. Times are in seconds."""

    seconds: float
    """Since the rank last made progress."""
    threshold: float
    pause_limit: float
    is_working: bool | None = None
    """None if that was not measured."""
    pause: str | None = None
    """The pause that it is in, even if that has lasted too long to be excused."""
    waits_for: str | None = None
    """One of ``Cue``, or a value that a later release has added."""
    loader_site: Site | None = None
    """The line of the DataLoader worker that it waits for."""
    held_in: str | None = None
    """The call in which it waits for other ranks, if no recorder shows that wait."""
    awaited: Spans = ()
    """The ranks that this call needs, where they are known."""
    timeout: float | None = None
    """torch's timeout for this call, where it is known."""
    new_group: str | None = None
    """The name of the group that this call makes."""
    raised: Raised | None = None
    """An exception of its own that is on its way to end the script."""
    members: Spans = ()
    """Of the new group. An older agent gives them in ``awaited``."""
    sets_up: str | None = None
    """The group whose communicator NCCL is making or connecting in this call."""
    without_work: float | None = None
    """For how long it was measured not to work, if it has worked since its last progress."""
    uses_cpu: bool = False
    """Whether its main thread lately did, even if its stack stood still."""


class Connections(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Of a waiting rank's TCP connections to other hosts."""

    addresses: tuple[str, ...] = ()
    """Its own."""
    silent: tuple[str, ...] = ()
    """The addresses that have stopped acknowledging what it sends."""


class Symptoms(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a live rank's own agent has judged, towards a page."""

    is_stuck: bool = False
    """Whether it has waited for the threshold in a recorded operation."""
    is_near_timeout: bool = False
    unhealthy: Reason | None = None
    """Only a reason that pages."""
    is_paused: bool = False
    """Whether it is in a pause, or has only just left one."""
    is_settling: bool = False
    """Whether it failed so recently that the judgement of its end may still change."""
    age: int = 0
    """Seconds since its process began."""


class Snapshot(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """``state`` is None for a dump file, of which only the tracks are known."""

    rank: int
    tracks: dict[str, Track] = {}
    last_call: LastCall | None = None
    host: str | None = None
    world_size: int | None = None
    state: State | None = None
    blind: bool = False
    """The rank is there, but what it has in flight cannot be read."""
    joined: bool = True
    in_rendezvous: bool = False
    site: Site | None = None
    blocked: bool | None = None
    """Whether its main thread waits for torch.distributed, where its stack tells."""
    phase: str | None = None
    """The pause that it is in."""
    overdue: str | None = None
    """The declared phase whose deadline has passed."""
    waited: float = 0.0
    """Its wait or its idleness, as a share of the threshold."""
    waited_seconds: float | None = None
    """Its longest wait, by its own host's clock."""
    time_left: float | None = None
    """Until torch times out the first of its recorded waits."""
    end: End | None = None
    has_incident: bool = False
    """Whether an incident has already been saved for its current problem."""
    stall: Stall | None = None
    unseen: str | None = None
    """One of ``Unseen``, or a value that a later release has added."""
    signs: tuple[str, ...] = ()
    """What its host or its log reports of it, in words that the table of known failures reads."""
    connections: Connections | None = None
    symptoms: Symptoms | None = None
    incident: str | None = None
    """That incident's ``HOST:FOLDER``. One rank on each host gives it."""
    quiet: float | None = None
    """Seconds since it made progress. None while that is not known, and from an older agent."""

    @property
    def uses_device(self) -> bool:
        return any(track.backend.startswith(("nccl", "xccl")) for track in self.tracks.values())

    @property
    def held_in(self) -> str | None:
        return self.stall.held_in if self.stall else None

    @property
    def sets_up(self) -> str | None:
        return self.stall.sets_up if self.stall else None

    @property
    def error(self) -> str | None:
        if self.stall and self.stall.raised:
            return self.stall.raised.error
        return self.end.error if self.end else None

    @property
    def has_failed(self) -> bool:
        return self.end is not None and self.end.reason is not None


_NIL = msgspec.Raw(msgspec.msgpack.encode(None))


class _Received(Snapshot, frozen=True, omit_defaults=True, gc=False):
    tracks: dict[str, msgspec.Raw] = {}  # type: ignore[assignment]
    last_call: msgspec.Raw = _NIL  # type: ignore[assignment]


def _sharing(shape: type[_T] | types.UnionType) -> Callable[[msgspec.Raw], _T]:
    read: Callable[[bytes | msgspec.Raw], _T] = msgspec.msgpack.Decoder(shape).decode
    remembered = functools.lru_cache(maxsize=256)(read)
    return lambda raw: remembered(bytes(raw)) if len(raw) <= _MAX_SHARED_BYTES else read(raw)


_read_received = msgspec.msgpack.Decoder(_Received).decode
_read_track = _sharing(Track)
_read_last_call: Callable[[msgspec.Raw], LastCall | None] = _sharing(LastCall | None)


def read_snapshot(data: msgspec.Raw) -> Snapshot:
    """Decode another agent's snapshot. Equal tracks, which most ranks have, share one object."""
    rank, tracks, last_call, *rest = msgspec.structs.astuple(_read_received(data))
    shared = dict(zip(map(sys.intern, tracks), map(_read_track, tracks.values()), strict=True))
    return Snapshot(rank, shared, _read_last_call(last_call), *rest)
