"""Operations, bytes and durations by op, from reading a recorder's whole ring now and then."""

import bisect
import collections
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankwatch.catalogue import DURATION_BUCKETS
from rankwatch.diagnosis.operations import kind
from rankwatch.records import tracks
from rankwatch.records.dump import Dump, Entry

_MAX_OPS = 12
_BYTES = {
    **dict.fromkeys(["Bool", "Byte", "Char"], 1),
    **dict.fromkeys(["Half", "BFloat16", "Short"], 2),
    **dict.fromkeys(["Float", "Int", "ComplexHalf"], 4),
    **dict.fromkeys(["Double", "Long", "ComplexFloat"], 8),
    "ComplexDouble": 16,
}


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BUCKETS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(DURATION_BUCKETS, seconds)] += 1
        self.seconds += seconds


class OpTotals:
    """One worker's totals. An operation is counted once, when it is first seen finished."""

    def __init__(self) -> None:
        self.ops: collections.Counter[str] = collections.Counter()
        self.bytes: collections.Counter[str] = collections.Counter()
        self.missed: int | None = None
        self.durations: dict[str, Histogram] = {}
        self._next_id: dict[str, int] = {}
        self._pending: dict[str, set[int]] = {}
        self._newest_ns: dict[str, int] = {}

    def observe(self, backend: str, dump: Dump, operations: Iterable[tracks.Operation]) -> None:
        self.missed = self.missed or 0
        if not dump.entries:
            return
        newest = dump.entries[-1]
        next_id, was_pending = self._next_id.get(backend, 0), self._pending.get(backend, set())
        newest_ns = self._newest_ns.get(backend, 0)
        if newest.record_id < next_id and newest.time_created_ns > newest_ns:
            next_id, was_pending = 0, set()  # the script has reset the recorder
        self._newest_ns[backend] = max(newest.time_created_ns, newest_ns)
        oldest = dump.entries[0].record_id
        self.missed += max(oldest - next_id, 0) + sum(record < oldest for record in was_pending)
        pending = set()
        for entry, is_finished in ((e, op.is_finished) for op in operations for e in op.entries):
            if entry.record_id >= next_id or entry.record_id in was_pending:
                if is_finished:
                    self._count(entry)
                else:
                    pending.add(entry.record_id)
        self._next_id[backend] = max(dump.entries[-1].record_id + 1, next_id)
        self._pending[backend] = pending

    def _count(self, entry: Entry) -> None:
        op = kind(tracks.op_of(entry))
        op = op if op in self.ops or len(self.ops) < _MAX_OPS else "other"
        self.ops[op] += 1
        sizes, dtypes = (
            entry.input_sizes or entry.output_sizes,
            entry.input_dtypes or entry.output_dtypes,
        )
        for size, dtype in zip(sizes or (), dtypes or (), strict=False):
            self.bytes[op] += math.prod(size) * _element_size(dtype)
        if entry.duration_ms is not None:
            self.durations.setdefault(op, Histogram()).add(entry.duration_ms / 1000)


def _element_size(dtype: str) -> int:
    """Newer types have their width in their name, as in ``Float8_e4m3fn``."""
    if dtype in _BYTES:
        return _BYTES[dtype]
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
