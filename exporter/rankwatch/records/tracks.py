"""Reducing a dump to what a diagnosis needs."""

import functools
import itertools
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from rankwatch.records.bounds import MAX_NAME_LENGTH
from rankwatch.records.dump import Config, Dump, Entry, Status, by_group, numbered_alike
from rankwatch.records.frames import caller_in_torch, user_site
from rankwatch.records.snapshot import Batch, Call, LastCall, Pending, Site, Track

_P2P_NAME = re.compile(r"(send|recv)\w*(?: +(\d{1,9}) *(?:->|<-) *(\d{1,9})?.*)?", re.DOTALL)
_UNLISTED = Config("", ())
_MAX_STACKS = 16
_MAX_MEMBERS_KEPT = 8
_SAME_ON_ALL_RANKS = re.compile(r"_?(broadcast|reduce|all_?reduce)(_oop)?")


class Operation(NamedTuple):
    """A coalesced batch is one operation with several entries."""

    entries: list[Entry]
    is_finished: bool


@dataclass(frozen=True)
class Recording:
    tracks: dict[str, Track]
    last_call: LastCall | None = None
    newest_ns: int = 0
    is_cut: bool = False

    def with_sites_of(self, older: "Recording") -> "Recording":
        """A read without frames does not show again where the pending operations were called."""
        tracks = dict(self.tracks)
        for name, track in older.tracks.items():
            calls = {(p.order, p.seq): p.call for p in track.pending if p.call.site}
            if calls and name in tracks:
                pending = tuple(
                    msgspec.structs.replace(p, call=calls.get((p.order, p.seq), p.call))
                    for p in tracks[name].pending
                )
                tracks[name] = msgspec.structs.replace(tracks[name], pending=pending)
        return Recording(tracks, self.last_call, self.newest_ns, self.is_cut)


class Script(NamedTuple):
    """What a live worker adds to its entries: the user's packages, and its training thread."""

    user_code: tuple[str, ...] = ()
    thread: int | None = None


UNKNOWN_SCRIPT = Script()


def reduce(
    dump: Dump,
    since_ns: Mapping[str, int] | None = None,
    raised_in: Site | None = None,
    script: Script = UNKNOWN_SCRIPT,
) -> Recording:
    """Entries older than their group's ``since_ns`` belong to a destroyed group of that name.

    ``raised_in`` is where the rank met a communication error. Older Gloo records the operation
    that failed as if it had finished.
    """
    entries: Sequence[Entry] = dump.entries
    if since_ns:
        entries = [e for e in entries if e.time_created_ns >= since_ns.get(e.group, 0)]
    entries = _without_reused_events(dump, entries)
    finished = _finished(dump, entries)
    if raised_in and entries and all(finished) and entries[-1].state != "completed":
        called_in = _site(entries[-1], script)
        finished[-1] = called_in is None or called_in.short != raised_in.short
    lines = by_group(entries)
    reader = _Reader(entries, finished, script)
    tracks: dict[str, Track] = {}
    for (name, pg_id), indices in lines.items():  # a later id takes over a reused name
        earlier = tracks[name].entered if name in tracks else None
        config = dump.config.get(name, _UNLISTED)
        if _is_torchcomms(entries[indices[-1]], dump):
            tracks[name] = _unnumbered([entries[index] for index in indices], config)
        else:
            tracks[name] = reader.track(indices, config, dump.status.get(pg_id), earlier)
    status = _pair_by_order(dump, dict(lines.keys()))
    for name, config in dump.config.items():
        if name and name not in tracks:
            counted = status[name].last_enqueued_collective if name in status else None
            tracks[name] = Track(
                config.desc, spans=config.spans, counted=counted, backlog=_backlog(status.get(name))
            )
    # If the status shows pending work and the complete ring does not, that entry was overwritten.
    is_complete = "" in dump.config or any(finished)
    unlisted = dump.status.keys() - {entry.pg_id for entry in dump.entries}
    is_cut = is_complete and all(finished) and any(_backlog(dump.status[i]) for i in unlisted)
    if not entries:
        return Recording(tracks, is_cut=is_cut)
    last = entries[-1]
    seq = last.p2p_seq_id if last.is_p2p else last.collective_seq_id
    seq = 0 if _is_torchcomms(last, dump) else seq
    last_call = LastCall(last.group, seq, call_of(last, script))
    return Recording(tracks, last_call, last.time_created_ns, is_cut)


