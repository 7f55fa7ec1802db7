"""What is kept of a worker that has ended. It is in memory, since a restart removes its files."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rankwatch import runtime
from rankwatch.agent.workers.info import WorkerInfo
from rankwatch.records import RecordError, frames
from rankwatch.records.dump import Dump, read_dump
from rankwatch.records.snapshot import Track
from rankwatch.records.trace import Part
from rankwatch.records.tracks import Recording, reduce

_DYING_TAKES = 3.0
_STOPPED_WITHIN = 10.0


class Postmortem:
    def __init__(self, info: WorkerInfo) -> None:
        self.peer_has_died = False
        self.interrupted_waits: Mapping[str, Track] = {}
        """Where it was waiting, if a peer's death ended that wait and then the worker."""
        self.rescued: dict[str, Part] = {}
        """Traces that the agent read between a peer's death and this worker's end."""
        self._info = info
        self._waits: Mapping[str, Track] = {}
        self._waits_at = -math.inf
        self._saved: dict[str, bytes] = {}
        self._recordings: dict[str, Recording] | None = None

    def note_waits(self, tracks: Mapping[str, tuple[Track, bool]]) -> None:
        """Remember where it waits, since older Gloo marks the wait finished when a peer dies."""
        if waits := {name: track for name, (track, _) in tracks.items() if track.pending}:
            self._waits, self._waits_at = waits, time.monotonic()

    def note_peer_death(self) -> None:
        """A dying rank's connections close before it is gone, so a wait may have just ended."""
        self.peer_has_died = True
        if time.monotonic() - self._waits_at > _DYING_TAKES:
            self._waits = {}

    def note_end(self, directory: Path, at: float) -> None:
        """Also loads the traces that the worker saved as it ended."""
        if self.peer_has_died and at - self._waits_at < _STOPPED_WITHIN:
            self.interrupted_waits = self._waits
        with contextlib.suppress(OSError):
            for path in directory.glob(f"{runtime.LAST_TRACE}*"):
                self._saved[path.name.removeprefix(runtime.LAST_TRACE)] = path.read_bytes()

    def traces(self) -> list[Part]:
        dumps = self._saved_dumps()
        saved = {name: Part.of(name, dump.source, frames=True) for name, dump in dumps}
        return list((self.rescued | saved).values())

    def recordings(self) -> dict[str, Recording]:
        """Of the traces that it saved itself. They are parsed once, when first needed."""
        if self._recordings is None and self._saved:
            shutdown, since = self._info.shutdown, self._info.renewed_since()
            script, raised = self._info.script, shutdown and shutdown.lost_peer and shutdown.frames
            site = frames.user_site(raised or (), script.user_code)
            dumps = self._saved_dumps()
            self._recordings = {name: reduce(dump, since, site, script) for name, dump in dumps}
        return self._recordings or {}

    def _saved_dumps(self) -> Iterator[tuple[str, Dump]]:
        for backend, data in self._saved.items():
            with contextlib.suppress(RecordError):  # it was killed while it wrote
                yield backend, read_dump(data)
