"""Reading a Flight Recorder dump, as JSON or as a pickle, from any torch."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from rankwatch.records import RecordError


class Status(msgspec.Struct, frozen=True):
    """A group's counters as torch numbers them, where -1 means never."""

    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class Entry(msgspec.Struct, frozen=True):
    record_id: int
    pg_id: int
    process_group: tuple[str, str]
    time_created_ns: int
    collective_seq_id: int = 0
    p2p_seq_id: int = 0
    op_id: int = 0
    state: str = "scheduled"
    retired: bool = False
    is_p2p: bool = False
    timeout_ms: int | None = None

    @property
    def group(self) -> str:
        return self.process_group[0]

    @property
    def is_finished(self) -> bool:
        """Older Gloo only ever sets ``retired``; the older NCCL backend sets ``state`` first."""
        return self.retired or self.state == "completed"


class _Body(msgspec.Struct):
    pg_status: dict[int, Status]
    entries: tuple[Entry, ...] = ()  # JSON leaves the key out when there are none


@dataclass(frozen=True)
class Dump:
    """``status`` is keyed by ``pg_id``, and only entries link that number to a group's name."""

    status: Mapping[int, Status]
    entries: tuple[Entry, ...]
    size: int
    raw: Mapping[str, Any] = field(repr=False)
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
        if data.startswith(b"\x80"):
            raw = _PlainUnpickler(io.BytesIO(data)).load()
        else:
            raw = msgspec.json.decode(data)
        body = msgspec.convert(raw, _Body, strict=False, str_keys=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise RecordError(f"not a Flight Recorder dump: {error}") from None
    return Dump(body.pg_status, body.entries, len(data), raw)