def operations(dump: Dump) -> Iterator[Operation]:
    """Group by group, oldest first. "Finished" means the same here as in ``reduce``."""
    entries = dump.entries
    reader = _Reader(entries, _finished(dump, entries), UNKNOWN_SCRIPT)
    for indices in by_group(entries).values():
        if _is_torchcomms(entries[indices[0]], dump):
            yield from (Operation([entries[index]], entries[index].retired) for index in indices)
        else:
            for members, is_finished in reader.batches(indices):
                yield Operation([entries[index] for index in members], is_finished)


def op_of(entry: Entry) -> str:
    return _name(entry.profiling_name)[1]


def _shared_part(member: Entry) -> tuple[object, ...]:
    """What all ranks must agree on in one collective of a batch."""
    if not _SAME_ON_ALL_RANKS.fullmatch(op := op_of(member)):
        return (op,)
    return op, [math.prod(size[:64]) for size in member.input_sizes or ()], member.input_dtypes


def _is_member(entry: Entry) -> bool:
    """Whether the older NCCL backend may have recorded it as a part of a batch."""
    return _is_older_nccl(entry) and (entry.p2p_seq_id > 0 or op_of(entry).endswith("_oop"))


def _backlog(status: Status | None) -> int:
    ahead = status.last_enqueued_collective - status.last_completed_collective if status else 0
    return max(ahead, 0)


def _is_torchcomms(entry: Entry, dump: Dump) -> bool:
    """It has no status, and describes each group by its backend's name."""
    return entry.pg_id not in dump.status and entry.desc == _name(entry.profiling_name)[0] != ""


def _unnumbered(entries: Sequence[Entry], config: Config) -> Track:
    """TorchComms numbers operations per process, not per group, so ranks cannot be compared.

    We assume that the first pending collective of each member is the same collective.
    """
    pending: dict[bool, Pending] = {}
    for entry in entries:
        if not entry.retired:
            name, overtaken = entry.profiling_name, entries[-1].retired
            is_p2p = _name(name)[2] or name.endswith("batch_op_issue")
            found = Pending(0, call_of(entry), entry.time_created_ns, is_p2p, None, overtaken)
            pending.setdefault(is_p2p, found)
    return Track(config.desc, "torchcomms", config.spans, pending=tuple(pending.values()))


def _finished(dump: Dump, entries: Sequence[Entry]) -> list[bool]:
    """Where torch reports completion at all, an entry that is merely retired has timed out."""
    completed = [entry.state == "completed" or _is_retired_unseen(entry) for entry in entries]
    if any(completed):
        completed[-1] &= not _is_connecting(dump, entries)
        return completed
    is_older_gloo = "" in dump.config or any(
        # The newer hook is told apart by counting its operations from 0.
        _name(e.profiling_name)[0] == "gloo" and e.op_id != e.collective_seq_id + e.p2p_seq_id - 1
        for e in entries
    )
    return [entry.retired for entry in entries] if is_older_gloo else completed


def _is_retired_unseen(entry: Entry) -> bool:
    """The hook of torch 2.15 retires an operation at once if it could never learn of its end. It
    leaves one that has failed unretired."""
    return entry.retired and _name(entry.profiling_name)[0] in ("nccl2", "nccl-lazy", "mpi", "ucc")


def _is_connecting(dump: Dump, entries: Sequence[Entry]) -> bool:
    """The older NCCL backend records an operation before NCCL connects for it. Its unused event
    then reads as completed, while the status does not count it yet."""
    last, status = entries[-1], dump.status.get(entries[-1].pg_id)
    if last.retired or not status or not _is_older_nccl(last) or _is_blocking_wait(dump, entries):
        return False
    counted = {status.last_completed_collective, status.last_enqueued_collective}
    if last.is_p2p and counted == {last.collective_seq_id}:
        return True  # the status still holds a collective's number
    number = last.p2p_seq_id if last.is_p2p else last.collective_seq_id
    return number == max(status.last_enqueued_collective, 0) + 1


def _without_reused_events(dump: Dump, entries: Sequence[Entry]) -> Sequence[Entry]:
    """Under blocking wait, an old entry has the state of whichever operation reuses its event."""
    if not _is_blocking_wait(dump, entries) or entries[-1].state == "completed":
        return entries
    newest = entries[-1].pg_id, entries[-1].collective_seq_id, entries[-1].p2p_seq_id
    return [
        e
        for e in entries
        if e.state == "completed" or (e.pg_id, e.collective_seq_id, e.p2p_seq_id) == newest
    ]


def _is_blocking_wait(dump: Dump, entries: Sequence[Entry]) -> bool:
    """Several operations were recorded, and the status has counted none."""
    if len(entries) < 2 or not dump.status or not _is_older_nccl(entries[-1]):
        return False
    return all(status.last_enqueued_collective < 0 for status in dump.status.values())


