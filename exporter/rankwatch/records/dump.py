"""Reading a Flight Recorder dump, as JSON or as a pickle, from any torch."""

import codecs
import functools
import gc
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from rankwatch import ranks
from rankwatch.records import RecordError, pickles
from rankwatch.records.bounds import Amount, Int64, Name, count_members

MAX_NESTING = 100
MAX_MEMBERSHIPS = 20_000_000
# A pickle can refer to one value many times, and every later step pays for each time.
_MAX_VALUES_PER_BYTE, _MAX_CHARACTERS_PER_BYTE, _MAX_CHARACTERS = 16, 500, 1 << 30
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
_TOO_SHARED = "it repeats its own parts far more often than a dump does"
_SLICE = 2000
_CONTAINERS = {dict, list, tuple}

Sizes = tuple[Annotated[tuple[Int64, ...], msgspec.Meta(max_length=256)], ...]
_Dtype = Annotated[str, msgspec.Meta(max_length=64)]


class Status(msgspec.Struct, frozen=True):
    """A group's counters as torch numbers them, where -1 means never."""

    last_enqueued_collective: Int64 = -1
    last_completed_collective: Int64 = -1
    last_started_collective: Int64 = -1
    """It moves only with TORCH_NCCL_ENABLE_TIMING, and only on the older backend."""


class Entry(msgspec.Struct, gc=False):
    """What an older format lacks has a default."""

    record_id: Int64 = -1
    pg_id: Int64 = 0
    process_group: tuple[Name, ...] | Name = ()
    time_created_ns: Int64 = 0
    collective_seq_id: Int64 = 0
    p2p_seq_id: Int64 = 0
    op_id: Int64 = 0
    state: Name = "scheduled"
    retired: bool = False
    is_p2p: bool = False
    timeout_ms: Int64 | None = None
    profiling_name: Name = ""
    input_sizes: Sizes | None = ()
    output_sizes: Sizes | None = ()
    input_dtypes: tuple[_Dtype, ...] | None = ()
    output_dtypes: tuple[_Dtype, ...] | None = ()
    frames: Any = None
    thread_id: Name | int = ""
    thread_name: Name = ""
    seq_id: Int64 | None = None
    duration_ms: Amount | None = None
    time_discovered_started_ns: Int64 | None = None
    time_discovered_completed_ns: Int64 | None = None

    def __post_init__(self) -> None:
        if isinstance(self.process_group, str):
            self.process_group = (self.process_group,)
        if self.seq_id is not None and not self.collective_seq_id:  # before format 2.0
            self.collective_seq_id = self.seq_id

    @property
    def group(self) -> str:
        return self.process_group[0] if self.process_group else str(self.pg_id)

    def is_from_other_thread(self, training_thread: int | None) -> bool:
        """torch's own threads, such as autograd's, work for the training thread."""
        is_known = training_thread and self.thread_id and not self.thread_name.startswith("pt_")
        return bool(is_known) and str(self.thread_id) != str(training_thread)

    @property
    def desc(self) -> str:
        return self.process_group[1] if len(self.process_group) > 1 else ""


_ENTRIES: Any = tuple[Entry, ...] | None


class _Config(msgspec.Struct):
    desc: Name = ""
    ranks: str | tuple[int, ...] = ()


class _Body(msgspec.Struct):
    pg_status: dict[Int64, Status] | None = None
    pg_config: dict[Name, _Config | tuple[int, ...]] | None = None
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
    """What it holds beside its entries, which as dictionaries would be several times its size."""
    source: bytes = field(repr=False, default=b"")
    """What it was read from, for ``records.trace`` to pass on unharmed."""


def by_group(entries: Sequence[Entry]) -> dict[tuple[str, int], list[int]]:
    """Where each group's entries are, by its name and id."""
    lines = defaultdict(list)
    for index, entry in enumerate(entries):
        lines[entry.group, entry.pg_id].append(index)
    return lines


def numbered_alike(entries: Sequence[Entry], indices: list[int]) -> list[list[int]]:
    """The members of a coalesced batch follow each other, and share their sequence numbers."""
    batches: list[list[int]] = []
    collective = p2p = None
    for index in indices:
        entry = entries[index]
        if entry.collective_seq_id == collective and entry.p2p_seq_id == p2p:
            batches[-1].append(index)
        else:
            collective, p2p = entry.collective_seq_id, entry.p2p_seq_id
            batches.append([index])
    return batches


