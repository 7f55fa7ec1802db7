"""Typed records, and the readers that make them from what torch, py-spy and the probe write."""

from pathlib import Path

import msgspec

JSON_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)
"""What msgspec raises on bad input."""


class RecordError(ValueError):
    """The data is not what its reader expects."""


def as_text(name: Path | str) -> str:
    """A file's name may be any bytes, which JSON cannot hold."""
    return str(name).encode(errors="backslashreplace").decode()
