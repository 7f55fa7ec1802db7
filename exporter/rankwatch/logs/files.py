"""Telling logs from dumps among the paths that were named, and opening them as streams."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from rankwatch.dumps import limits, sources, unpacking
from rankwatch.dumps.sources import Source
from rankwatch.dumps.unpacking import SizeBudget
from rankwatch.records import as_text

STANDARD_INPUT = Path("-")

_LOG_NAME = re.compile(
    r"(\.(log|out|err|txt|[oe]\d+)|(^|/|\.)std(out|err))([.-]\d+)?(\.(gz|bz2|xz))?$", re.IGNORECASE
)
_HIDDEN = re.compile(r"(^|/)(\.[^/]*|(README|LICENSE)[^/]*)$|__MACOSX/")
_JSON = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(\{\s*("|\}|$)|\[\s*([\[\]{]|$))')
_START = 1024
_WORKING_MEMORY = 768 << 20


@dataclass(frozen=True)
class LogFile:
    name: str
    stream: io.BufferedReader
    budget: SizeBudget | None
    is_named: bool
    """Whether the user named it, and not just its folder or archive."""
    may_be_dump: bool
    """Whether its name leaves that open."""

    def read(self, size: int) -> bytes:
        data = self.stream.read1(size)
        if self.budget:
            self.budget.charge(len(data))
        return data


def find(paths: Sequence[Path]) -> Iterator[LogFile | Source]:
    """Each log is open until the next is taken. A ``Source`` is a pipe that holds a dump.

    What cannot be opened is passed over, since the search for dumps reports it.
    """
    sources.check_exist([path for path in paths if path != STANDARD_INPUT])
    with limits.memory(_WORKING_MEMORY):  # xz's header sets the size of its window
        for path in dict.fromkeys(paths):
            if is_pipe(path):
                yield from _pipe(path)
            elif path.is_dir():
                for found in sources.walk(path):
                    if isinstance(found, Path) and _may_be_log(found.as_posix()):
                        yield from _file(found, is_named=False)
            else:
                yield from _file(path, is_named=True)


def is_pipe(path: Path) -> bool:
    return path == STANDARD_INPUT or not (path.is_dir() or path.is_file())


def _may_be_log(name: str) -> bool:
    return not _HIDDEN.search(name) and bool(_LOG_NAME.search(name) or sources.may_be_dump(name))


def _file(path: Path, *, is_named: bool) -> Iterator[LogFile]:
    name = as_text(path)
    with contextlib.suppress(Exception), path.open("rb") as file:
        budget = SizeBudget(os.fstat(file.fileno()).st_size, sources.MAX_BYTES)
        if members := sources.members_of(path):
            for count, (member, open_member) in enumerate(members(path, budget)):
                if count == sources.MAX_FILES:
                    break
                if open_member and _LOG_NAME.search(member) and not _HIDDEN.search(member):
                    stream = _unpacked(open_member() or io.BytesIO())
                    yield LogFile(as_text(f"{path}/{member}"), stream, budget, False, False)
            return
        stream, has_log_name = _unpacked(file), bool(_LOG_NAME.search(name))
        if _is_log(stream.peek(_START), has_log_name=has_log_name):
            yield LogFile(name, stream, budget, is_named, not has_log_name)


def _pipe(path: Path) -> Iterator[LogFile | Source]:
    name = "stdin" if path == STANDARD_INPUT else as_text(path)
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as file:
            stream = _unpacked(file)
            if _is_log(stream.peek(_START), has_log_name=False):
                yield LogFile(name, stream, None, True, False)
            else:
                yield Source(name, SizeBudget(sources.MAX_BYTES, sources.MAX_BYTES).read(stream))
    except Exception as error:
        yield Source(name, unpacking.why(error))


def _unpacked(file: IO[bytes]) -> io.BufferedReader:
    """It never seeks, so that it works on a pipe."""
    stream: io.BufferedReader = io.BufferedReader(cast(io.RawIOBase, file))
    unpack = unpacking.unpacker(stream.peek(8))
    return cast(io.BufferedReader, unpack(stream)) if unpack else stream


def _is_log(start: bytes, *, has_log_name: bool) -> bool:
    text = start[:_START].replace(b"\0", b"")
    if re.match(rb"\x80[\x02-\x05]", start):  # a pickle
        return False
    if _JSON.match(text):
        return has_log_name and not re.search(rb'"(entries|pg_config)"', start)
    is_text = bool(text) and not re.search(rb"[\x01-\x06\x10-\x19]", text)
    return is_text or has_log_name
