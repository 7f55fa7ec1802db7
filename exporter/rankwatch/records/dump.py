"""Reading a Flight Recorder dump, as JSON or as a pickle, from any torch."""

from __future__ import annotations

import codecs
import functools
import io
import marshal
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from rankwatch import ranks
from rankwatch.records import RecordError

MOST_NESTING = 100
_MARSHAL_DEPTH = 2000
_TOO_DEEP = f"it is nested more than {MOST_NESTING} levels deep"

Sizes = tuple[tuple[int, ...], ...]


class Status(msgspec.Struct, frozen=True):
    """A group's counters as torch numbers them, where -1 means never."""

    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class Entry(msgspec.Struct, gc=False):
    """What an older format lacks has a default."""

    record_id: int = -1
    pg_id: int = 0
    process_group: tuple[str, ...] | str = ()
    time_created_ns: int = 0
    collective_seq_id: int = 0
    p2p_seq_id: int = 0
    op_id: int = 0
    state: str = "scheduled"
    retired: bool = False
    is_p2p: bool = False
    timeout_ms: int | None = None
    profiling_name: str = ""
    input_sizes: Sizes | None = ()
    output_sizes: Sizes | None = ()
    input_dtypes: tuple[str, ...] | None = ()
    output_dtypes: tuple[str, ...] | None = ()
    frames: Any = None
    seq_id: int | None = None
    duration_ms: float | None = None
    time_discovered_completed_ns: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.process_group, str):
            self.process_group = (self.process_group,)
        if self.seq_id is not None and not self.collective_seq_id:  # before format 2.0
            self.collective_seq_id = self.seq_id

    @property
    def group(self) -> str:
        return self.process_group[0] if self.process_group else str(self.pg_id)

    @property
    def desc(self) -> str:
        return self.process_group[1] if len(self.process_group) > 1 else ""

    @property
    def is_finished(self) -> bool:
        """Older Gloo only ever sets ``retired``; the older NCCL backend sets ``state`` first."""
        return self.retired or self.state == "completed"


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str | tuple[int, ...] = ()


class _Body(msgspec.Struct):
    pg_status: dict[int, Status] | None = None
    pg_config: dict[str, _Config | tuple[int, ...]] | None = None
    entries: tuple[Entry, ...] | None = None  # JSON leaves the key out when there are none


@dataclass(frozen=True)
class Config:
    """A group as the dump lists it. Older Gloo lists no members."""

    desc: str
    spans: ranks.Spans


@dataclass(frozen=True)
class Dump:
    """``status`` is keyed by ``pg_id``, and only entries link that number to a group's name."""

    status: Mapping[int, Status]
    entries: tuple[Entry, ...]
    config: Mapping[str, Config] = field(default_factory=dict)
    raw: Mapping[str, Any] = field(repr=False, default_factory=dict)
    """Everything that torch wrote, for ``records.trace`` to pass on unharmed."""

    def operations(self) -> list[Entry]:
        """One entry per operation, oldest first.

        The members of a coalesced batch share their sequence numbers and may never be retired.
        The entry that closes the batch comes last, and speaks for all of them.
        """
        last = {(e.pg_id, e.collective_seq_id, e.p2p_seq_id): e for e in self.entries}
        return list(last.values())


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and dumps hold only data")


def read_dump(data: bytes) -> Dump:
    try:
        raw = _decode(data)
        if isinstance(raw, list) and raw:  # the first format was the entries alone
            raw = {"entries": raw}
        if not isinstance(raw, dict) or not raw.keys() & {"entries", "pg_status", "pg_config"}:
            raise ValueError("it has neither entries nor process groups")
        body = msgspec.convert(raw, _Body, strict=False, str_keys=True)
        config = {name: _config(found) for name, found in (body.pg_config or {}).items()}
        if body.entries and not body.entries[0].profiling_name:
            raise ValueError("its entries name no operation")
    except RecursionError:
        raise RecordError(f"not a Flight Recorder dump: {_TOO_DEEP}") from None
    except MemoryError:
        raise RecordError("it needs far more memory than a dump of its size does") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        why = "it is cut short" if _is_cut_short(error) else str(error)[:200]
        raise RecordError(f"not a Flight Recorder dump: {why}") from None
    return Dump(body.pg_status or {}, body.entries or (), config, raw)


def read_looks(data: bytes) -> list[set[int]]:
    """For each line of status, the ``pg_id`` of the groups that have something in flight."""
    busy = {}
    for line in filter(None, set(lines := data.split(b"\n"))):
        try:
            status = _status_decoder.decode(line).pg_status or {}
        except msgspec.MsgspecError as error:
            raise RecordError(f"not a recorder's status: {error}") from None
        busy[line] = {
            i for i, s in status.items() if s.last_enqueued_collective > s.last_completed_collective
        }
    return [busy[line] for line in lines if line]


_status_decoder = msgspec.json.Decoder(_Body, strict=False)


def _decode(data: bytes) -> Any:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # saved by PowerShell
        data = data.decode("utf-16").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    if data[:64].lstrip().startswith((b"{", b"[")):
        raw = msgspec.json.decode(data)
    else:
        raw = _PlainUnpickler(io.BytesIO(data)).load()
    # marshal walks the whole value at C speed, and gives up at a fixed depth.
    padded = raw
    for _ in range(_MARSHAL_DEPTH - MOST_NESTING - 1):
        padded = (padded,)
    try:
        marshal.dumps(padded)
    except ValueError:
        raise ValueError(_TOO_DEEP) from None
    return raw


def _is_cut_short(error: Exception) -> bool:
    return isinstance(error, EOFError) or "truncated" in str(error)


def _config(found: _Config | tuple[int, ...]) -> Config:
    if isinstance(found, _Config):
        return Config(found.desc, _spans(found.ranks))
    return Config("", _spans(found))


@functools.lru_cache(maxsize=64)
def _spans(members: str | tuple[int, ...]) -> ranks.Spans:
    if isinstance(members, str):
        members = msgspec.json.decode(f"[{members.strip('[] ')}]", type=tuple[int, ...])
    if not all(0 <= rank < ranks.MOST for rank in members):
        raise ValueError(f"a group has a rank outside 0 to {ranks.MOST}")
    return ranks.to_spans(members)
