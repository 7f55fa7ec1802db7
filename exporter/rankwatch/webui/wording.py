"""Times and paths, short enough for a phone."""

import re

from rankwatch.records.frames import STANDARD_LIBRARY

_INSTALLED = re.compile(rf"^.*(?:(?:site|dist)-packages/|{STANDARD_LIBRARY})")


def duration(seconds: float) -> str:
    """``42 s``, ``3 min 5 s``, ``2 h 10 min``, ``3 d 4 h``"""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (seconds, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count} {unit}" for count, unit in parts[first : first + 2] if count) or "0 s"


def is_library(path: str) -> bool:
    return bool(_INSTALLED.match(path)) or path.startswith("<frozen ")


def split_path(path: str) -> tuple[str, str]:
    """The folder and the file. A library's folder begins at its package."""
    folder, slash, name = _INSTALLED.sub(".../", path).rpartition("/")
    return folder + slash, name
