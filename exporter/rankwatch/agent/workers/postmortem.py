"""The traces of a worker that has ended: saved by itself, or read while it was going down."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.records import RecordError, frames
from rankwatch.records.dump import Dump, read_dump
from rankwatch.records.snapshot import Track
from rankwatch.records.trace import Part
from rankwatch.records.tracks import Recording, reduce


class Postmortem:
    """They are held in memory, since a restart removes the worker's directory."""

    def __init__(self) -> None:
        self.is_wanted = False
        self.rescued: dict[str, Part] = {}
        self.waits: dict[str, Track] = {}
        """Where it was last seen waiting. Gloo records that as finished when a peer dies."""
        self.waits_at = -math.inf
        self._saved: dict[str, bytes] = {}
        self._recordings: dict[str, Recording] | None = None

    @property
    def was_rescued(self) -> bool:
        return bool(self.rescued)

    def collect(self, directory: Path) -> None:
        with contextlib.suppress(OSError):
            for path in directory.glob(f"{runtime.LAST_TRACE}*"):
                self._saved[path.name.removeprefix(runtime.LAST_TRACE)] = path.read_bytes()

    def parts(self) -> dict[str, Part]:
        saved = {name: Part.of(name, dump, frames=True) for name, dump in self._saved_dumps()}
        return self.rescued | saved

    def recordings(self, profile: WorkerInfo) -> dict[str, Recording]:
        """Of the traces that it saved itself."""
        if not self._saved:
            return {}
        if self._recordings is None:
            farewell = profile.farewell
            raised_in = (
                frames.user_site(farewell.frames) if farewell and farewell.lost_peer else None
            )
            self._recordings = {
                backend: reduce(dump, profile.renewed_since(), raised_in)
                for backend, dump in self._saved_dumps()
            }
        return self._recordings

    def _saved_dumps(self) -> Iterator[tuple[str, Dump]]:
        for backend, data in self._saved.items():
            with contextlib.suppress(RecordError):  # it was killed while it wrote
                yield backend, read_dump(data)