def _is_older_nccl(entry: Entry) -> bool:
    return _name(entry.profiling_name)[0] == "nccl"


def _pair_by_order(dump: Dump, linked: Mapping[str, int]) -> dict[str, Status]:
    """Status by name, for groups without entries. Names and ids both rise as groups are made."""
    is_numbered = all(name.isdecimal() and len(name) < 20 for name in dump.config)
    if len(dump.config) != len(dump.status) or not is_numbered:
        return {}
    pairs = dict(zip(sorted(dump.config, key=int), sorted(dump.status), strict=True))
    if not linked.items() <= pairs.items():
        return {}
    return {name: dump.status[pg_id] for name, pg_id in pairs.items()}


class _Calls:
    """Numbers a group's distinct calls. A ring repeats the same few, and comparing two stacks is
    quicker than finding the user's line in each."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self.numbers: dict[Call, int] = {}
        self._stacks: dict[object, list[tuple[Any, int]]] = defaultdict(list)

    def number(self, entry: Entry, batch: Batch | None) -> int:
        dtypes = entry.input_dtypes, entry.output_dtypes, batch
        known = self._stacks[
            entry.profiling_name, entry.input_sizes, entry.output_sizes, dtypes, entry.thread_id
        ]
        for frames, number in known:
            if frames == entry.frames:
                return number
        number = self.numbers.setdefault(call_of(entry, self._script, batch), len(self.numbers))
        if len(known) < _MAX_STACKS:
            known.append((entry.frames, number))
        return number


class _Reader:
    def __init__(self, entries: Sequence[Entry], finished: Sequence[bool], script: Script) -> None:
        self._script = script
        self._entries = entries
        self._finished = finished
        self._last_finished = max((i for i, done in enumerate(finished) if done), default=-1)
        self._has_closers = any("coalesced" in name for name in {e.profiling_name for e in entries})

    def track(
        self, indices: list[int], config: Config, status: Status | None, earlier: int | None
    ) -> Track:
        last = self._entries[indices[-1]]
        calls = _Calls(self._script)
        done: dict[int, int] = {}
        unfinished: list[tuple[int, bool, Batch | None]] = []
        entered, has_p2p = None, False
        for members, is_finished in self.batches(indices):
            entry = self._entries[members[-1]]
            is_p2p = entry.is_p2p or _name(entry.profiling_name)[2]
            has_p2p |= is_p2p or entry.p2p_seq_id > 0
            if not is_p2p or entry.seq_id is None:
                # A send or receive carries the number of the collective before it.
                entered = entry.collective_seq_id
            batch = self._batch(members, indices[0]) if members[1:] and not is_p2p else None
            if not is_finished:
                unfinished += [(i, is_p2p, batch) for i in (members if is_p2p else members[-1:])]
            elif not is_p2p:
                done[entry.collective_seq_id] = calls.number(entry, batch)
        has_p2p |= last.op_id > last.collective_seq_id
        newest_done = max(done, default=0)
        pending = [self._pending(*found, newest_done, status) for found in unfinished]
        return Track(
            desc=last.desc or config.desc,
            backend=_name(last.profiling_name)[0],
            spans=config.spans,
            entered=entered,
            counted=status.last_enqueued_collective if status else None,
            backlog=0 if has_p2p else _backlog(status),
            has_p2p=has_p2p,
            earlier=earlier,
            pending=tuple(pending),
            finished=tuple(done),
            finished_calls=tuple(done.values()),
            calls=tuple(calls.numbers),
            is_timed=bool(unfinished) and self._is_timed(indices, status),
        )

    def _is_timed(self, indices: list[int], status: Status | None) -> bool:
        if _name(self._entries[indices[0]].profiling_name)[0] not in ("nccl", "xccl"):
            return False  # the hook of torch 2.15 notes a start only once it has completed
        own = (self._entries[index] for index in indices)
        has_started = status is not None and status.last_started_collective >= 0
        return has_started or any(e.state == "started" or e.time_discovered_started_ns for e in own)

    def _batch(self, indices: list[int], first_of_group: int) -> Batch | None:
        """None where the ring may have dropped the first members."""
        may_be_cut = indices[0] == first_of_group and self._entries[0].record_id != 0
        if may_be_cut or not self._closes(indices[-1]):
            return None
        members = [msgspec.structs.replace(self._entries[i], frames=None) for i in indices[:-1]]
        checksum = zlib.crc32(repr(list(map(_shared_part, members))).encode())
        shown = members if len(members) <= _MAX_MEMBERS_KEPT else ()
        return Batch(len(members), checksum, tuple(map(call_of, shown)))

    def batches(self, indices: list[int]) -> Iterator[tuple[list[int], bool]]:
        """Each operation's entries, and whether it has finished.

        The members of a coalesced batch stay "scheduled" for good, and the entry that closes the
        batch has their real state. A dump of unfinished entries leaves it out once it is done.
        """
        entries, finished = self._entries, self._finished
        batches = numbered_alike(entries, indices)
        for before, batch in itertools.pairwise(batches) if self._has_closers else ():
            closes_alone = len(batch) == 1 and self._closes(batch[0])
            if closes_alone and before and before[-1] + 1 == batch[0] and self._is_open(before):
                batch[:0], before[:] = before, []  # some versions number it apart from its members
        for batch in filter(None, batches):
            if len(batch) == 1:
                yield batch, finished[batch[0]]
            elif self._closes(batch[-1]):
                is_p2p = _name(entries[batch[0]].profiling_name)[2]
                yield (batch[:-1] if is_p2p else batch), finished[batch[-1]]
            elif any(finished[index] for index in batch) or not _is_member(entries[batch[0]]):
                yield from (([index], finished[index]) for index in batch)
            else:
                yield batch, self._is_closed_out_of_sight(batch[-1])

    def _closes(self, index: int) -> bool:
        return "coalesced" in self._entries[index].profiling_name

    def _is_open(self, batch: list[int]) -> bool:
        entry = self._entries[batch[-1]]
        return _name(entry.profiling_name)[2] and not (entry.retired or self._finished[batch[-1]])

    def _is_closed_out_of_sight(self, index: int) -> bool:
        """Whether the record after a batch's last member is missing from the dump."""
        if index + 1 == len(self._entries):
            return self._last_finished < 0
        return self._entries[index + 1].record_id > self._entries[index].record_id + 1

    def _pending(
        self,
        index: int,
        is_p2p: bool,
        batch: Batch | None,
        newest_done: int,
        status: Status | None,
    ) -> Pending:
        entry = self._entries[index]
        order, call = entry.time_created_ns or index, call_of(entry, self._script, batch)
        if not is_p2p:
            seq = entry.collective_seq_id
            return Pending(
                seq, call, order, overtaken=seq < newest_done, started=entry.state == "started"
            )
        overtaken = index < self._last_finished
        if status and self._last_finished < 0:  # the dump has no finished entry to go by
            overtaken = status.last_completed_collective == status.last_enqueued_collective
        seq = entry.p2p_seq_id or entry.collective_seq_id
        return Pending(seq, call, order, True, _name(entry.profiling_name)[3], overtaken)


