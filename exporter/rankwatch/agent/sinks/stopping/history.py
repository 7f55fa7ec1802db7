"""A job's earlier stops. They are kept with its incidents, since a restart may bring a new agent.

Each incident repeats the stops before it, so the count outlasts the pruning of older incidents.
These functions block and the disk may be remote, so use threads.
"""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from rankwatch import runtime
from rankwatch.records import JSON_ERRORS

# Every release of `rankwatch diagnose` knows by this ending that the file is not a dump.
FILE = "forced-endings.json"
# A run's name may be used again, and a long job may meet one passing fault now and then.
_REMEMBERED_FOR = 24 * 3600.0


class PastStop(msgspec.Struct, frozen=True):
    run: str
    failure: str
    """Equal for hangs that count as the same."""
    incident: str
    at: float


def read(incident_dir: Path, run: str) -> set[PastStop]:
    found: set[PastStop] = set()
    for path in incident_dir.glob(f"*/{FILE}"):
        with contextlib.suppress(OSError, *JSON_ERRORS):
            found.update(msgspec.json.decode(path.read_bytes(), type=list[PastStop]))
    return {one for one in found if one.run == run and time.time() - one.at < _REMEMBERED_FOR}


def write(incident: Path, stops: Iterable[PastStop]) -> None:
    data = msgspec.json.encode(sorted(stops, key=lambda one: one.at)) + b"\n"
    runtime.write_atomically(incident / FILE, data, sync=True)
