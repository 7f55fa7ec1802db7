"""What one way of reading an attempt has found."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankwatch.diagnosis.verdict import Verdict
from rankwatch.logs.events import Event
from rankwatch.records.snapshot import Snapshot


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    events: Sequence[Event]
    """The lines that show it, with the most telling first."""
    snapshots: Sequence[Snapshot] = ()