@functools.lru_cache(maxsize=4096)
def _name(profiling_name: str) -> tuple[str, str, bool, tuple[int, int] | None]:
    """``nccl:send 0->3`` gives the backend, the op, that it is p2p, and its two ends."""
    backend, _, op = profiling_name.rpartition(":")
    if p2p := _P2P_NAME.fullmatch(op):
        return backend, p2p[1], True, (int(p2p[2]), int(p2p[3])) if p2p[3] else None
    return backend, op, False, None


def call_of(entry: Entry, script: Script = UNKNOWN_SCRIPT, batch: Batch | None = None) -> Call:
    dtypes = entry.input_dtypes or entry.output_dtypes or ()
    outputs = entry.output_dtypes or ()
    return Call(
        op_of(entry),
        entry.input_sizes or (),
        entry.output_sizes or (),
        dtypes,
        _site(entry, script) if entry.frames else None,
        entry.is_from_other_thread(script.thread),
        () if set(outputs) == set(dtypes) else outputs,
        batch,
    )


def _site(entry: Entry, script: Script) -> Site | None:
    """Frames make up most of a dump, so their types are checked only here, when one is used."""
    try:
        frames = [(f["name"], f["filename"], f.get("line")) for f in entry.frames or ()]
        site = user_site(frames, script.user_code)
        if site is None and entry.is_from_other_thread(script.thread):
            site = caller_in_torch(frames)
    except (TypeError, KeyError, AttributeError):
        return None
    if site is None:
        return None
    has_line = site.line is None or (type(site.line) is int and abs(site.line) < 2**31)
    names = site.function, site.file, "" if site.inside is None else site.inside
    has_names = all(type(name) is str and len(name) <= MAX_NAME_LENGTH for name in names)
    return site if has_line and has_names else None
