"""Finding the few lines of a large log that can matter, in bounded time and memory."""

import functools
import heapq
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import re2

_BLOCK = 1 << 18
# Of a longer line, only this much around a needle is read.
_BEFORE, _AFTER = 1000, 4000
_CONTEXT = 2000
# A needle that has led to this many lines is dropped, since parsing them all would take minutes.
# The smaller number holds once all needles together have led to _MAX_LINES.
_MAX_LINES, _LINES_PER_NEEDLE, _FEWER_LINES_PER_NEEDLE = 150_000, 60_000, 1500
# A job fails at the end of its log, so that part is searched for the dropped needles too.
_END_BLOCKS, _MAX_END_LINES, _LAST_BYTES = 16, 100_000, 1 << 14

_PROGRESS_WORDS = b"loss", b"Loss", b"step", b"Step", b"iter", b"Iter", b"poch", b"it/s", b"s/it"
_PROGRESS = re.compile(
    rb"(?i)(?<![a-z])(loss|step|iter(ation)?|epoch)['\"]?[ :=\[#]{1,12}\d|\d ?(it/s|s/it)"
)
_NOT_PROGRESS = re.compile(rb"Error|error:|Exception|CANCELLED")
# Fewer lines than this prove nothing, since a progress bar is drawn again as a process exits.
_PROGRESS_LINES = 3
_MAX_PROGRESS_TRIES = 100


class Found(NamedTuple):
    number: int
    offset: int
    data: bytes

    @property
    def cost(self) -> int:
        """In ordinary lines. A longer one takes longer to parse."""
        return 1 + len(self.data) // 300


class _Block(NamedTuple):
    offset: int
    number: int
    """Of its first line."""
    data: bytes


class Search:
    """One search over all files of a job, which share its limits."""

    def __init__(self, needles: Collection[str], with_context: Collection[str]) -> None:
        """The lines that follow a needle in ``with_context`` are wanted as well."""
        self.dropped: set[str] = set()
        self._needles = tuple(sorted({*needles, *with_context}))
        self._with_context = with_context
        self._lines: Counter[str] = Counter()
        self._end_lines = 0
        self._context = 0
        self._progress: deque[int] = deque(maxlen=_PROGRESS_LINES)
        self._last_found = -1

    @property
    def trained_until(self) -> int:
        """In the latest file, training went on after every found line that is before this."""
        return self._progress[0] if len(self._progress) == _PROGRESS_LINES else -1

    def lines(self, read: Callable[[int], bytes]) -> Iterator[Found]:
        self._context, self._last_found = 0, -1
        self._progress.clear()
        end: deque[_Block] = deque()
        for block in _blocks(read):
            end.append(block)
            if len(end) > _END_BLOCKS:
                yield from self._in_the_middle(end.popleft())
        *blocks, last = end
        before, last = _split(last, _LAST_BYTES)
        for block in (*blocks, before):
            if self._end_lines > _MAX_END_LINES:
                yield from self._in_the_middle(block)
                continue
            for _, found in self._search(block, self._needles):
                self._end_lines += found.cost
                yield found
        yield from (found for _, found in self._search(last, self._needles))

    def _in_the_middle(self, block: _Block) -> Iterator[Found]:
        limit = _LINES_PER_NEEDLE if self._lines.total() < _MAX_LINES else _FEWER_LINES_PER_NEEDLE
        self.dropped.update(needle for needle, count in self._lines.items() if count > limit)
        needles = tuple(needle for needle in self._needles if needle not in self.dropped)
        for needle, found in self._search(block, needles):
            self._lines[needle] += found.cost
            yield found

    def _search(self, block: _Block, needles: tuple[str, ...]) -> Iterator[tuple[str, Found]]:
        # A progress bar ends its lines with \r, but only \n counts in a line's number.
        data = block.data.replace(b"\r", b"\n")
        number, counted = block.number, 0
        for needle, start, end in self._spans(data, needles):
            number += block.data.count(b"\n", counted, start)
            counted, self._last_found = start, block.offset + start
            yield needle, Found(number, block.offset + start, data[start:end])
        if self._last_found > self.trained_until:
            self._progress += (block.offset + start for start in _last_progress(data))

    def _spans(self, data: bytes, needles: tuple[str, ...]) -> Iterator[tuple[str, int, int]]:
        done, wanted, reason = 0, self._context, next(iter(self._with_context))
        hits = ((hit[0].decode(), hit.start()) for hit in _matcher(needles).finditer(data))
        for needle, at in itertools.chain(hits if needles else (), [("", len(data))]):
            while done < min(wanted, at):
                end = _line_end(data, done)
                yield reason, done, end
                done = end + 1
            if not needle:
                break
            if at >= done:
                start, end = max(_line_start(data, at), done), _line_end(data, at)
                yield needle, start, end
                done = end + 1
            if needle in self._with_context:
                wanted, reason = done + _CONTEXT, needle
        self._context = max(wanted - len(data), 0)


