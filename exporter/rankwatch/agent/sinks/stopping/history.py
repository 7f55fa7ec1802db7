"""A job's earlier stops. They are kept with its incidents, since a restart may bring a new agent.

Each incident repeats the stops before it, so the count outlasts the pruning of older incidents.
These functions block and the disk may be remote, so use threads.
"""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from rankwatch.agent.sinks.incidents import storage
from rankwatch.incidents import folder
from rankwatch.records import JSON_ERRORS
from rankwatch.records.incident import STOPS, PastStop

# A run's name may be used again, and a long job may meet one passing fault now and then.
_REMEMBERED_FOR = 24 * 3600.0


def read(incident_dir: Path, run: str) -> set[PastStop]:
    found: set[PastStop] = set()
    for path in incident_dir.glob(f"*/{STOPS}"):
        with contextlib.suppress(OSError, *JSON_ERRORS):
            found.update(msgspec.json.decode(path.read_bytes(), type=list[PastStop]))
    return {one for one in found if one.run == run and time.time() - one.at < _REMEMBERED_FOR}


def write(incident: Path, stops: Iterable[PastStop]) -> None:
    data = msgspec.json.encode(sorted(stops, key=lambda one: one.at)) + b"\n"
    folder.write(incident, STOPS, data)
    storage.renew_report(incident)
