"""The events of a worker's or launcher's journal.

Probe and agent may be different releases, so unknown events and fields are skipped, as are
events with impossible values. Times named ``at`` are readings of the host's monotonic clock.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, get_args, get_type_hints

import msgspec

from rankwatch.options import OPTIONS, OptionTable, PathT
from rankwatch.ranks import Spans, from_spans
from rankwatch.records import JSON_ERRORS
from rankwatch.records.bounds import Count, Instant, Int64, Rank, Size, count_members
from rankwatch.records.replies import ExceptionReport, Location

FORMAT = 1
"""Rises only with a change that an older agent would misread."""

_MAX_LINE_BYTES = 16 << 20
_Pid = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Port = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]
_Path = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
_Duration = Annotated[float, msgspec.Meta(ge=0)]
_Limit = Annotated[int, msgspec.Meta(ge=0)]


class _Event(msgspec.Struct, frozen=True, tag_field="event"):
    pass


class Owner(msgspec.Struct, frozen=True):
    """Whose job it is. The fields are in the order of ``catalogue.OWNER``."""

    user: str = ""
    account: str = ""
    job_name: str = ""
    partition: str = ""


class Hello(_Event, frozen=True, tag="hello"):
    pid: _Pid
    at: Instant
    host: str = ""
    launcher: str | None = None
    ancestors: tuple[str, ...] = ()
    attempt: Count = 0
    restarts_left: bool = False
    owner: Owner = Owner()
    slurm_task: Count | None = None
    """The process that Slurm started and signals: this one or an ancestor."""
    python: str | None = None
    rankwatch: str | None = None
    format: Count = FORMAT
    is_wrapper: bool = True
    """Of a launcher: whether it is ``rankwatch run``, which prints notices and awaits a scrape."""


def _job_option_fields() -> list[tuple[str, Any, None]]:
    """The options that belong to a job, each with the bounds of its type."""
    bounded: dict[object, Any] = {float: _Duration, int: _Limit, PathT: _Path}
    hints = get_type_hints(OptionTable)
    types = {name: get_args(hints[name])[0] for name, option in OPTIONS.items() if option.of_job}
    return [(name, bounded.get(kind, kind) | None, None) for name, kind in types.items()]


if TYPE_CHECKING:  # mypy gets the types from the table, and so also sees the agent's own options
    _JobOptions = OptionTable[str]
else:
    _JobOptions = msgspec.defstruct("_JobOptions", _job_option_fields(), frozen=True)


class Settings(_JobOptions, _Event, frozen=True, tag="settings"):
    """The options that a job gave. None leaves the choice to the agent."""

    def over(self, fallback: Settings) -> Settings:
        given = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        return msgspec.structs.replace(fallback, **given)


class Identity(_Event, frozen=True, tag="identity"):
    """``init_process_group`` was called at ``meeting_since``, and has returned once ``joined``."""

    run: str
    rank: Rank
    joined: bool
    local_rank: Count | None = None
    world_size: Size | None = None
    meeting_since: Instant | None = None
    store: tuple[str, _Port] | None = None
    thread: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """The thread that made the call, which counts as the training thread."""


class Torch(_Event, frozen=True, tag="torch"):
    version: str
    has_server: bool
    listener: tuple[Count, Count] | None = None
    """The descriptor on which torch's server listens, and the inode of that socket."""


class Gpu(_Event, frozen=True, tag="gpu"):
    uuid: str | None


class DumpFile(_Event, frozen=True, tag="dump_file"):
    path: _Path | None


class RecorderInfo(_Event, frozen=True, tag="recorder"):
    """Where a backend's operations are recorded. The kinds:

    ``hook``
        One recorder per backend, in newer torch. Counts from 0, and the C++ server lists only
        unfinished entries.
    ``gloo``
        Gloo's own, before that. Counts from 1; send and recv advance the count but leave no entry.
    ``device``
        The older NCCL backend's, or XCCL's. Counts from 1; reading entries calls the device.
    ``polled``
        TorchComms', which the agent finds by itself.
    ``none``
        This torch does not record the backend.
    """

    backend: str
    kind: str
    on: bool
    is_blocking: bool = False
    """Whether TORCH_NCCL_BLOCKING_WAIT has switched its status off."""
    size: Count = 2000
    """How many entries it keeps. A released probe does not say."""


class Backend(msgspec.Struct, frozen=True):
    name: str
    timeout: _Duration | None = None
    pg_id: Int64 | None = None


class Group(_Event, frozen=True, tag="group"):
    """A process group. Its name may be reused after re-initialisation, but its serial is not.

    No entry of this group is older than the wall-clock time ``since_ns``.
    """

    serial: Count
    name: str
    spans: Spans
    backends: tuple[Backend, ...]
    desc: str = ""
    is_default: bool = False
    since_ns: Count = 0
    made_in: Location | None = None

    def __post_init__(self) -> None:
        count_members(self.spans)

    @property
    def ranks(self) -> list[int]:
        return from_spans(self.spans)

    @property
    def size(self) -> int:
        return sum(len(range(*span)) for span in self.spans)

    @property
    def timeout(self) -> float | None:
        return min((b.timeout for b in self.backends if b.timeout), default=None)


class Destroyed(_Event, frozen=True, tag="destroyed"):
    serial: Count


class Continued(_Event, frozen=True, tag="continued"):
    """The journal was rotated. The next file starts by repeating the events that still apply."""


class Shutdown(
    ExceptionReport, _Event, frozen=True, tag="farewell", tag_field="event", kw_only=True
):
    """Python is shutting down, on the exception that nothing caught if there is one."""

    at: Instant
    status: Int64 | None = None
    """Replaces the exit status, which the agent may miss, or a launcher's kill may hide."""
    may_stay: bool = False
    """The process may live on until its end has been scraped, since the agent would die with it."""


class StopRequested(_Event, frozen=True, tag="stop_requested"):
    """The launcher was signalled to stop. The job may or may not do so."""

    at: Instant


class Signalled(_Event, frozen=True, tag="signalled"):
    """torchrun is leaving on a signal, and has stopped its workers."""

    at: Instant


class WorkersFailed(_Event, frozen=True, tag="gave_up"):
    """torchrun ended because workers failed, rather than on a signal. Statuses are by pid."""

    statuses: dict[int, Int64]

    @property
    def first(self) -> int | None:
        """torchrun lists those that it found dead before those that it then stopped."""
        return next(iter(self.statuses), None)


class Finished(_Event, frozen=True, tag="finished"):
    """The launcher's command ended. A negative status is a signal."""

    pid: _Pid
    status: Int64


Event = (
    Hello
    | Settings
    | Identity
    | Torch
    | Gpu
    | DumpFile
    | RecorderInfo
    | Group
    | Destroyed
    | Continued
    | Shutdown
    | StopRequested
    | Signalled
    | WorkersFailed
    | Finished
)
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def read_events(data: bytes) -> tuple[list[Event], bytes]:
    """The events on complete lines, and the start of a line that is still being written."""
    *lines, rest = data.split(b"\n")
    events = []
    for line in lines:
        try:
            events.append(_decoder.decode(line))
        except JSON_ERRORS:
            continue
    return events, rest if len(rest) <= _MAX_LINE_BYTES else b""
