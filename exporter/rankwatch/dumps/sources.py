"""Finding the files that may be dumps. Nothing is ever unpacked onto the disk."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwatch.dumps import Unusable, unpacking
from rankwatch.dumps.unpacking import Member, SizeBudget
from rankwatch.records import RecordError, as_text
from rankwatch.records.bounds import MAX_NAME_LENGTH

MAX_BYTES = 256 << 20
MAX_FILES = 200_000

_NOT_A_DUMP = re.compile(
    r"(^|/)(\.[^/]*|__MACOSX/.*|Thumbs\.db|desktop\.ini|README[^/]*|LICENSE[^/]*|std(out|err))$"
    r"|\.(log|out|err|txt|md|csv|ya?ml|toml|py|sh|html|png|pt|safetensors)(\.\d+)?(\.gz)?$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    """``content`` is a path to read, the unpacked bytes, or why they cannot be had."""

    name: str
    content: Path | bytes | RecordError

    def read(self) -> bytes:
        data = _read_file(self.content) if isinstance(self.content, Path) else self.content
        if isinstance(data, RecordError):
            raise data
        if not data:
            raise RecordError("it is empty")
        return data


def find(paths: Sequence[Path]) -> Iterator[Source]:
    check_exist(paths)
    for count, source in enumerate(source for path in paths for source in _expand(path)):
        if count == MAX_FILES:
            raise Unusable(f"there are over {MAX_FILES} files; name the folder of one job's dumps")
        if source:
            yield source


def check_exist(paths: Sequence[Path]) -> None:
    for path in paths:
        if not os.path.exists(path):
            raise Unusable(
                f"{as_text(path)} does not exist; name a folder, dump files, logs, an archive or "
                "a URL"
            )


def may_be_dump(name: str) -> bool:
    return not _NOT_A_DUMP.search(name)


def walk(path: Path) -> Iterator[Path | Source]:
    """The files below a folder. A ``Source`` says why a folder cannot be listed."""
    folders = [path]
    while folders:  # os.walk is silent about what it cannot list, and recurses before Python 3.12
        folder, below = folders.pop(), []
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            yield Source(as_text(folder), unpacking.why(error))
            continue
        for entry in entries:
            found = folder / entry.name
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                below.append(found)
            elif os.path.isfile(found):
                yield found
        folders += reversed(below)


def members_of(path: Path) -> Callable[[Path, SizeBudget], Iterator[Member]] | None:
    """How to list the file's members, if it is an archive."""
    if path.suffix == ".zip":
        return unpacking.zip_members
    return unpacking.tar_members if unpacking.is_tar(path) else None


def _expand(path: Path) -> Iterator[Source | None]:
    """None stands for something that is skipped, which counts towards the limit too."""
    if not path.is_dir():
        yield from _open(path)
        return
    for found in walk(path):
        if isinstance(found, Source):
            yield found
        elif may_be_dump(found.as_posix()):
            yield from _open(found)


def _open(path: Path) -> Iterator[Source | None]:
    name = as_text(path)
    try:
        if not path.is_file():  # a pipe can be read only once, and only by this process
            yield Source(name, _read_file(path))
        elif members := members_of(path):
            yield from _members(path, members)
        else:
            yield Source(name, path)
    except Exception as error:
        yield Source(name, unpacking.why(error))


def _members(
    path: Path, members: Callable[[Path, SizeBudget], Iterator[Member]]
) -> Iterator[Source | None]:
    budget = SizeBudget(path.stat().st_size, MAX_BYTES)
    for member, open_member in members(path, budget):
        name = as_text(f"{path}/{member}")
        if open_member is None or len(member) > MAX_NAME_LENGTH or not may_be_dump(member):
            yield None
            continue
        try:
            content: bytes | RecordError = budget.read(open_member() or io.BytesIO())
        except MemoryError:
            raise
        except Exception as error:
            if budget.is_spent:
                raise
            content = unpacking.why(error)
        yield Source(name, content)


def _read_file(path: Path) -> bytes | RecordError:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size if file.seekable() else 0
            budget = SizeBudget(size or MAX_BYTES, MAX_BYTES)
            budget.check_size(size)
            return budget.read(file)
    except Exception as error:
        return unpacking.why(error)
