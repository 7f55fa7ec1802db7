"""What lets a job's token guard an incident after the job, and its token's file, have gone."""

import contextlib
import hmac
import os
import socket
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from rankwatch.incidents.folder import Folder
from rankwatch.options import read_token

FILE = ".guard"
"""Hidden files are neither served nor packed."""


class Key(msgspec.Struct, frozen=True, gc=False):
    file: str
    digest: str = ""
    """Of the token at that time. Empty if it could not be read."""


class Guard(msgspec.Struct, frozen=True, gc=False):
    host: str = ""
    salt: str = ""
    keys: tuple[Key, ...] = ()

    def admits(self, offered: str, current: Callable[[str], str | None]) -> bool:
        """Where the token's file is still to be had, ``current`` reads it, so rotation works."""
        if not offered:
            return False
        digest = _digest(self.salt, offered)
        for key in self.keys:
            token = current(key.file) if self.host == socket.gethostname() else None
            expected = _digest(self.salt, token) if token else key.digest
            if hmac.compare_digest(expected.encode(), digest.encode()):
                return True
        return False


def make(token_files: Collection[str]) -> bytes:
    salt = os.urandom(16).hex()
    tokens = {path: token_in(path) for path in sorted(token_files)}
    keys = (Key(path, _digest(salt, token) if token else "") for path, token in tokens.items())
    return msgspec.json.encode(Guard(socket.gethostname(), salt, tuple(keys)))


def read(folder: Folder) -> Guard | None:
    """One that is damaged admits nobody. The files that another user names are never read."""
    found = folder.read(FILE, Guard, 1 << 20)
    if found is None:
        return Guard() if FILE in folder.unreadable else None
    return found if folder.owner() == os.geteuid() else msgspec.structs.replace(found, host="")


def token_in(path: str) -> str | None:
    with contextlib.suppress(ValueError, OSError):
        if os.path.isfile(path) and os.path.getsize(path) < 1 << 16:
            return read_token(Path(path))
    return None


def _digest(salt: str, token: str) -> str:
    return hmac.digest(salt.encode(), token.encode(errors="replace"), "sha256").hex()
