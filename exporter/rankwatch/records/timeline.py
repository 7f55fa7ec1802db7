"""Timelines in the Trace Event format, which Perfetto opens. Each rank is one process."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from rankwatch.records import RecordError, tracks
from rankwatch.records.dump import Dump

Event = dict[str, Any]

EMPTY_PROFILE = (
    "the profile is empty, since no torch operation began while it ran; "
    "the stacks show where a rank that hangs or waits is"
)

# A rank's devices and helper rows follow it, as processes of their own. Perfetto also takes a
# row whose number is its process's for a main thread, and moves that process to the top.
_PIDS_PER_RANK = 100
_MIN_PENDING_NS = 10**6


class Span(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One recorded operation. ``end_ns`` is None where the backend records no completion time."""

    group: str
    name: str
    start_ns: int
    end_ns: int | None
    is_pending: bool
    details: dict[str, str | int]


def spans(dump: Dump) -> list[Span]:
    found = []
    entries = ((entry, op.is_finished) for op in tracks.operations(dump) for entry in op.entries)
    for entry, is_finished in entries:
        call = tracks.call_of(entry)
        details: dict[str, str | int] = {
            "seq": entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id,
            "shapes": f"{','.join(call.dtypes[:1])}{[list(size) for size in call.inputs[:3]]}",
        }
        if call.site:
            details["site"] = str(call.site)
        group = f"{entry.desc} (group {entry.group})" if entry.desc else f"group {entry.group}"
        name = entry.profiling_name.rpartition(":")[2]
        end = entry.time_discovered_completed_ns or None
        found.append(Span(group, name, entry.time_created_ns, end, not is_finished, details))
    return found


def of_collectives(ranks: Mapping[int, Sequence[Span]], *, is_live: bool) -> bytes:
    """What is pending is drawn up to now, or in dump files up to the last thing that happened."""
    every = [span for own in ranks.values() for span in own]
    origin = min((span.start_ns for span in every), default=0)
    last = max((span.end_ns or span.start_ns for span in every), default=0)
    until = max(time.time_ns() if is_live else last + (last - origin) // 20, last)
    events: list[Event] = []
    for rank, own in sorted(ranks.items()):
        pid = (rank + 1) * _PIDS_PER_RANK
        events += _process(pid, f"rank {rank}")
        rows: dict[tuple[str, int], int] = {}
        busy_until: dict[str, list[int]] = defaultdict(list)
        for span in sorted(own, key=lambda span: span.start_ns):
            end = max(span.end_ns or 0, span.start_ns)
            if span.is_pending:
                end = max(until, span.start_ns + _MIN_PENDING_NS)
            # The spans of one row have to nest, so those that overlap get another.
            lanes = busy_until[span.group]
            lane = next((i for i, at in enumerate(lanes) if at <= span.start_ns), len(lanes))
            lanes[lane : lane + 1] = [end]
            if (span.group, lane) not in rows:
                rows[span.group, lane] = len(rows) + 1
                row = {"pid": pid, "tid": len(rows), "args": {"name": span.group}}
                events.append({"ph": "M", "name": "thread_name", **row})
            has_length = span.is_pending or span.end_ns is not None
            kind = {"ph": "X", "dur": (end - span.start_ns) / 1e3} if has_length else {"ph": "i"}
            events.append(
                {
                    **kind,
                    "name": span.name + " (pending)" * span.is_pending,
                    "cat": "collective",
                    "pid": pid,
                    "tid": rows[span.group, lane],
                    "ts": (span.start_ns - origin) / 1e3,
                    "args": span.details,
                }
            )
    return _document(events, origin)


class _Profile(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    base_time_nanoseconds: int = 0


def of_profiles(profiles: Mapping[int, bytes], errors: Mapping[int, str]) -> tuple[bytes, set[int]]:
    """Each is as torch's profiler saved it. ``errors`` says why other ranks have none.

    Also returns the ranks whose profile holds no operation.
    """
    try:
        read = {rank: msgspec.json.decode(data, type=_Profile) for rank, data in profiles.items()}
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise RecordError(f"torch wrote a profile that cannot be read: {error}") from None
    origin = min(profile.base_time_nanoseconds for profile in read.values())
    events = [event for rank, one in sorted(read.items()) for event in _moved(rank, one, origin)]
    empty = {n for n, one in read.items() if not any(map(_is_operation, one.trace_events))}
    lacking = {**errors, **dict.fromkeys(empty if len(empty) == len(read) else (), EMPTY_PROFILE)}
    other = {f"rank {n}": why for n, why in lacking.items()}
    return _document(events, origin, otherData=other), empty


def _is_operation(event: Event) -> bool:
    return event.get("ph") == "X" and event.get("cat") not in ("Trace", "overhead")


def _moved(rank: int, profile: _Profile, origin: int) -> Iterator[Event]:
    """Renumber a rank's pids and flow ids, which would collide with those of other ranks."""
    events, shift = profile.trace_events, (profile.base_time_nanoseconds - origin) / 1e3
    labels = {e["pid"]: e["args"]["labels"] for e in events if e.get("name") == "process_labels"}
    used = dict.fromkeys(e["pid"] for e in events if e["ph"] != "M" and type(e.get("pid")) is int)
    pids = {old: (rank + 1) * _PIDS_PER_RANK + index for index, old in enumerate(used)}
    for old, pid in pids.items():
        yield from _process(pid, f"rank {rank} {labels.get(old, '')}".rstrip())
    for event in events:
        if event.get("pid") in pids and not event.get("name", "").startswith("process_"):
            event |= {"pid": pids[event["pid"]], "ts": event.get("ts", 0) + shift}
            if isinstance(event.get("id"), int):
                event["id"] += (rank + 1) << 32
            yield event


def _process(pid: int, name: str) -> list[Event]:
    about = {"process_name": {"name": name}, "process_sort_index": {"sort_index": pid}}
    return [{"ph": "M", "name": key, "pid": pid, "tid": 0, "args": about[key]} for key in about]


def _document(events: list[Event], origin_ns: int, **more: object) -> bytes:
    header = {"displayTimeUnit": "ms", "baseTimeNanoseconds": origin_ns}
    return msgspec.json.encode({**header, **more, "traceEvents": events})
