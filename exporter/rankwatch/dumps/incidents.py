"""Recognising a saved incident among the files that were named, also when it is partial."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import TypeVar

import msgspec

from rankwatch.dumps import Unusable
from rankwatch.dumps.sources import Source
from rankwatch.records import RecordError, incident

_T = TypeVar("_T")
_OTHER_FILES = ("stacks.json", "workers.json", "wait-counters.json", "endings.json")


class Incident:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.is_ambiguous = False
        self._files: dict[str, Source] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def sift(self, sources: Iterable[Source]) -> Iterator[Source]:
        """Keep an incident's own files, and pass on what may be dumps."""
        for source in sources:
            path = PurePath(source.name)
            if path.name in (
                incident.MANIFEST,
                incident.VERDICT,
                incident.FINAL_VERDICT,
                incident.SNAPSHOTS,
            ):
                if other := self._files.get(path.name):
                    self.is_ambiguous = True
                    folders = f"{PurePath(other.name).parent} and {path.parent}"
                    raise Unusable(f"there are several incidents, such as {folders}; name one")
                self._files[path.name] = source
            elif not (path.name.endswith(_OTHER_FILES) or path.match("source-*.json")):
                yield source

    def check_format(self) -> None:
        manifest = self.read(incident.MANIFEST, _Header)
        if manifest and manifest.format > incident.FORMAT:
            raise Unusable(
                f"this incident has format {manifest.format}; upgrade rankwatch to read it"
            )
        if not (manifest and manifest.complete):
            self.warnings.append("the incident is partial: its capture did not finish")

    def read(self, name: str, shape: type[_T]) -> _T | None:
        if name not in self._files:
            return None
        try:
            return msgspec.json.decode(self._files[name].read(), type=shape)
        except (RecordError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            self.warnings.append(f"{self._files[name].name} is left out: {error}")
            return None


class _Header(msgspec.Struct):
    format: int
    complete: bool = False
