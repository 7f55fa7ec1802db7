"""Recognising a saved incident among the files that were named, also when it is partial."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import PurePath
from typing import TypeVar

import msgspec

from rankwatch import ranks
from rankwatch.dumps import Unusable, limits
from rankwatch.dumps.sources import Source
from rankwatch.records import JSON_ERRORS, incident
from rankwatch.records.bounds import count_members
from rankwatch.records.snapshot import Snapshot, Track

_T = TypeVar("_T")
_VERDICTS = (incident.VERDICT, incident.FINAL_VERDICT)
_OWN_FILES = (incident.MANIFEST, *_VERDICTS, incident.SNAPSHOTS, incident.WORKERS)
_OTHER_FILES = ("stacks.json", "wait-counters.json", incident.ENDINGS, "hosts.json")
_MAX_MEMORY = 4 << 30


class Incident:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.is_ambiguous = False
        self.size = 0
        """The bytes of the files that have been read."""
        self._files: dict[str, Source] = {}

    def __bool__(self) -> bool:
        return bool(self._files.keys() - {incident.WORKERS})

    def take_own_files(self, sources: Iterable[Source]) -> Iterator[Source]:
        """Keep an incident's own files, and pass on what may be dumps."""
        for source in sources:
            path = PurePath(source.name)
            if path.name in _OWN_FILES:
                if other := self._files.get(path.name):
                    self.is_ambiguous = True
                    folders = f"{PurePath(other.name).parent} and {path.parent}"
                    raise Unusable(f"there are several incidents, such as {folders}; name one")
                self._files[path.name] = source
            elif not (path.name.endswith(_OTHER_FILES) or path.match("source-*.json")):
                yield source

    def check_manifest(self, traced: Collection[int]) -> None:
        """``traced`` are the ranks whose traces were found."""
        manifest = self.read(incident.MANIFEST, _Header)
        if manifest and manifest.format > incident.FORMAT:
            raise Unusable(
                f"this incident has format {manifest.format}; upgrade rankwatch to read it"
            )
        if not (manifest and manifest.complete):
            self.warnings.append("the incident is partial: its capture did not finish")
        for listed, why in manifest.missing.get("trace", {}).items() if manifest else ():
            with contextlib.suppress(ValueError):
                if lacking := ranks.from_ranges(listed).difference(traced):
                    self.warnings.append(
                        f"the incident has no trace of {ranks.in_words(lacking)}: {why}"
                    )

    def snapshots(self) -> list[Snapshot] | None:
        return self.read(incident.SNAPSHOTS, list[Snapshot], _check)

    def tracebacks(self) -> dict[int, str | None]:
        workers = self.read(incident.WORKERS, dict[int, _Worker]) or {}
        return {rank: worker.exception for rank, worker in workers.items()}

    def read(
        self, name: str, shape: type[_T], check: Callable[[_T], None] = lambda _: None
    ) -> _T | None:
        if name not in self._files:
            return None
        try:
            data = self._files[name].read()
            with limits.memory(_MAX_MEMORY):
                found = msgspec.json.decode(data, type=shape)
            check(found)
        except (ValueError, MemoryError, *JSON_ERRORS) as error:
            why = str(error)[:200] or "it needs too much memory"
            self.warnings.append(f"{self._files[name].name} is left out: {why}")
            return None
        self.size += len(data)
        return found


def _check(snapshots: list[Snapshot]) -> None:
    """Validate saved snapshots, since the engine trusts its input and a file may have changed."""
    for snapshot in snapshots:
        if not (
            0 <= snapshot.rank < ranks.MAX_RANKS
            and 0 <= (snapshot.world_size or 0) <= ranks.MAX_RANKS
        ):
            raise ValueError(f"it has a rank outside 0 to {ranks.MAX_RANKS}")
        count_members(snapshot.stall.awaited if snapshot.stall else ())
        for name, track in snapshot.tracks.items():
            count_members(track.spans)
            if not _is_consistent(track):
                raise ValueError(f"rank {snapshot.rank}'s record of group {name} is inconsistent")


def _is_consistent(track: Track) -> bool:
    return (
        len(track.finished) == len(track.finished_calls)
        and all(0 <= index < len(track.calls) for index in track.finished_calls)
        and all(min(pending.ends) >= 0 for pending in track.pending if pending.ends)
    )


class _Worker(msgspec.Struct):
    exception: str | None = None


class _Header(msgspec.Struct):
    format: int
    complete: bool = False
    missing: dict[str, dict[str, str]] = {}
