"""A finding of ``rankwatch doctor``."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal

import msgspec

DIRECTORY_ANSWERS_WITHIN = 4.0
_OLDEST, _FULL, _NEWEST = (2, 6), (2, 10), (2, 16)


class Check(msgspec.Struct, frozen=True):
    """A ``note`` is a limit that needs no action."""

    name: str
    result: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None

    @classmethod
    def failed(cls, name: str, message: str) -> Check:
        """From one of our messages, which end in their fix."""
        detail, _, fix = message.rpartition("; ")
        return cls(name, "problem", detail or fix, fix if detail else None)

    @classmethod
    def silent(cls, name: str, directory: Path) -> Check:
        fix = "mend its file system, or choose another directory"
        return cls(name, "problem", f"{directory} does not answer", fix)


def check_torch(version: str) -> Check:
    release = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    if release < _OLDEST:
        return Check("torch", "problem", f"{version} is too old", "use torch 2.6 or later")
    if release < _FULL:
        return Check("torch", "note", f"{version} has no wait counters", "they came in torch 2.10")
    if release > _NEWEST:
        return Check(
            "torch", "note", f"{version} is newer than rankwatch knows", "upgrade rankwatch"
        )
    return Check("torch", "ok", version)
