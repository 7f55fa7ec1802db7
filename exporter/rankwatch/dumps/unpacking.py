"""Reading packed files and archives in memory, within limits that no header can get past."""

import bz2
import functools
import gzip
import io
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from rankwatch.dumps import limits
from rankwatch.records import RecordError

MAX_RATIO = 1000
_ALWAYS_ALLOWED = 32 << 20
_CHUNK = 1 << 16
_TAR_BLOCK = 512
_WORKING_MEMORY = 768 << 20

_UNPACKERS: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}

Member = tuple[str, Callable[[], IO[bytes] | None] | None]
"""A name, and how to open it if it is a plain file."""


class SizeBudget:
    """What a file may unpack to, with all that is packed inside it."""

    def __init__(self, size: int, max_each: int) -> None:
        self._left = _ALWAYS_ALLOWED + MAX_RATIO * size
        self._max_each = max_each

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def charge(self, size: int) -> None:
        self._left -= size
        if self.is_spent:
            raise RecordError(
                f"it unpacks to over {MAX_RATIO} times its size; if it is sound, unpack it first"
            )

    def read(self, file: IO[bytes]) -> bytes:
        """Read and unpack the whole file. Each layer of compression is charged to the budget."""
        # zipfile unpacks bzip2 and xz without a limit, and xz's header sets the size of its window.
        with limits.memory(_WORKING_MEMORY):
            data = self._read(file)
            return self._read(unpacked(io.BytesIO(data))) if unpacker(data) else data

    def check_size(self, size: int) -> None:
        if size > self._max_each:
            raise RecordError(f"it is larger than the limit of {self._max_each >> 20} MB")

    def _read(self, file: IO[bytes]) -> bytes:
        data = io.BytesIO()
        while chunk := file.read(_CHUNK):
            self.charge(data.write(chunk))
            self.check_size(data.tell())
        return data.getvalue()


def unpacked(file: IO[bytes]) -> IO[bytes]:
    unpack = unpacker(file.read(8))
    file.seek(0)
    return cast(IO[bytes], unpack(file)) if unpack else file


def is_tar(path: Path) -> bool:
    with path.open("rb") as file:
        return unpacked(file).read(_TAR_BLOCK)[257:262] == b"ustar"


def tar_members(path: Path, budget: SizeBudget) -> Iterator[Member]:
    with path.open("rb") as file:
        stream = cast(IO[bytes], _Metered(unpacked(file), budget))
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                if member.size < 0:  # older tarfile would loop forever
                    raise tarfile.ReadError("a member has a negative size")
                open_member = functools.partial(archive.extractfile, member)
                yield member.name.removeprefix("./"), open_member if member.isfile() else None


def zip_members(path: Path, budget: SizeBudget) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            open_member = functools.partial(archive.open, member)
            yield member.filename, None if member.filename.endswith("/") else open_member


def why(error: Exception) -> RecordError:
    """Explain any exception, since the standard library's unpackers raise nearly every kind."""
    if isinstance(error, RecordError):
        return error.with_traceback(None)  # its frames would keep all the data alive
    if isinstance(error, MemoryError):
        return RecordError("it needs far more memory to unpack than a dump does")
    reason = getattr(error, "strerror", None)
    return RecordError(reason or f"it is damaged or cut short ({str(error)[:200]})")


def unpacker(start: bytes) -> Callable[[IO[bytes]], io.BufferedIOBase] | None:
    return next((u for magic, u in _UNPACKERS.items() if start.startswith(magic)), None)


class _Metered:
    """Limits tarfile's reads, since it would take a header of any size and skip any distance."""

    def __init__(self, file: IO[bytes], budget: SizeBudget) -> None:
        self._file = file
        self._budget = budget
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 4 * _CHUNK:
            raise tarfile.ReadError(f"a header claims {size} bytes")
        self._budget.charge(size)
        return self._file.read(size)

    def seek(self, position: int) -> int:
        self._budget.charge(max(position - self.tell(), 0))
        return self._file.seek(position)

    def seekable(self) -> bool:
        return True