def read_dump(data: bytes, *, is_confined: bool = False) -> Dump:
    """A process that ``is_confined`` has limits on its time and memory, and leaves ``raw`` alone.

    It is spared the checks that stand in for those limits, which take as long as unpickling.
    """
    try:
        raw, may_share = decode(data, is_confined, with_typed_entries=True)
        if not isinstance(raw, dict) or not raw.keys() & {"entries", "pg_status", "pg_config"}:
            raise ValueError("it has neither entries nor process groups")
        _check_extent(_with_one_entry(raw) if is_confined else raw, len(data), may_share)
        _convert_in_place(raw.get("entries"))
        body = msgspec.convert(raw, _Body, strict=False, str_keys=True)
        config = _configs(body.pg_config or {})
        if body.entries and not body.entries[0].profiling_name:
            raise ValueError("its entries name no operation")
        if not is_confined:  # the agent exports them as floats
            _check_sizes(body.entries or ())
    except RecursionError:
        raise RecordError(f"not a Flight Recorder dump: {_TOO_DEEP}") from None
    except MemoryError:
        raise RecordError("it needs far more memory than a dump of its size does") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        why = "it is cut short" if _is_cut_short(error) else str(error)[:200]
        raise RecordError(f"not a Flight Recorder dump: {why}") from None
    raw.pop("entries", None)
    return Dump(body.pg_status or {}, body.entries or (), config, raw, data)


def decode(
    data: bytes, is_confined: bool = False, *, with_typed_entries: bool = False
) -> tuple[Any, bool]:
    """The value, unchecked, and whether its format lets it refer to one part several times."""
    data = without_byte_order_mark(data)
    first = data[:64].lstrip()[:1]
    raw: Any
    if first == b"{" and with_typed_entries:
        raw, may_share = _decode_object(data), False
    elif first in (b"{", b"["):
        raw, may_share = msgspec.json.decode(data), False
    else:
        raw, may_share = pickles.load_confined(data) if is_confined else pickles.load(data), True
    # The first format was the entries alone.
    return {"entries": raw} if isinstance(raw, list) and raw else raw, may_share


def _decode_object(text: bytes) -> dict[str, Any]:
    """Its entries are never made into dictionaries, which would double the memory needed."""
    parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    return {
        key: msgspec.json.decode(part, type=_ENTRIES if key == "entries" else Any, strict=False)
        for key, part in parts.items()
    }


def without_byte_order_mark(data: bytes) -> bytes:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # saved by PowerShell
        data = data.decode("utf-16").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _convert_in_place(entries: object) -> None:
    """So that a large ring is never held twice, as dictionaries and as entries."""
    if isinstance(entries, list) and len(entries) > _SLICE:
        for start in range(0, len(entries), _SLICE):
            part = slice(start, start + _SLICE)
            entries[part] = msgspec.convert(entries[part], list[Entry], strict=False, str_keys=True)


def _with_one_entry(raw: dict[str, Any]) -> dict[str, Any]:
    entries = raw.get("entries")
    return {**raw, "entries": entries[:1]} if isinstance(entries, list) else raw


def _check_extent(raw: object, size: int, may_share: bool) -> None:
    """Walk the value level by level, as it would be written out in full."""
    level: list[Any] = [raw]
    values = characters = 0
    max_characters = min(_MAX_CHARACTERS_PER_BYTE * size, _MAX_CHARACTERS)
    for _ in range(MAX_NESTING + 1):
        if may_share:
            characters += sum(map(operator.length_hint, level))
            level = [value for value in level if type(value) in _CONTAINERS]
            values += sum(map(len, level))
            if values > _MAX_VALUES_PER_BYTE * size or characters > max_characters:
                raise ValueError(_TOO_SHARED)
            keys = itertools.chain.from_iterable(value for value in level if type(value) is dict)
            characters += sum(map(operator.length_hint, keys))
        if not (level := gc.get_referents(*level)):
            return
    raise ValueError(_TOO_DEEP)


def _check_sizes(entries: Sequence[Entry]) -> None:
    for sizes in {e.input_sizes for e in entries} | {e.output_sizes for e in entries}:
        if any(abs(math.prod(size)) >= 2**63 for size in sizes or ()):
            raise ValueError("a tensor has more elements than torch can count")


def _is_cut_short(error: Exception) -> bool:
    return isinstance(error, EOFError) or "truncated" in str(error)


def _configs(listed: Mapping[str, _Config | tuple[int, ...]]) -> dict[str, Config]:
    configs, memberships = {}, 0
    for name, found in listed.items():
        desc, members = (found.desc, found.ranks) if isinstance(found, _Config) else ("", found)
        spans, count = _spans(members)
        configs[name] = Config(desc, spans)
        if (memberships := memberships + count) > MAX_MEMBERSHIPS:
            raise ValueError(f"its groups have more than {MAX_MEMBERSHIPS} members in all")
    return configs


@functools.lru_cache(maxsize=64)
def _spans(members: str | tuple[int, ...]) -> tuple[ranks.Spans, int]:
    if isinstance(members, str):
        members = msgspec.json.decode(f"[{members.strip('[] ')}]", type=tuple[int, ...])
    spans = ranks.to_spans(members)
    return spans, count_members(spans)
