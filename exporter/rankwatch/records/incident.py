"""An incident on disk: one flat folder, which every later release must open.

::

    incident.json      the manifest, written first and again after each step
    verdict.json       as /diagnosis gives it
    snapshots.json     what the verdict was made from
    workers.json       each rank's versions, ending, exception and status history
    rank_<n>           Flight Recorder traces, as torch pickles them
    stacks.json, stacks.txt, native-stacks.json, native-stacks.txt
    wait-counters.json, source-<name>.json
    endings.json, final-verdict.json       if ranks ended later in the same hang

Any file may be missing. Within a format, fields and files are only ever added.
"""

import re

import msgspec

from rankwatch.catalogue import State
from rankwatch.records.snapshot import End

FORMAT = 1
MANIFEST = "incident.json"
VERDICT = "verdict.json"
FINAL_VERDICT = "final-verdict.json"
SNAPSHOTS = "snapshots.json"
NAME = re.compile(r"\d{8}T\d{6}Z-[A-Za-z0-9_.-]{1,80}-[0-9a-f]{6}")


class Expiry(msgspec.Struct, frozen=True):
    """A worker's torch elastic timers that ran out. With ``kills``, their server ends it."""

    run_id: str
    scopes: tuple[str, ...]
    kills: bool = True
    at: float = 0.0


class Manifest(msgspec.Struct):
    format: int
    id: str
    run: str
    trigger: str
    created: str
    host: str = ""
    rankwatch: str = ""
    summary: str = ""
    complete: bool = False
    expired: dict[int, Expiry] = {}
    missing: dict[str, dict[str, str]] = {}
    """For each step of the capture, the ranges of ranks that it lacks, with the reason."""


class StatusSample(msgspec.Struct, frozen=True, gc=False):
    """A worker's status at a wall-clock time. ``groups`` has operations completed and in flight."""

    at: float
    state: State
    groups: dict[str, tuple[int | None, int]]
    steps: int | None = None
    phase: str | None = None


class WorkerDetails(msgspec.Struct, frozen=True):
    host: str
    pid: int
    attempt: int
    torch: str | None
    python: str | None
    rankwatch: str | None
    state: State
    end: End | None
    exception: str | None
    history: tuple[StatusSample, ...]
