"""Finding the files that may be dumps. Nothing is ever unpacked onto the disk."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rankwatch.dumps import Unusable
from rankwatch.records import RecordError

MOST_BYTES = 256 << 20
MOST_FILES = 200_000

_STRAY = re.compile(
    r"(^|/)(\.[^/]*|__MACOSX/.*|Thumbs\.db|desktop\.ini|README[^/]*|LICENSE[^/]*|std(out|err))$"
    r"|\.(log|out|err|txt|md|csv|ya?ml|toml|py|sh|html|png|pt|safetensors)(\.\d+)?(\.gz)?$",
    re.IGNORECASE,
)
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_TOO_LARGE = f"it is larger than the limit of {MOST_BYTES >> 20} MB"


@dataclass(frozen=True)
class Source:
    """``content`` is a path to read, the bytes themselves, or why they cannot be had."""

    name: str
    content: Path | bytes | RecordError

    def read(self) -> bytes:
        if isinstance(self.content, RecordError):
            raise self.content
        try:
            if isinstance(self.content, bytes):
                data = self.content
            elif self.content.stat().st_size > MOST_BYTES:
                raise RecordError(_TOO_LARGE)
            else:
                with self.content.open("rb") as file:
                    data = _limited(file)
            for magic, unpack in _UNPACKERS.items():
                if data.startswith(magic):
                    data = _limited(unpack(io.BytesIO(data)))
        except _DAMAGE as error:
            raise RecordError(_why(error)) from None
        if not data:
            raise RecordError("it is empty")
        return data


def find(paths: Sequence[Path]) -> Iterator[Source]:
    for path in paths:
        if not path.exists():
            raise Unusable(f"{path} does not exist; name a folder, dump files, an archive or a URL")
    for count, source in enumerate(source for path in paths for source in _expand(path)):
        if count == MOST_FILES:
            raise Unusable(f"there are over {MOST_FILES} files; name the folder of one job's dumps")
        yield source


def _expand(path: Path) -> Iterator[Source]:
    if not path.is_dir():
        yield from _open(path)
        return
    for folder, below, names in os.walk(path):
        below[:] = sorted(name for name in below if not name.startswith("."))
        for found in (Path(folder, name) for name in sorted(names)):
            if found.is_file() and not _STRAY.search(found.as_posix()):
                yield from _open(found)


def _open(path: Path) -> Iterator[Source]:
    try:
        if path.suffix == ".zip":
            yield from _zip(path)
        elif path.is_file() and _is_tar(path):
            yield from _tar(path)
        else:  # a pipe can be read only here and now
            yield Source(str(path), path if path.is_file() else _read_pipe(path))
    except _DAMAGE as error:
        yield Source(str(path), RecordError(_why(error)))


def _is_tar(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(8)
        file.seek(0)
        unpack = next((u for magic, u in _UNPACKERS.items() if start.startswith(magic)), None)
        return (unpack(file) if unpack else file).read(512)[257:262] == b"ustar"


def _tar(path: Path) -> Iterator[Source]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and not _STRAY.search(member.name):
                name = f"{path}/{member.name.removeprefix('./')}"
                if member.size > MOST_BYTES:
                    yield Source(name, RecordError(f"{_TOO_LARGE}, and the rest is not read"))
                    return
                yield _member(name, archive.extractfile(member))


def _zip(path: Path) -> Iterator[Source]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir() and not _STRAY.search(member.filename):
                try:
                    yield _member(f"{path}/{member.filename}", archive.open(member))
                except RuntimeError as error:  # encrypted, or packed in an unknown way
                    yield Source(f"{path}/{member.filename}", RecordError(str(error)))


def _member(name: str, file: IO[bytes] | None) -> Source:
    try:
        return Source(name, _limited(file) if file else b"")
    except RecordError as error:
        return Source(name, error)
    except _DAMAGE as error:
        return Source(name, RecordError(_why(error)))


def _read_pipe(path: Path) -> bytes | RecordError:
    with path.open("rb") as file:
        content = _member("", file).content
    assert not isinstance(content, Path)
    return content


def _limited(file: IO[bytes] | io.BufferedIOBase) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(1 << 22):
        chunks.append(chunk)
        if (size := size + len(chunk)) > MOST_BYTES:
            raise RecordError(_TOO_LARGE)
    return b"".join(chunks)


def _why(error: BaseException) -> str:
    return getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