@functools.lru_cache(maxsize=4)
def _matcher(needles: tuple[str, ...]) -> re.Pattern[bytes]:
    """RE2 finds any of many words in one pass, where ``re`` tries each at every position."""
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    found: re.Pattern[bytes] = re2.compile(
        b"|".join(re2.escape(n.encode()) for n in needles), options
    )
    return found


def _blocks(read: Callable[[int], bytes]) -> Iterator[_Block]:
    """Blocks end where a line does. In a very long line they overlap, so that no needle is cut."""
    offset, number, rest = 0, 1, b""
    while more := read(_BLOCK):
        # A network file system leaves runs of zeros in a file that several hosts append to.
        data = rest + more.replace(b"\0", b"")
        earliest = max(len(data) - _AFTER, 0)
        cut = max(data.rfind(b"\n", earliest), data.rfind(b"\r", earliest)) + 1
        if len(more) < _BLOCK:
            rest = data
            continue
        whole, rest = (data[:cut], data[cut:]) if cut else (data, data[-_BEFORE:])
        yield _Block(offset, number, whole)
        offset += len(data) - len(rest)
        number += data.count(b"\n", 0, len(data) - len(rest))
    yield _Block(offset, number, rest)


def _split(block: _Block, last: int) -> tuple[_Block, _Block]:
    """The second part has the whole lines among the ``last`` bytes."""
    offset, number, data = block
    cut = data.find(b"\n", len(data) - last) + 1 or len(data) if len(data) > last else 0
    second = _Block(offset + cut, number + data.count(b"\n", 0, cut), data[cut:])
    return _Block(offset, number, data[:cut]), second


def _line_start(data: bytes, at: int) -> int:
    earliest = max(at - _BEFORE, 0)
    start = data.rfind(b"\n", earliest, at) + 1
    # A long line is cut between words, since half of a secret would not be recognised.
    return start if start or not earliest else data.find(b" ", earliest, at) + 1 or earliest


def _line_end(data: bytes, at: int) -> int:
    end = data.find(b"\n", at, at + _AFTER)
    return end if end >= 0 else min(at + _AFTER, len(data))


def _last_progress(data: bytes) -> list[int]:
    """Where the last few lines start that show training at work."""
    starts: list[int] = []
    hits = heapq.merge(*(_from_the_end(data, word) for word in _PROGRESS_WORDS), reverse=True)
    for at in itertools.islice(hits, _MAX_PROGRESS_TRIES):
        start = _line_start(data, at)
        if start in starts or _NOT_PROGRESS.search(data, start, _line_end(data, at)):
            continue
        if _PROGRESS.search(data, max(at - 2, start), at + 24):
            starts.append(start)
            if len(starts) == _PROGRESS_LINES:
                break
    return starts[::-1]


def _from_the_end(data: bytes, word: bytes) -> Iterator[int]:
    at = len(data)
    while (at := data.rfind(word, 0, at)) >= 0:
        yield at
