"""One incident's folder. These functions block and the disk may be remote, so use threads."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from rankwatch import runtime
from rankwatch.records import JSON_ERRORS

_T = TypeVar("_T")
_SMALL, _MAX_BYTES = 16 << 10, 256 << 20
# Without O_NONBLOCK, a named pipe would hold the thread for ever.
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Folder:
    """Open for reading. It follows no link, so that nothing outside it can be read through it."""

    def __init__(self, path: Path | str) -> None:
        self.unreadable: dict[str, str] = {}
        """The files that are there and could not be used, with the reason."""
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._fd)

    def sizes(self) -> dict[str, int]:
        """Of the files that a reader may have, in the order of their names."""
        found = {}
        with os.scandir(self._fd) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False) and _is_listed(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        found[entry.name] = entry.stat(follow_symlinks=False).st_size
        return dict(sorted(found.items()))

    def traced_ranks(self) -> set[int]:
        numbers = (name[5:] for name in os.listdir(self._fd) if name.startswith("rank_"))
        return {int(number) for number in numbers if number.isdecimal()}

    def owner(self) -> int:
        return os.fstat(self._fd).st_uid

    def open(self, name: str) -> IO[bytes]:
        return open(os.open(name, _READING, dir_fd=self._fd), "rb")

    def read(self, name: str, shape: type[_T], max_bytes: int = _MAX_BYTES) -> _T | None:
        try:
            fd = os.open(name, _READING, dir_fd=self._fd)
            try:
                if len(data := os.read(fd, _SMALL)) == _SMALL:
                    if (size := os.fstat(fd).st_size) > max_bytes:
                        raise OSError(errno.EFBIG, f"it is larger than {max_bytes >> 20} MB")
                    data = os.pread(fd, size, 0)
            finally:
                os.close(fd)
            found: _T = _decoder(shape).decode(data)  # type: ignore[arg-type]
            return found
        except FileNotFoundError:
            pass
        except OSError as error:
            self.unreadable[name] = error.strerror or "it cannot be read"
        except JSON_ERRORS as error:
            self.unreadable[name] = str(error)[:200]
        return None

    def pack(self, prefix: str, into: IO[bytes]) -> None:
        import tarfile  # most agents never make an archive

        with tarfile.open(fileobj=into, mode="w|") as archive:
            for name in self.sizes():
                with contextlib.suppress(FileNotFoundError), self.open(name) as file:
                    archive.addfile(archive.gettarinfo(name, f"{prefix}/{name}", file), file)


def write(folder: Path, name: str, data: bytes) -> None:
    """Atomically, and readable by those who may enter the folder."""
    mode = folder.stat().st_mode
    # Linux clears a folder's setgid bit when a user outside its group changes its mode. Its files
    # then get that user's group, so the folder's group reads them as others.
    shared = 0o640 if mode & stat.S_ISGID else 0o644
    runtime.write_atomically(folder / name, data, shared if mode & 0o050 else 0o600, sync=True)


def _is_listed(name: str) -> bool:
    return not name.startswith(".") and name.isprintable()


@functools.cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape)
