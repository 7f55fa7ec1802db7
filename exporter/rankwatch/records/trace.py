"""A worker's whole trace, written back out in torch's two shapes."""

from __future__ import annotations

import pickle
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from rankwatch.records import JSON_ERRORS, RecordError
from rankwatch.records.dump import decode
from rankwatch.records.journal import Group

END_OF_TAR = bytes(1024)
_OPTIONAL_TIMES = ("time_discovered_started_ns", "time_discovered_completed_ns")
_MALFORMED = LookupError, TypeError, ValueError, AttributeError, OverflowError, *JSON_ERRORS
# Each recorder numbers its groups from 0, so those of a second one are moved out of the way.
_PG_ID_STRIDE = 1_000_000


class JobTraces(msgspec.Struct, frozen=True):
    """What ``/trace`` replies for a whole job: each rank's JSON, or why it has none."""

    ranks: dict[int, msgspec.Raw]
    errors: dict[int, str] = {}


@dataclass(frozen=True)
class Part:
    """One recorder's share. It is not ``complete`` when it lists only unfinished entries.

    It is kept compressed, at a hundredth of its parsed size, as a host holds all parts at once.
    """

    backend: str
    compressed: bytes
    frames: bool
    complete: bool = True

    @classmethod
    def of(cls, backend: str, dump: bytes, *, frames: bool, complete: bool = True) -> Part:
        return cls(backend, zlib.compress(dump, 1), frames, complete)

    def raw(self) -> dict[str, Any]:
        found: dict[str, Any] = decode(zlib.decompress(self.compressed))[0]
        return found


@dataclass(frozen=True)
class Trace:
    run: str
    rank: int
    parts: tuple[Part, ...]
    groups: Mapping[str, Group]
    missing: Mapping[str, str]
    """Why each backend that has no part has none."""

    def pack(self) -> bytes:
        """The form that goes to another agent, and that ``to_json`` and ``to_pickle`` take."""
        try:
            return zlib.compress(msgspec.msgpack.encode(self._merge()), 1)
        except _MALFORMED as error:  # a part may never have been read as a dump
            raise RecordError(f"its trace is not as torch writes it ({error!r:.200})") from None

    def _merge(self) -> tuple[dict[str, Any], list[msgspec.Raw]]:
        """The dump, whose entries give their frames as an index, and the distinct stacks."""
        # Gloo goes last, so that the accelerator's recorder keeps torch's own numbers and names.
        parts = sorted(
            self.parts, key=lambda part: (part.backend in ("gloo", "torchcomms"), part.backend)
        )
        config: dict[str, Any] = {}
        status: dict[str, Any] = {}
        head: dict[str, Any] = {}
        entries: list[tuple[Any, msgspec.Raw]] = []
        stacks: dict[bytes, int] = {}
        for index, part in enumerate(parts):
            raw, shift = part.raw(), index * _PG_ID_STRIDE
            head = head or {**raw, "entries": None}
            names = self._renamed(part, parts[:index])
            for name, described in self._membership(part, raw).items():
                config[names.get(name, name)] = {**described, "name": names.get(name, name)}
            for pg_id, counters in (raw.get("pg_status") or {}).items():
                status[str(int(pg_id) + shift)] = {k: int(v) for k, v in counters.items()}
            for entry in _using_up(list(raw.pop("entries", None) or ())):
                name, desc = entry["process_group"]
                moved = {
                    **entry,
                    **{key: entry.get(key) or None for key in _OPTIONAL_TIMES},
                    "pg_id": entry["pg_id"] + shift,
                    "process_group": (names.get(name, name), desc),
                }
                if "frames" in entry:
                    stack = msgspec.msgpack.encode(entry["frames"])
                    moved["frames"] = stacks.setdefault(stack, len(stacks))
                encoded = msgspec.Raw(msgspec.msgpack.encode(moved))
                entries.append((entry.get("time_created_ns"), encoded))
        if len(parts) > 1:
            entries.sort(key=lambda pair: pair[0])
        about = {
            "run": self.run,
            "rank": self.rank,
            "backends": [part.backend for part in parts],
            "frames": all(part.frames for part in parts),
            "complete": all(part.complete for part in parts) and not self.missing,
            "missing": dict(self.missing),
        }
        listed = [encoded for _, encoded in entries]
        merged = {"pg_config": config, "pg_status": status, "entries": listed, "rankwatch": about}
        return head | merged, [msgspec.Raw(stack) for stack in stacks]

    def _membership(self, part: Part, raw: Mapping[str, Any]) -> dict[str, dict[str, str]]:
        """torch's own list, plus what it leaves out: older Gloo lists one group, named ""."""
        config = {k: v for k, v in raw.get("pg_config", {}).items() if k}
        for name, group in self.groups.items():
            if any(backend.name == part.backend for backend in group.backends):
                config[name] = {"name": name, "desc": group.desc, "ranks": str(group.ranks)}
        return config

    def _renamed(self, part: Part, earlier: list[Part]) -> dict[str, str]:
        """A group with two backends has two sequences, which must not be matched as one."""
        taken = {other.backend for other in earlier}
        return {
            name: f"{name}:{part.backend}"
            for name, group in self.groups.items()
            if any(backend.name in taken for backend in group.backends)
        }


def _using_up(items: list[Any]) -> Iterator[Any]:
    """Each item is freed once it has been used, so the list and its copy are never both held."""
    items.reverse()
    while items:
        yield items.pop()


def _unpack(packed: bytes) -> Any:
    """Most entries repeat a stack. They share it, so that a pickle has it once."""
    dump, stacks = msgspec.msgpack.decode(zlib.decompress(packed))
    for entry in dump["entries"]:
        if "frames" in entry:
            entry["frames"] = stacks[entry["frames"]]
    return dump


def to_json(packed: bytes) -> bytes:
    """torch's JSON writes counters as strings, and times that it does not know as 0."""
    dump = _unpack(packed)
    for counters in dump["pg_status"].values():
        counters.update({key: str(value) for key, value in counters.items()})
    for entry in dump["entries"]:
        entry.update({key: entry[key] or 0 for key in _OPTIONAL_TIMES})
    return msgspec.json.encode(dump)


def to_pickle(packed: bytes) -> bytes:
    dump = _unpack(packed)
    for entry in dump["entries"]:
        entry["process_group"] = tuple(entry["process_group"])
    return pickle.dumps(dump, protocol=4)


def to_tar_member(rank: int, packed: bytes) -> bytes:
    """torchfrtrace expects a folder with files named ``rank_<n>``, and nothing else."""
    import tarfile  # most agents never make an archive

    data, member = to_pickle(packed), tarfile.TarInfo(f"rank_{rank}")
    member.size, member.mtime, member.mode = len(data), int(time.time()), 0o600
    return member.tobuf() + data + bytes(-len(data) % tarfile.BLOCKSIZE)
